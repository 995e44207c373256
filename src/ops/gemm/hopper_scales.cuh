// How the scales of the e4m3 product reach shared memory.
#pragma once

#include "ops/gemm/hopper_tiles.cuh"

namespace opforge::sm90 {

/// The producer's threads that write scales. Its last warp starts the TMA loads instead.
inline constexpr int kScalingThreads = kWarpgroup - 32;

/// Writes each stage's scales, one or two tokens to a thread. The consumers are short of time, so
/// where it can it multiplies in those of the weights. A load returns behind the copies that came
/// before it, so each serves many stages.
template <class Tile>
class ScaleLoader {
  static constexpr int kEach = ceil_div(Tile::kTokens, kScalingThreads);

 public:
  /// `row_of(r)` is the row of x behind the tile's token r.
  template <class F>
  OPFORGE_DEVICE ScaleLoader(const HopperParams& p, const Work& work, Span span, F row_of)
      : p_(p), work_(work), span_(span) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      next_[i] = row_of(threadIdx.x + i * kScalingThreads) * ceil_div(p.length, kFourStages) +
                 span.begin / kFourStages;
    }
    load_weights(span.begin);
    load_tokens();
  }

  /// Ahead of each four stages of the span in turn.
  OPFORGE_DEVICE void refill(int k) {
    first_ = (k - span_.begin) / Tile::kDepth % 16;
    if (first_ == 0 && k > span_.begin) load_weights(k);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      tokens_[i] = ahead_[i];
      next_[i] += k + kFourStages < span_.end;
    }
    load_tokens();
  }

  OPFORGE_DEVICE void write(float (&scales)[2][Tile::kTokens], int stage_of_four) const {
    const int r = threadIdx.x, place = (r & ~14) | (r & 6) << 1 | (r & 8) >> 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float weight = simt::shuffle(weight_, 16 * h + first_ + stage_of_four);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (r + i * kScalingThreads < Tile::kTokens || i == 0)
          scales[h][place + i * kScalingThreads] = tokens_[i][stage_of_four] * weight;
      }
    }
  }

 private:
  static constexpr int kFourStages = 4 * Tile::kDepth;

  OPFORGE_DEVICE void load_tokens() {
#pragma unroll
    for (int i = 0; i < kEach; ++i) ahead_[i] = simt::load<4>(p_.x_scales + size_t{4} * next_[i]);
  }

  /// Of 16 stages from `k`, one to a lane. The upper half of the warp has those of the up rows.
  OPFORGE_DEVICE void load_weights(int k) {
    if (!Tile::kFolds) return;
    const int lane = threadIdx.x % 32, at = least<int>(k + lane % 16 * Tile::kDepth, p_.length - 1);
    const WeightRow row =
        p_.weight_row<Fp8, Format::fp8>(work_.tile.group, work_.column, p_.gated && lane >= 16);
    __builtin_assume(__isGlobal(row.scales));
    weight_ = p_.weight.scale_at<Format::fp8>(row, 2 * at).factor;
  }

  const HopperParams& p_;
  const Work& work_;
  Span span_;
  uint32_t next_[kEach];  ///< In units of four scales.
  simt::Pack<float, 4> tokens_[kEach], ahead_[kEach];
  float weight_ = 1;
  int first_;  ///< The lane with the weights' scale for the first of the four stages.
};

struct NoScales {
  template <class... Unused>
  OPFORGE_DEVICE explicit NoScales(const Unused&...) {}
};

}  // namespace opforge::sm90
