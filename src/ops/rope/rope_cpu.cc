// RoPE (Su et al., 2021) with a vector across frequencies, alone or in attention's prologue.
#include <vector>

#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/cache/store_cpu.h"
#include "ops/rope/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

/// The rotation of one vector of frequencies, which all heads of a token share.
struct Rotation {
  Vec cos{}, sin{};
  Vec active{};  ///< 0 in lanes that stay as they are.

  Vec apply(Vec self, Vec partner) const { return active != 0 ? self * cos + partner * sin : self; }
  Rotation reversed() const { return {cos, -sin, active}; }

  /// For half of the frequencies, with each pair in adjacent lanes.
  template <int kHalf>
  Rotation paired() const {
    return {interleave<kHalf>(cos, cos), interleave<kHalf>(-sin, sin),
            interleave<kHalf>(active, active)};
  }
};

template <class T, class Count>
Rotation look_up(const Rotary& p, int64_t token, int64_t first, Count count) {
  if (!p.position_axes.present) {
    const int64_t at = p.cosine_offset(token, first);
    if (at < 0) return {};
    return {load<T>(p.table, at, count), load<T>(p.table, at + p.num_frequencies, count),
            broadcast(1)};
  }
  Rotation rotation;
  for (int lane = 0; lane < count; ++lane) {
    const int64_t at = p.cosine_offset(token, first + lane);
    if (at < 0) continue;
    rotation.cos[lane] = p.table.at<T>(at);
    rotation.sin[lane] = p.table.at<T>(at + p.num_frequencies);
    rotation.active[lane] = 1;
  }
  return rotation;
}

/// Rotates head_at(0) to head_at(num_heads - 1) in place. The table is of T or float.
template <class T, class HeadAt>
void rotate_token(const Rotary& p, int64_t token, int64_t num_heads, HeadAt head_at) {
  const int64_t half = p.num_frequencies;
  sweep(0, half, [&](int64_t first, auto n) {
    const Rotation rotation = look_up<T>(p, token, first, n);
    const Rotation paired[2] = {rotation.paired<0>(), rotation.paired<1>()};
    for (int64_t head = 0; head < num_heads; ++head) {
      auto* x = head_at(head);
      if (p.is_neox) {
        const Vec a = load(x + first, n);
        const Vec b = load(x + half + first, n);
        store(x + first, rotation.reversed().apply(a, b), n);
        store(x + half + first, rotation.apply(b, a), n);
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

/// `floats` has room for the token's query and key heads.
template <class T>
void prepare_token(const PrologueParams& p, int64_t token, float* floats) {
  const CacheWriteParams& cache = p.cache;
  const int64_t width = cache.head_dim;
  const int64_t slot = cache.slots(token);
  const auto out = [&](int64_t head) { return p.out.row<T>(token * p.num_heads + head); };
  const auto source = [&](int side, int64_t head) {
    return cache.sides[side].source.row<T>(token * cache.num_kv_heads + head);
  };
  if (slot < 0) {
    for (int64_t head = 0; head < p.num_heads; ++head) memset(out(head), 0, width * sizeof(T));
    return;
  }
  const auto wide = [&](int64_t head) { return floats + head * width; };
  for (int64_t head = 0; head < p.num_heads + cache.num_kv_heads; ++head) {
    const bool is_key = head >= p.num_heads;
    const T* x =
        is_key ? source(0, head - p.num_heads) : p.query.row<T>(token * p.num_heads + head);
    const Coefficients weight = p.weights[is_key];
    const float scale =
        weight.data ? 1 / __builtin_sqrtf(sum_squares(x, width) / static_cast<float>(width) + p.eps)
                    : 1;
    transform(wide(head), 0, width, [&](int64_t i, auto n) {
      const Vec value = load(x + i, n);
      return weight.data ? value * scale * (load<T>(weight, i, n) + p.weight_offset) : value;
    });
  }
  rotate_token<T>(p.rotary, token, p.num_heads + cache.num_kv_heads, wide);
  for (int64_t head = 0; head < p.num_heads; ++head) {
    transform(out(head), 0, width, [x = wide(head)](int64_t i, auto n) { return load(x + i, n); });
  }
  for (int64_t head = 0; head < cache.num_kv_heads; ++head) {
    store_in_cache<T>(cache, cache.sides[0], slot, head, wide(p.num_heads + head));
    store_in_cache<T>(cache, cache.sides[1], slot, head, source(1, head));
  }
}

}  // namespace

void rope_cpu(const RopeParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_for(launch, p.num_tokens, p.num_heads() * p.num_frequencies * 2, [&](int64_t token) {
      rotate_token<T>(p, token, p.num_heads(),
                      [&](int64_t head) { return p.head<T>(token, head); });
    });
  });
}

void prologue_cpu(const PrologueParams& p, const Launch& launch) {
  const int64_t count = (p.num_heads + p.cache.num_kv_heads) * p.cache.head_dim;
  dispatch_float(p.cache.dtype, [&](auto type) {
    // Each thread has its own copy of the function, and so of the buffer.
    parallel_for(launch, p.cache.num_tokens, count,
                 [&, floats = std::vector<float>(count)](int64_t token) mutable {
                   prepare_token<type_of<decltype(type)>>(p, token, floats.data());
                 });
  });
}

}  // namespace opforge::OPFORGE_ISA
