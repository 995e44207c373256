#include "arch/cpu/parallel.h"
#include "arch/cpu/vec.h"
#include "core/dispatch.h"
#include "ops/rope/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

/// The turn of one vector of frequencies, which all heads of a token share.
struct Turn {
  Vec cos{}, sin{};
  Vec active{};  ///< 0 in lanes that stay as they are.

  Vec apply(Vec self, Vec partner) const { return active != 0 ? self * cos + partner * sin : self; }
  Turn reversed() const { return {cos, -sin, active}; }

  /// For half of the frequencies, with each pair in adjacent lanes.
  template <int kHalf>
  Turn paired() const {
    return {interleave<kHalf>(cos, cos), interleave<kHalf>(-sin, sin),
            interleave<kHalf>(active, active)};
  }
};

template <class T, class Count>
Turn look_up(const RopeParams& p, int64_t token, int64_t first, Count count) {
  if (!p.position_axes.present) {
    const int64_t at = p.cosine_offset(token, first);
    if (at < 0) return {};
    return {load<T>(p.table, at, count), load<T>(p.table, at + p.num_frequencies, count),
            broadcast(1)};
  }
  Turn turn;
  for (int lane = 0; lane < count; ++lane) {
    const int64_t at = p.cosine_offset(token, first + lane);
    if (at < 0) continue;
    turn.cos[lane] = p.table.at<T>(at);
    turn.sin[lane] = p.table.at<T>(at + p.num_frequencies);
    turn.active[lane] = 1;
  }
  return turn;
}

template <class T>
void rotate_token(const RopeParams& p, int64_t token) {
  const int64_t half = p.num_frequencies;
  sweep(0, half, [&](int64_t first, auto n) {
    const Turn turn = look_up<T>(p, token, first, n);
    const Turn paired[2] = {turn.paired<0>(), turn.paired<1>()};
    for (int64_t head = 0; head < p.num_heads(); ++head) {
      T* x = p.head<T>(token, head);
      if (p.is_neox) {
        const Vec a = load(x + first, n);
        const Vec b = load(x + half + first, n);
        store(x + first, turn.reversed().apply(a, b), n);
        store(x + half + first, turn.apply(b, a), n);
      } else {
        sweep(0, 2 * n, [&](int64_t i, auto m) {
          const Vec pairs = load(x + 2 * first + i, m);
          const Vec swapped = shuffle(pairs, pairs, [](int lane) { return lane ^ 1; });
          store(x + 2 * first + i, paired[i / kLanes].apply(pairs, swapped), m);
        });
      }
    }
  });
}

}  // namespace

void rope_cpu(const RopeParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    parallel_for(launch, p.num_tokens, p.num_heads() * p.num_frequencies * 2,
                 [&](int64_t token) { rotate_token<type_of<decltype(type)>>(p, token); });
  });
}

}  // namespace opforge::OPFORGE_ISA
