#pragma once

#include "arch/simt/vector.cuh"
#include "ops/cache/params.h"

namespace opforge::simt {

/// Writes N channels of one head, given as T or as floats, to a slot that exists.
template <class T, class From, int N>
OPFORGE_DEVICE void store_in_cache(const CacheWriteParams& p, const CacheSide& side, int64_t slot,
                                   int64_t head, int64_t column, const Vector<From, N>& vec) {
  if (!p.quantizes) {
    T* to = side.head_at<T>(slot, p.block_size, head) + column;
    if constexpr (std::is_same_v<From, T>) return store(to, vec);
    return store_floats(to, as_float(vec));
  }
  const float scale = side.scales(head);
  Vector<float, N> values = as_float(vec);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] /= scale;
  store_floats(side.head_at<Fp8>(slot, p.block_size, head) + column, values);
}

}  // namespace opforge::simt
