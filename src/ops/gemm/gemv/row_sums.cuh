// How the warps of a GEMV's CTA add up the warp tiles of their rows. Both ways have add() for a
// warp's tile from `k`, and finish() for rows of that length, which calls done(i, total) in one
// warp for each eight tokens.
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
template <int kCount>
class SplitSums {
 public:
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

/// With MMAs that take K in order. It calls loading() before it waits for the weights, and ready()
/// before it reads `acc`.
template <class Tile, class T, int kCount, class Loading, class Ready>
OPFORGE_DEVICE void multiply_in_order(float4 (&acc)[kCount], const Tile& tile,
                                      const T* const (&tokens)[kCount], Loading loading,
                                      Ready ready) {
  simt::Vector<uint2, kOrderedMmas> x[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) x[n] = tile.token_in_order(tokens[n]);
  loading();
  const auto weights = tile.weights_in_order();
  ready();
#pragma unroll
  for (int i = 0; i < kOrderedMmas * kCount; ++i) {
    const uint2 token = x[i % kCount][i / kCount];
    mma<T>(acc[i % kCount], weights[i / kCount], token.x, token.y);
  }
}

/// For batch invariance: the warps load together but multiply in turn, and hand the accumulators
/// on. That walks K as a tiled GEMM does, and so gives its bits.
template <int kCount>
class OrderedSums {
 public:
  template <class Tile, class T>
  OPFORGE_DEVICE void add(const Tile& tile, const T* const (&tokens)[kCount], int k) {
    float4 acc[kCount] = {};
    const auto take_over = [&] {
      if (turn_ < k) end_turn();
#pragma unroll
      for (int i = 0; i < kCount && k > 0; ++i) acc[i] = handed_[32 * i];
    };
    multiply_in_order(acc, tile, tokens, [&] { await_turn(k - kWarpTileK); }, take_over);
#pragma unroll
    for (int i = 0; i < kCount; ++i) handed_[32 * i] = acc[i];
    end_turn();
  }

  template <class F>
  OPFORGE_DEVICE void finish(int k, F done) {
    await_turn(k);
    for (int i = threadIdx.x / 32; i < kCount; i += blockDim.x / 32) done(i, handed_[32 * i]);
  }

 private:
  OPFORGE_DEVICE void end_turn() { simt::meet_at_barrier(), turn_ += kWarpTileK; }

  OPFORGE_DEVICE void await_turn(int k) {
#pragma unroll 1
    while (turn_ < k) end_turn();
  }

  float4* handed_ = simt::dynamic_shared<float4>() + threadIdx.x % 32;
  int turn_ = 0;  ///< As a place in K.
};

template <bool kOrdered, int kCount = 1>
using RowSums = std::conditional_t<kOrdered, OrderedSums<kCount>, SplitSums<kCount>>;

}  // namespace opforge::sm80
