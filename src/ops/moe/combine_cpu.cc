// The weighted sum of each token's slots, in slot order.
#include "arch/cpu/parallel.h"
#include "arch/cpu/vec.h"
#include "core/dispatch.h"
#include "ops/moe/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

template <class T>
void combine_span(const CombineParams& p, int64_t token, int64_t begin, int64_t count,
                  Stores stores) {
  alignas(Vec) float sums[kGrain];
  memset(sums, 0, round_up(count, kLanes) * sizeof(float));
  const auto add = [&](const T* row, float weight) {
    sweep(0, count, [&](int64_t i, auto n) {
      store(sums + i, load(sums + i) + load_streaming(row + begin + i, n) * weight);
    });
  };
  for (int k = 0; k < p.routing.top_k; ++k) {
    if (p.routing.expert(token, k) < 0) continue;
    add(p.y.row<T>(token * p.routing.top_k + k), p.weights.of_slot<T>(token, k));
  }
  if (p.shared_y.data) add(p.shared_y.row<T>(token), p.weights.of_shared<T>(token));
  T* out = p.out.row<T>(token) + begin;
  transform(out, 0, count, [&](int64_t i, auto) { return load(sums + i); }, stores);
}

}  // namespace

void combine_cpu(const CombineParams& p, const Launch& launch) {
  const Stores stores =
      stores_for(launch, p.num_tokens * (p.routing.top_k + 1) * p.width * size_of(p.dtype));
  dispatch_float(p.dtype, [&](auto type) {
    parallel_spans(launch, p.num_tokens, p.width, [&](int64_t token, int64_t begin, int64_t end) {
      combine_span<type_of<decltype(type)>>(p, token, begin, end - begin, stores);
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
