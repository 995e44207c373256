// Weight streaming, for few tokens. Weights go from global memory straight into the 16-row operand
// of the MMA, and tokens into the 8-row one. A sum over k may take its terms in any order, so each
// lane loads 16 consecutive bytes of both operands and no shuffle or shared memory is needed.
#pragma once

#include "arch/sm80/mma.cuh"
#include "opforge/runtime.h"

namespace opforge::sm80 {

inline constexpr int kSlabRows = 16;
inline constexpr int kSlabDepth = 256;
inline constexpr int kMaxStreamWarps = 16;

/// The row of either operand that this lane loads. It also loads weight row stream_row() + 8.
OPFORGE_DEVICE int stream_row() { return threadIdx.x % 32 / 4; }

/// Starts bringing the first `bytes` of a block's 16 rows into the L2, given this lane's two.
OPFORGE_DEVICE void prefetch_rows(const void* low, const void* high, int bytes) {
  if (bytes > 0 && threadIdx.x < 32 && threadIdx.x % 4 < 2)
    prefetch_early(threadIdx.x % 2 ? high : low, bytes);
}

/// One warp's 16 weight rows by 256 values of k. Without kWhole, the rows may end inside it.
template <class T, bool kWhole>
class Slab {
 public:
  /// Starts loading values from `begin` of this lane's two rows, which are `k` long.
  OPFORGE_DEVICE Slab(const T* low, const T* high, int begin, int k)
      : first_(begin + threadIdx.x % 4 * 8), k_(k) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      low_[i] = inside(i) ? load_once(low + first_ + i * 32) : uint4{};
      high_[i] = inside(i) ? load_once(high + first_ + i * 32) : uint4{};
    }
  }

  /// Adds the product with 8 tokens, of which `token` is this lane's.
  OPFORGE_DEVICE void multiply(float4& sums, const T* token) const {
    uint4 x[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      x[i] = inside(i) ? *reinterpret_cast<const uint4*>(token + first_ + i * 32) : uint4{};
    }
    __syncwarp();  // Keeps every load ahead of the first MMA, which waits for memory.
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      mma<T>(sums, {low_[i].x, high_[i].x, low_[i].y, high_[i].y}, x[i].x, x[i].y);
      mma<T>(sums, {low_[i].z, high_[i].z, low_[i].w, high_[i].w}, x[i].z, x[i].w);
    }
  }

 private:
  static constexpr int kSteps = kSlabDepth / 32;
  OPFORGE_DEVICE bool inside(int step) const { return kWhole || first_ + step * 32 < k_; }

  int first_, k_;
  uint4 low_[kSteps], high_[kSteps];
};

/// For blocks whose rows are `k` long and that pass `count` sums to sum_over_warps(). The memory is
/// fastest when whole rows are read at once, so many warps share them, equally. Two blocks of
/// eight warps fit in a multiprocessor, and one covers the other's start and end.
inline simt::Grid stream_grid(const DeviceInfo& device, int64_t blocks, int64_t k, int count = 1) {
  const int64_t most =
      blocks <= device.num_units && count == 1 ? kMaxStreamWarps : kMaxStreamWarps / 2;
  const int64_t slabs = ceil_div(k, kSlabDepth);
  const auto threads = static_cast<unsigned>(32 * ceil_div(slabs, ceil_div(slabs, most)));
  return {blocks, dim3(threads), sizeof(float4) * threads * count};
}

/// Adds up all warps' `sums` in a fixed order, and calls done(i, total) in one warp for each.
template <int kCount, class F>
OPFORGE_DEVICE void sum_over_warps(const float4 (&sums)[kCount], F done) {
  extern __shared__ float4 exchange[];
#pragma unroll
  for (int i = 0; i < kCount; ++i) exchange[i * blockDim.x + threadIdx.x] = sums[i];
  __syncthreads();
  for (int i = threadIdx.x / 32; i < kCount; i += blockDim.x / 32) {
    float4 total = {};
#pragma unroll 4
    for (int thread = threadIdx.x % 32; thread < blockDim.x; thread += 32) {
      const float4 part = exchange[i * blockDim.x + thread];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    done(i, total);
  }
}

}  // namespace opforge::sm80
