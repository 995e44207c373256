// The mainloop of the GEMV kernels, which take up to 32 tokens. It is swap-AB: weights go from
// global memory straight into the 16-row operand of the MMA, and tokens into the 8-row one. A sum
// over K may take its terms in any order, so each lane loads 16 consecutive bytes of weights, and
// the tokens' values for them, and no shuffle or shared memory is needed.
#pragma once

#include "opforge/runtime.h"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/formats/dequantize.cuh"
#include "ops/gemm/gemv/tuning.h"

namespace opforge::sm80 {

/// The row of either operand that this lane loads. It also loads weight row fragment_row() + 8.
OPFORGE_DEVICE int fragment_row() { return threadIdx.x % 32 / 4; }

/// Starts bringing the plan's part of a CTA's 16 rows into the L2, given this lane's two.
OPFORGE_DEVICE void prefetch_rows(WeightRow low, WeightRow high, const Prefetch& plan) {
  if (blockIdx.x < plan.ctas && plan.bytes > 0 && threadIdx.x < 32 && threadIdx.x % 4 < 2)
    simt::prefetch_early((threadIdx.x % 2 ? high.data : low.data) + plan.skipped, plan.bytes);
}

/// Only a grouped GEMM may need the preceding kernel's results to find its operands.
OPFORGE_DEVICE RowTile find_tile(const GemmParams& p, int index) {
  if (!p.grouped()) return p.tile(index);
  if (!p.awaits_only_x) simt::pdl_wait_and_launch();
  // Not through the L1, which may hold the list as earlier kernels saw it.
  const int4 words = __ldcg(reinterpret_cast<const int4*>(p.tiles + index));
  return {words.x, words.y, words.z};
}

/// One warp's 16 weight rows by 256 values of k. Without kWhole, the rows may end inside it.
template <class T, Format kFormat, bool kWhole>
class WarpTile {
 public:
  /// Starts loading values from `begin` of this lane's two rows, which are `k` long.
  OPFORGE_DEVICE WarpTile(const Weights& weights, WeightRow low, WeightRow high, int begin, int k)
      : weights_(weights), first_(begin + threadIdx.x % 4 * kRun), k_(k) {
    const WeightRow rows[2] = {low, high};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint4* from = rows[r].as<uint4>() + static_cast<unsigned>(first_) / kRun + 4 * i;
        runs_[r][i] = inside(i) ? load_once(from) : uint4{};
        if (kFormat != Format::plain && i % kStepsPerScale == 0) {
          scales_[r][i / kStepsPerScale] =
              inside(i) ? weights.load_scale<kFormat>(rows[r], first_ + i * 4 * kRun) : 0;
        }
      }
    }
  }

  /// Multiplies by kCount times 8 tokens, of which `tokens` are this lane's.
  template <int kCount>
  OPFORGE_DEVICE void multiply(float4 (&acc)[kCount], const T* const (&tokens)[kCount]) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
#pragma unroll
      for (int first = 0; first < kFragments; first += kAtOnce)
        multiply_part(acc[n], tokens[n], first);
    }
  }

 private:
  /// The weights in the 16 bytes that a lane loads in each step.
  static constexpr int kRun = 8 * kPacking<kFormat>;
  static constexpr int kSteps = kWarpTileK / (4 * kRun),
                       kStepsPerScale = kHasShortGroups<kFormat> ? 1 : kSteps / 2;
  static constexpr int kPerRun = kRun / 8, kFragments = kSteps * kPerRun;
  static constexpr int kAtOnce = kFormat == Format::plain ? kFragments : kFragments / 2;

  OPFORGE_DEVICE bool inside(int step) const { return kWhole || first_ + step * 4 * kRun < k_; }

  OPFORGE_DEVICE void multiply_part(float4& acc, const T* token, int first) const {
    uint4 x[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int step = (first + i) / kPerRun;
      const T* from = token + first_ + step * 4 * kRun + (first + i) % kPerRun * 8;
      x[i] = inside(step) ? *reinterpret_cast<const uint4*>(from) : uint4{};
    }
    __syncwarp();  // Keeps every load ahead of the first MMA, which waits for memory.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint4 low = eight(0, first + i), high = eight(1, first + i);
      mma<T>(acc, {low.x, high.x, low.y, high.y}, x[i].x, x[i].y);
      mma<T>(acc, {low.z, high.z, low.w, high.w}, x[i].z, x[i].w);
    }
  }

  OPFORGE_DEVICE uint4 eight(int row, int index) const {
    const int step = index / kPerRun;
    if constexpr (kFormat == Format::plain) {
      return runs_[row][step];
    } else {
      const Dequantizer<T, kFormat> dequantize(
          weights_.decode_scale<kFormat>(scales_[row][step / kStepsPerScale]));
      const uint4 run = runs_[row][step];
      const uint32_t words[4] = {run.x, run.y, run.z, run.w};
      return dequantize(words + index % kPerRun * kWordsOfEight<kFormat>);
    }
  }

  const Weights& weights_;
  int first_, k_;
  uint4 runs_[2][kSteps];
  uint32_t scales_[2][2];
};

/// For CTAs that pass `count` accumulators to sum_over_warps().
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

/// Of one MMA, with the eight rows of `tile` from `first`. `column` is this lane's.
template <class T>
OPFORGE_DEVICE void write_fragment(const GemmParams& p, RowTile tile, int first, int column,
                                   float4 acc) {
  const int r = first + threadIdx.x % 4 * 2;
  T* even = simt::output_row<T>(p, tile, r);
  T* odd = simt::output_row<T>(p, tile, r + 1);
  simt::write_pair(p, even, column, 8, acc.x, acc.z);
  simt::write_pair(p, odd, column, 8, acc.y, acc.w);
}

}  // namespace opforge::sm80
