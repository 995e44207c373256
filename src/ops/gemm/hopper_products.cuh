// The Hopper product's main loops, one for each kind of operands.
#pragma once

#include "ops/gemm/hopper_tiles.cuh"
#include "ops/gemm/widen.cuh"

namespace opforge::sm90 {

/// One consumer's share of each tile.
template <class T, class Tile>
class Multiplier {
  static constexpr int kBlocks = Tile::kBlocks, kTokens = Tile::kTokens, kDepth = Tile::kDepth;
  using Sums = typename Tile::Sums;

 public:
  OPFORGE_DEVICE Multiplier(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p), shared_(shared), index_(index), span_(p) {
    if (Tile::kFp8 && index == 1) pass_turn(index);
  }

  /// Starts loading the next tile's first scales, which an epilogue can then hide.
  OPFORGE_DEVICE void prepare([[maybe_unused]] int group, [[maybe_unused]] int column) {
    if constexpr (Tile::kFormat != Format::plain && !Tile::kFolds) {
      const int apart = Tile::kFp8 && p_.gated ? Tile::kGateRun : 8;
      column += columns_of(p_, thread() / 32 * 16) + (thread() / 4 & (apart - 1));
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        rows_[h] = Tile::kFp8
                       ? p_.weight_row<T, Tile::kFormat>(group, column + h * apart, has_up_rows())
                       : simt::paired_weights<T, Tile::kFormat>(p_, group, column, apart, h);
        load_scales(h, span_.begin);
      }
    }
  }

  /// Runs the main loop with the narrowest MMA that covers `rows`.
  template <int kN = kTokens>
  OPFORGE_DEVICE void multiply(Sums& sums, int rows) {
    if constexpr (kN > 16) {
      if (rows <= kN - 16) return multiply<kN - 16>(sums, rows);
    }
    if constexpr (Tile::kWidens) {
      multiply_widening<kN>(sums[0]);
    } else if constexpr (Tile::kFp8) {
      multiply_fp8<kN>(sums[0]);
      if (p_.gated) pair_gates_with_ups<kN>(sums[0]);
    } else {
      multiply_16_bit<kN>(sums);
    }
  }

 private:
  /// In a stage, for each row.
  static constexpr int kScales = Tile::kFormat == Format::int4 ? 2 : 1;

  /// With e4m3 on both sides, a thread's two rows are both gate rows or both up rows.
  OPFORGE_DEVICE bool has_up_rows() const { return p_.gated && thread() % 32 >= 16; }

  /// Of this thread's row h, for the stage at `k`.
  OPFORGE_DEVICE void load_scales(int h, int k) {
    __builtin_assume(__isGlobal(rows_[h].scales));
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const int at = least(k + i * (kDepth / kScales), p_.length - 1) * (Tile::kFp8 ? 2 : 1);
      scales_[i][h] = p_.weight.template load_scale<Tile::kFormat>(rows_[h], at);
    }
  }

  OPFORGE_DEVICE Scale scale(int h, int i = 0) const {
    return p_.weight.template decode_scale<Tile::kFormat>(scales_[i % kScales][h]);
  }

  template <int kN>
  OPFORGE_DEVICE void multiply_16_bit(Sums& sums) {
    int in_use = 0;
#pragma unroll
    for (auto& block : sums) pin(block, kN / 2);
#pragma unroll 1
    for (int k = span_.begin; k < span_.end; k += kDepth, at_.advance()) {
      const auto& stage = shared_.stages[at_.stage];
      shared_.pipeline.await_full(at_);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const uint64_t weights = descriptor(stage.weights[step / 4], (index_ * kBlocks + b) * 64);
          wgmma<T, kN, Tile::kTransposed>(
              sums[b], weights + step % 4 * (Tile::kTransposed ? kNext16Rows : kNext16Columns),
              descriptor(stage.tokens[step / 4]) + step % 4 * kNext16Columns,
              k > span_.begin || step > 0);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (k > span_.begin) shared_.pipeline.release(in_use, p_.cluster);
      in_use = at_.stage;
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& block : sums) pin(block, kN / 2);
    shared_.pipeline.release(in_use, p_.cluster);
  }

  /// Each block's product is scaled and added in float32, while the other consumer multiplies. That
  /// sets the pace, and takes one instruction for each sum if the weights' scales are folded in.
  template <int kN>
  OPFORGE_DEVICE void multiply_fp8(float (&sums)[kTokens / 2]) {
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) sums[i] = 0;
#pragma unroll 1
    for (int k = span_.begin; k < span_.end; k += kDepth, at_.advance()) {
      const auto& stage = shared_.stages[at_.stage];
      const uint64_t weights = descriptor(stage.weights[0], index_ * 64),
                     tokens = descriptor(stage.tokens[0]);
      float part[kN / 2];
      shared_.pipeline.await_full(at_);
      // Ahead of the products, which leave the shared memory little time for anything else.
      simt::Pack<float, 4> by_token[kN / 16];
#pragma unroll
      for (int j = 0; j < kN / 16; ++j)
        by_token[j] =
            simt::load<4>(&shared_.scales[at_.stage][has_up_rows()][16 * j + thread() % 4 * 4]);
      await_turn(index_);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
        wgmma_fp8<kN>(part, weights + step * kNext16Columns, tokens + step * kNext16Columns,
                      step > 0);
      }
      cute::warpgroup_commit_batch();
      pass_turn(index_);
      const float by_row[2] = {Tile::kFolds ? 1 : scale(0).factor,
                               Tile::kFolds ? 1 : scale(1).factor};
      if (!Tile::kFolds) load_scales(0, k + kDepth), load_scales(1, k + kDepth);
      cute::warpgroup_wait<0>();
      pin(part);
      shared_.pipeline.release_own(at_.stage);
