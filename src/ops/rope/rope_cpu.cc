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

/// `floats` has room for the token's query and key heads, or for one of its value heads.
template <class T>
void prepare_token(const PrologueParams& p, int token, float* floats) {
  const CacheWriteParams& cache = p.cache;
  const auto &queries = p.sides[p.kQueries], &keys = p.sides[p.kKeys], &values = p.sides[p.kValues];
  const int64_t width = keys.width, slot = cache.slots(token);
  if (slot < 0) {
    for (int head = 0; head < queries.num_heads; ++head)
      memset(p.out.at<T>(token, head), 0, width * sizeof(T));
    return;
  }
  const auto norm = [&](const PrologueSide& side, int head, float* to) {
    const T* x = side.source.at<T>(token, head);
    const Coefficients weight = side.weight;
    const float mean =
        weight.data ? sum_squares(x, side.width) / static_cast<float>(side.width) : 0;
    const float scale = 1 / __builtin_sqrtf(mean + p.eps);
    transform(to, 0, side.width, [&](int64_t i, auto n) {
      const Vec value = load(x + i, n);
      return weight.data ? value * scale * (load<T>(weight, i, n) + p.weight_offset) : value;
    });
  };
  const auto wide = [&](int64_t head) { return floats + head * width; };
  for (int head = 0; head < queries.num_heads; ++head) norm(queries, head, wide(head));
  for (int head = 0; head < keys.num_heads; ++head)
    norm(keys, head, wide(queries.num_heads + head));
  rotate_token<T>(p.rotary, token, queries.num_heads + keys.num_heads, wide);
  for (int head = 0; head < queries.num_heads; ++head) {
    transform(p.out.at<T>(token, head), 0, width,
              [x = wide(head)](int64_t i, auto n) { return load(x + i, n); });
  }
  for (int head = 0; head < keys.num_heads; ++head)
    store_in_cache<T>(cache, cache.sides[0], slot, head, wide(queries.num_heads + head), width);
  for (int head = 0; head < values.num_heads; ++head) {
    const auto write = [&](const auto* from) {
      store_in_cache<T>(cache, cache.sides[1], slot, head, from, values.width);
    };
    if (values.weight.data) norm(values, head, floats);
    values.weight.data ? write(floats) : write(values.source.at<T>(token, head));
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
  const int64_t count = (p.sides[p.kQueries].num_heads + p.cache.num_kv_heads) * p.cache.head_dim +
                        p.sides[p.kValues].width;
  dispatch_float(p.cache.dtype, [&](auto type) {
    // Each thread has its own copy of the function, and so of the buffer.
    parallel_for(launch, p.cache.num_tokens, count,
                 [&, floats = std::vector<float>(count)](int64_t token) mutable {
                   prepare_token<type_of<decltype(type)>>(p, static_cast<int>(token),
                                                          floats.data());
                 });
  });
}

}  // namespace opforge::OPFORGE_ISA
