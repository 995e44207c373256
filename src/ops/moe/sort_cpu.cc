// A stable counting sort of slots by expert.
#include <algorithm>
#include <numeric>

#include "ops/moe/params.h"

namespace opforge::OPFORGE_ISA {

/// A counting sort on one thread: it is a few nanoseconds a slot.
void sort_slots_cpu(const SortParams& p, const Launch& /*launch*/) {
  const Routing routing = p.routing;
  const auto for_each_slot = [&](auto f) {
    for (int32_t slot = 0, token = 0; slot < p.num_slots; ++token) {
      for (int choice = 0; choice < routing.top_k; ++choice)
        f(slot++, routing.expert(token, choice));
    }
  };
  std::fill_n(p.counts, routing.num_experts, 0);
  for_each_slot([&](int32_t, int expert) {
    if (expert >= 0) ++p.counts[expert];
  });
  int32_t cursors[kMaxExperts];
  std::exclusive_scan(p.counts, p.counts + routing.num_experts, cursors, 0);
  std::fill_n(p.dst_to_src, p.num_slots, -1);
  for_each_slot([&](int32_t slot, int expert) {
    const int32_t place = expert < 0 ? -1 : cursors[expert]++;
    if (place >= 0) p.dst_to_src[place] = slot;
    if (p.src_to_dst) p.src_to_dst[slot] = place;
  });
}

}  // namespace opforge::OPFORGE_ISA
