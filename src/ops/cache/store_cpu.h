#pragma once

#include "arch/cpu/vec.h"
#include "ops/cache/params.h"

namespace opforge::OPFORGE_ISA {

/// Writes one head, given as T or as floats, to a slot that exists.
template <class T, class From>
void store_in_cache(const CacheWriteParams& p, const CacheSide& side, int64_t slot, int64_t head,
                    const From* from, int64_t width) {
  if (p.quantizes) {
    Fp8* to = side.head_at<Fp8>(slot, p.block_size, head);
    return sweep(0, width, [=, scale = side.scales(head)](int64_t i, auto n) {
      store(to + i, load(from + i, n) / scale, n);
    });
  }
  T* to = side.head_at<T>(slot, p.block_size, head);
  if constexpr (std::is_same_v<From, T>) {
    memcpy(to, from, width * sizeof(T));
  } else {
    sweep(0, width, [=](int64_t i, auto n) { store(to + i, load(from + i, n), n); });
  }
}

}  // namespace opforge::OPFORGE_ISA
