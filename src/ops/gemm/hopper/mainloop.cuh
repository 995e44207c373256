// The Hopper GEMM's mainloops for 16-bit tokens.
#pragma once

#include "ops/gemm/formats/dequantize.cuh"
#include "ops/gemm/hopper/scheduler.cuh"

namespace opforge::sm90 {

/// One consumer's share of each tile.
template <class T, class Tile>
class Mainloop {
  static constexpr int kMmas = Tile::kMmas, kTokens = Tile::kTokens, kTileK = Tile::kTileK;
  using Accumulators = typename Tile::Accumulators;

 public:
  OPFORGE_DEVICE Mainloop(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p), shared_(shared), index_(index), range_(p) {}

  /// Starts loading the next tile's first scales, which an epilogue can then hide.
  OPFORGE_DEVICE void prepare([[maybe_unused]] int group, [[maybe_unused]] int column) {
    if constexpr (Tile::kDequantizes) {
      column += columns_of(p_, thread() / 32 * 16) + thread() / 4 % 8;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        rows_[h] = simt::paired_weights<T, Tile::kFormat>(p_, group, column, 8, h);
        load_scales(h, range_.begin);
      }
    }
  }

  /// Runs the main loop with the narrowest MMA that covers `rows`.
  template <int kN = kTokens>
  OPFORGE_DEVICE void multiply(Accumulators& acc, int rows) {
    if constexpr (kN > 16) {
      if (rows <= kN - kStep) return multiply<kN - kStep>(acc, rows);
    }
    if constexpr (Tile::kDequantizes) {
      multiply_dequantizing<kN>(acc[0]);
    } else {
      multiply_16_bit<kN>(acc);
    }
  }

 private:
  static constexpr int kStep = Tile::kDequantizes ? 16 : 8;  ///< Between widths of the MMA.
  /// In a stage, for each row.
  static constexpr int kLoads = scale_loads_of(Tile::kFormat, kTileK),
                       kScales = kLoads * kScalesPerLoad<Tile::kFormat>;

  /// Of this thread's row h, for the stage at `k`.
  OPFORGE_DEVICE void load_scales(int h, int k) {
    __builtin_assume(__isGlobal(rows_[h].scales));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = least(k + i * (kTileK / kLoads), p_.length - 1);
      scales_[i][h] = p_.weight.template load_scale<Tile::kFormat>(rows_[h], at);
    }
  }

  /// For each of a stage's scales, and each of this thread's two rows.
  template <int... kIndex>
  OPFORGE_DEVICE auto decode_scales(std::integer_sequence<int, kIndex...>) const {
    using Dequantizer = sm80::Dequantizer<T, Tile::kFormat>;
    const auto decode = [&](int i, int h) {
      return Dequantizer(p_.weight.template decode_scale<Tile::kFormat>(
          scales_[i * kLoads / kScales][h], i * (kTileK / kScales)));
    };
    return simt::Vector<Dequantizer, 2 * kScales>{{decode(kIndex / 2, kIndex % 2)...}};
  }

  template <int kN>
  OPFORGE_DEVICE void multiply_16_bit(Accumulators& acc) {
    const typename Pipeline<Tile::kStages>::Releaser release(shared_.pipeline, p_.cluster);
    const auto& first = shared_.stage(p_, 0);
    const uint64_t weights = descriptor(first.weights[0], index_ * kMmas * 64),
                   tokens = descriptor(first.tokens[0]);
    int in_use = 0;
#pragma unroll
    for (auto& mma_acc : acc) pin(mma_acc, kN / 2);
#pragma unroll 1
    for (int k = range_.begin; k < range_.end; k += kTileK, at_.advance(p_.stages)) {
      const int stage = at_.stage * (p_.stage_stride >> 4);
      shared_.pipeline.await_full(at_);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kTileK / 16; ++step) {
        const int down_weights = step / 4 * (sizeof(first.weights[0]) / 16) +
                                 step % 4 * (Tile::kTransposed ? kNext16Rows : kNext16Columns);
        const int down_tokens =
            step / 4 * (sizeof(first.tokens[0]) / 16) + step % 4 * kNext16Columns;
#pragma unroll
        for (int b = 0; b < kMmas; ++b) {
          wgmma<T, kN, Tile::kTransposed>(
              acc[b], moved(weights, stage + down_weights + 4 * b * kNext16Rows),
              moved(tokens, stage + down_tokens), k > range_.begin || step > 0);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      release(in_use, k > range_.begin);
      in_use = at_.stage;
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& mma_acc : acc) pin(mma_acc, kN / 2);
    release(in_use);
  }

  /// Weights pass through registers, and are dequantised while earlier ones are multiplied.
  template <int kN>
  OPFORGE_DEVICE void multiply_dequantizing(float (&acc)[kTokens / 2]) {
    pin(acc, kN / 2);
#pragma unroll 1
    for (int k = range_.begin; k < range_.end; k += kTileK, at_.advance()) {
      auto& stage = shared_.stage(p_, at_.stage);
      const auto dequantizers = decode_scales(std::make_integer_sequence<int, 2 * kScales>{});
      load_scales(0, k + kTileK), load_scales(1, k + kTileK);
      shared_.pipeline.await_full(at_);
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom) {
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int step = 4 * atom + i, scale = 16 * step / (kTileK / kScales);
          const uint2 low = dequantize(stage, dequantizers[2 * scale], 0, step);
          const uint2 high = dequantize(stage, dequantizers[2 * scale + 1], 8, step);
          weights[i] = {low.x, high.x, low.y, high.y};
        }
        pin(weights);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wgmma<T, kN>(acc, weights[i], descriptor(stage.tokens[atom]) + i * kNext16Columns,
                       k > range_.begin || atom > 0 || i > 0);
        }
        cute::warpgroup_commit_batch();
      }
      cute::warpgroup_wait<0>();
      shared_.pipeline.release_own(at_.stage);
    }
    pin(acc, kN / 2);
  }

  /// This thread's two pairs of the 16 weights of `step`, in its first row or the one 8 below.
  template <class Dequantizer>
  OPFORGE_DEVICE uint2 dequantize(typename Tile::Stage& stage, const Dequantizer& dequantizer,
                                  int below, int step) const {
    const int row = index_ * 64 + thread() / 32 * 16 + below + thread() % 32 / 4;
    return dequantizer.step([&](int chunk) { return stage.weights[0].at(row, chunk); }, step);
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  KRange range_;
  Cursor<Tile::kStages> at_;
  WeightRow rows_[2];            ///< Behind this thread's two rows of accumulators.
  ScaleBits scales_[kLoads][2];  ///< Of the coming stage, not yet decoded.
};

}  // namespace opforge::sm90
