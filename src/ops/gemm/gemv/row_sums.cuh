// How the warps of a GEMV's CTA add up the warp tiles of their rows. This way and those of
// ordered_sums.cuh have add() for a warp's tile from `k`, and finish() for rows of that length,
// which calls done(i, total) in one warp for each eight tokens. grid() gives a launch the shared
// memory that they need.
#pragma once

#include "ops/gemm/gemv/warp_tile.cuh"

namespace opforge::sm80 {

/// For CTAs with `count` accumulators.
inline simt::Grid gemv_grid(int64_t ctas, int warps, int count = 1) {
  return {ctas, dim3(32 * warps), sizeof(float4) * 32 * warps * count};
}

/// The same, with as many warps as suit rows of `k` weights.
inline simt::Grid gemv_grid(const DeviceInfo& device, Format format, int64_t ctas, int64_t k) {
  return gemv_grid(ctas, gemv_warps(device, format, ctas, k, 1));
}

/// Every thread has left `count` accumulators, a CTA's worth apart, in the dynamic shared memory.
/// Adds up the warps' in a fixed order, and calls done(i, total) in one warp for each.
template <class F>
OPFORGE_DEVICE void sum_over_warps(int count, F done) {
  const float4* exchange = simt::dynamic_shared<float4>();
  __syncthreads();
  for (int i = threadIdx.x / 32; i < count; i += blockDim.x / 32) {
    float4 total = {};
#pragma unroll 4
    for (int thread = threadIdx.x % 32; thread < blockDim.x; thread += 32) {
      const float4 part = exchange[i * blockDim.x + thread];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    done(i, total);
  }
}

/// The same, of accumulators in registers.
template <int kCount, class F>
OPFORGE_DEVICE void sum_over_warps(const float4 (&acc)[kCount], F done) {
  float4* exchange = simt::dynamic_shared<float4>();
#pragma unroll
  for (int i = 0; i < kCount; ++i) exchange[i * blockDim.x + threadIdx.x] = acc[i];
  sum_over_warps(kCount, done);
}

/// Split-K: each warp has accumulators of its own.
template <int kCount = 1>
class SplitSums {
 public:
  static constexpr int kFragments = kCount;
  static constexpr bool kIsOrdered = false;

  static simt::Grid grid(int64_t ctas, int warps, int /*k*/) {
    return gemv_grid(ctas, warps, kCount);
  }

  template <class Tile, class T>
  OPFORGE_DEVICE void add(const Tile& tile, const T* const (&tokens)[kCount], int /*k*/) {
    tile.multiply(acc_, tokens);
  }

  template <class F>
  OPFORGE_DEVICE void finish(int /*k*/, F done) const {
    sum_over_warps(acc_, done);
  }

 private:
  float4 acc_[kCount] = {};
};

}  // namespace opforge::sm80
