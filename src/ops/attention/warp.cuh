// Attention for 16 rows in one warp, on mma.sync.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/tiles.cuh"

namespace opforge::sm80 {

template <int kKeys, int kDim>
struct KeysAndValues {
  HeadTile<kKeys, kDim> keys, values;

  /// A warp loads kCount rows of both, where lane i has looked up row first_row + i.
  template <class T, int kCount>
  OPFORGE_DEVICE void load(const AttentionParams& p, int kv_head, int first_row, KeyPlace place) {
    load_rows<T, kCount>(keys, first_row, p.keys.at(place, kv_head), p.head_dim, p.is_fp8);
    load_rows<T, kCount>(values, first_row, p.values.at(place, kv_head), p.head_dim, p.is_fp8);
  }
};

template <class T, int kDim>
struct WarpAttention {
  RunningSoftmax<T> softmax;
  uint4 q[kDim / 16];
  float sums[kDim / 2] = {};

  OPFORGE_DEVICE WarpAttention(const AttentionParams& p, const RowBlock& block, int warp_row)
      : softmax(p, block, warp_row) {
    const int lane = threadIdx.x % 32;
    const T* low = p.row_of<T>(p.q, block, warp_row + lane / 4) + lane % 4 * 2;
    const T* high = p.row_of<T>(p.q, block, warp_row + lane / 4 + 8) + lane % 4 * 2;
    const auto pair = [&](const T* row, int column) {
      return column < p.head_dim ? *reinterpret_cast<const uint32_t*>(row + column) : 0u;
    };
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
      q[d / 16] = {pair(low, d), pair(high, d), pair(low, d + 8), pair(high, d + 8)};
    }
  }

  template <int kKeys>
  OPFORGE_DEVICE void attend(KeysAndValues<kKeys, kDim>& tile, int first_key) {
    const int row = threadIdx.x % 16, chunk = threadIdx.x % 32 / 16;
    float s[kKeys / 2] = {};
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 k = load_matrices(tile.keys.at(16 * n + row, 2 * d + chunk));
        mma<T>(&s[8 * n], q[d], k.x, k.z);
        mma<T>(&s[8 * n + 4], q[d], k.y, k.w);
      }
    }
    softmax.weigh(s, first_key);
    softmax.rescale(sums);
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      const uint4 weights = weights_operand<T>(s, n);
#pragma unroll
      for (int d = 0; d < kDim / 16; ++d) {
        const uint4 v = load_transposed(tile.values.at(16 * n + row, 2 * d + chunk));
        mma<T>(&sums[8 * d], weights, v.x, v.y);
        mma<T>(&sums[8 * d + 4], weights, v.z, v.w);
      }
    }
  }
};

}  // namespace opforge::sm80
