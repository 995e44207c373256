// The Hopper product's main loops, one for each kind of operands.
#pragma once

#include "ops/gemm/hopper_loads.cuh"
#include "ops/gemm/widen.cuh"

namespace opforge::sm90 {

/// One consumer's share of each tile.
template <class T, class Tile>
class Multiplier {
  static constexpr int kBlocks = Tile::kBlocks, kTokens = Tile::kTokens, kDepth = Tile::kDepth;
  using Sums = typename Tile::Sums;

 public:
  OPFORGE_DEVICE Multiplier(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p), shared_(shared), index_(index), span_(p) {}

  /// Runs the main loop with the narrowest MMA that covers `rows`.
  template <int kN = kTokens>
  OPFORGE_DEVICE void multiply(Sums& sums, const Work& work, int rows) {
    if constexpr (kN > 16) {
      if (rows <= kN - 16) return multiply<kN - 16>(sums, work, rows);
    }
    if constexpr (Tile::kWidens) {
      multiply_widening<kN>(sums[0], work);
    } else if constexpr (Tile::kFp8) {
      multiply_fp8<kN>(sums[0], work);
    } else {
      multiply_16_bit<kN>(sums);
    }
  }

 private:
  /// The weights behind this thread's row `half` of the sums.
  OPFORGE_DEVICE WeightRow own_row(const Work& work, int half) const {
    const int column = work.column + columns_of(p_, thread() / 32 * 16) + thread() % 32 / 4;
    return simt::paired_weights<T, Tile::kFormat>(p_, work.tile.group, column, 8, half == 1);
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

  /// Each block's product is scaled and added in float32, while the other consumer multiplies.
  template <int kN>
  OPFORGE_DEVICE void multiply_fp8(float (&sums)[kTokens / 2], const Work& work) {
    const char* row_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      row_scales[i] =
          own_row(work, i).scales + span_.begin / kDepth * (p_.weight.has_wide_scales ? 4 : 2);
    }
    const auto next_scale = [&](int i) {
      asm volatile("" : "+l"(row_scales[i]));  // Or the compiler works it out anew each time.
      __builtin_assume(__isGlobal(row_scales[i]));
      const uint32_t bits = p_.weight.load_scale<Format::fp8>({nullptr, row_scales[i]}, 0);
      row_scales[i] += p_.weight.has_wide_scales ? 4 : 2;
      return bits;
    };
    uint32_t ahead[2] = {next_scale(0), next_scale(1)};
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
        by_token[j] = simt::load<4>(&shared_.token_scales[at_.stage][16 * j + thread() % 4 * 4]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
        wgmma_fp8<kN>(part, weights + step * kNext16Columns, tokens + step * kNext16Columns,
                      step > 0);
      }
      cute::warpgroup_commit_batch();
      const float by_row[2] = {p_.weight.decode_scale<Format::fp8>(ahead[0]).factor,
                               p_.weight.decode_scale<Format::fp8>(ahead[1]).factor};
      if (k + kDepth < span_.end) ahead[0] = next_scale(0), ahead[1] = next_scale(1);
      cute::warpgroup_wait<0>();
      pin(part);
      shared_.pipeline.release_own(at_.stage);
#pragma unroll
      for (int i = 0; i < kN / 2; ++i) {
        sums[i] += part[i] * by_token[i / 8][i / 4 % 2 * 2 + i % 2] * by_row[i / 2 % 2];
      }
    }
  }

  /// Weights pass through registers, and are widened while earlier ones are multiplied.
  template <int kN>
  OPFORGE_DEVICE void multiply_widening(float (&sums)[kTokens / 2], const Work& work) {
    using Widener = sm80::Widener<T, Tile::kFormat>;
    constexpr int kScales = Tile::kFormat == Format::int4 ? 2 : 1;  // In a stage, for each row.
    const WeightRow rows[2] = {own_row(work, 0), own_row(work, 1)};
    uint32_t ahead[kScales][2];
    const auto load_scales = [&](int k) {
#pragma unroll
      for (int i = 0; i < 2 * kScales; ++i) {
        const int at = least(k + i / 2 * (kDepth / kScales), p_.length - 1);
        __builtin_assume(__isGlobal(rows[i % 2].scales));
        ahead[i / 2][i % 2] = p_.weight.template load_scale<Tile::kFormat>(rows[i % 2], at);
      }
    };
    const auto widener = [&](int span, int half) {
      return Widener(p_.weight.template decode_scale<Tile::kFormat>(ahead[span % kScales][half]));
    };
    load_scales(span_.begin);
    pin(sums, kN / 2);
#pragma unroll 1
    for (int k = span_.begin; k < span_.end; k += kDepth, at_.advance()) {
      auto& stage = shared_.stages[at_.stage];
      const Widener wideners[2][2] = {{widener(0, 0), widener(0, 1)},
                                      {widener(1, 0), widener(1, 1)}};
      load_scales(k + kDepth);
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
};

}  // namespace opforge::sm90