#pragma unroll
      for (int i = 0; i < kN / 2; ++i)
        sums[i] += part[i] * by_row[i / 2 % 2] * by_token[i / 8][i / 4 % 2 * 2 + i % 2];
    }
  }

  /// The epilogue wants both in one thread.
  template <int kN>
  OPFORGE_DEVICE void pair_gates_with_ups(float (&sums)[kTokens / 2]) const {
    const bool is_up = has_up_rows();
#pragma unroll
    for (int i = 0; i < kN / 2; i += i % 2 ? 3 : 1) {
      const float got = simt::shuffle_xor(is_up ? sums[i] : sums[i + 2], 16);
      sums[i] = is_up ? got : sums[i];
      sums[i + 2] = is_up ? sums[i + 2] : got;
    }
  }

  /// Weights pass through registers, and are widened while earlier ones are multiplied.
  template <int kN>
  OPFORGE_DEVICE void multiply_widening(float (&sums)[kTokens / 2]) {
    using Widener = sm80::Widener<T, Tile::kFormat>;
    pin(sums, kN / 2);
#pragma unroll 1
    for (int k = span_.begin; k < span_.end; k += kDepth, at_.advance()) {
      auto& stage = shared_.stages[at_.stage];
      const Widener wideners[2][2] = {{Widener(scale(0, 0)), Widener(scale(1, 0))},
                                      {Widener(scale(0, 1)), Widener(scale(1, 1))}};
      load_scales(0, k + kDepth), load_scales(1, k + kDepth);
      shared_.pipeline.await_full(at_);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int step = 4 * slab + i;
          const uint2 low = widen(stage, wideners[step / (kDepth / 32)][0], 0, step);
          const uint2 high = widen(stage, wideners[step / (kDepth / 32)][1], 8, step);
          weights[i] = {low.x, high.x, low.y, high.y};
        }
        pin(weights);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wgmma<T, kN>(sums, weights[i], descriptor(stage.tokens[slab]) + i * kNext16Columns,
                       k > span_.begin || slab > 0 || i > 0);
        }
        cute::warpgroup_commit_batch();
      }
      cute::warpgroup_wait<0>();
      shared_.pipeline.release_own(at_.stage);
    }
    pin(sums, kN / 2);
  }

  /// This thread's two pairs of the 16 weights of `step`, in its first row or the one 8 below.
  template <class Widener>
  OPFORGE_DEVICE uint2 widen(typename Tile::Stage& stage, const Widener& widener, int below,
                             int step) const {
    const int row = index_ * 64 + thread() / 32 * 16 + below + thread() % 32 / 4, t = thread() % 4;
    if constexpr (Tile::kFormat == Format::int4) {
      const uint4 run = *stage.weights[0].at(row, step / 2);
      const uint32_t words[2] = {step % 2 ? run.z : run.x, step % 2 ? run.w : run.y};
      return {widener.pair(&words[0], t), widener.pair(&words[1], t)};
    } else {
      const auto* pairs = reinterpret_cast<const uint16_t*>(stage.weights[0].at(row, step));
      const uint32_t words[2] = {pairs[t], pairs[t + 4]};
      return {widener.pair(&words[0], 0), widener.pair(&words[1], 0)};
    }
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  Span span_;
  Cursor<Tile::kStages> at_;
  WeightRow rows_[2];            ///< Behind this thread's two rows of the sums.
  uint32_t scales_[kScales][2];  ///< Of the coming stage, not yet decoded.
};

}  // namespace opforge::sm90
