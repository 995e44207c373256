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

OPFORGE_DEVICE RowTile listed_tile(const GemmParams& p, int index) {
  if (!p.grouped()) return p.tile(index);
  // Not through the L1, which may hold the list as earlier kernels saw it.
  const int4 words = __ldcg(reinterpret_cast<const int4*>(p.tiles + index));
  return {words.x, words.y, words.z};
}

/// Only a grouped GEMM may need the preceding kernel's results to find its operands.
OPFORGE_DEVICE RowTile find_tile(const GemmParams& p, int index) {
  if (p.grouped() && !p.awaits_only_x) simt::pdl_wait_and_launch();
  return listed_tile(p, index);
}

/// One warp's 16 weight rows by 256 values of k. Without kWhole, the rows may end inside it.
template <class T, Format kFormat, bool kWhole>
class WarpTile {
 public:
  static constexpr int kOrderedMmas = kWarpTileK / 16 / kPacking<kFormat>;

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
        if constexpr (kFormat != Format::plain) {
          if (i % kStepsPerScale != 0) continue;
          scales_[r][i / kStepsPerScale] =
              inside(i) ? weights.load_scale<kFormat>(rows[r], first_ + i * 4 * kRun) : ScaleBits{};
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

  /// Starts loading the operands for weights_in_order().
  OPFORGE_DEVICE simt::Vector<uint2, kOrderedMmas> token_in_order(const T* token) const {
    const T* first = token + first_ - (has_later_half() ? 12 : 0);
    simt::Vector<uint2, kOrderedMmas> x;
#pragma unroll
    for (int i = 0; i < kOrderedMmas; ++i) x[i] = *reinterpret_cast<const uint2*>(first + 16 * i);
    return x;
  }

  /// For MMAs that each take 32 consecutive bytes of a row. Lanes 0 to 3 have bytes 0, 16, 8 and 24
  /// of them, and the seven after each.
  OPFORGE_DEVICE simt::Vector<uint4, kOrderedMmas> weights_in_order() const {
    static_assert(kWhole);
    simt::Vector<uint4, kOrderedMmas> weights;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const uint4 low = by_halves(runs_[0][i]), high = by_halves(runs_[1][i]);
      weights[2 * i] = {low.x, high.x, low.y, high.y};
      weights[2 * i + 1] = {low.z, high.z, low.w, high.w};
    }
    return weights;
  }

  /// Of a block of FP8 weights in this lane's first or second row.
  OPFORGE_DEVICE float factor(int row, int block) const {
    return weights_.decode_scale<kFormat>(scales_[row][block]).factor;
  }

 private:
  /// The weights in the 16 bytes that a lane loads in each step.
  static constexpr int kRun = 8 * kPacking<kFormat>;
  static constexpr int kSteps = kWarpTileK / (4 * kRun),
                       kStepsPerScale = kHasShortGroups<kFormat> ? 1 : kSteps / 2;
  static constexpr int kPerRun = kRun / 8, kFragments = kSteps * kPerRun;
  static constexpr int kAtOnce = kFormat == Format::plain ? kFragments : kFragments / 2;

  OPFORGE_DEVICE bool inside(int step) const { return kWhole || first_ + step * 4 * kRun < k_; }

  /// Of the 64 bytes that four lanes load in a step.
  static OPFORGE_DEVICE bool has_later_half() { return threadIdx.x % 4 >= 2; }

  /// Trades with the lane two away, so that both have eight bytes of each half.
  static OPFORGE_DEVICE uint4 by_halves(uint4 run) {
    const bool is_later = has_later_half();
    const uint32_t first = simt::shuffle_xor(is_later ? run.x : run.z, 2),
                   second = simt::shuffle_xor(is_later ? run.y : run.w, 2);
    return is_later ? uint4{first, second, run.z, run.w} : uint4{run.x, run.y, first, second};
  }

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
          weights_.decode_scale<kFormat>(scales_[row][step / kStepsPerScale], index % kPerRun * 8));
      const uint4 run = runs_[row][step];
      const uint32_t words[4] = {run.x, run.y, run.z, run.w};
      return dequantize(words + index % kPerRun * kWordsOfEight<kFormat>);
    }
  }

  const Weights& weights_;
  int first_, k_;
  uint4 runs_[2][kSteps];
  ScaleBits scales_[2][2];
};

/// Of one MMA, with the eight rows of `tile` from `first`. `column` is this lane's.
template <class T>
OPFORGE_DEVICE void write_fragment(const GemmParams& p, RowTile tile, int first, int column,
                                   float4 acc) {
  const int r = first + threadIdx.x % 4 * 2;
  T* even = simt::output_row<T>(p, tile, r);
  T* odd = simt::output_row<T>(p, tile, r + 1);
  simt::write_pair(p, tile.group, even, column, 8, acc.x, acc.z);
  simt::write_pair(p, tile.group, odd, column, 8, acc.y, acc.w);
}

}  // namespace opforge::sm80
