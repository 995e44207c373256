// What it means to sample, for the CPU and the GPU alike.
//
// Each token gets Gumbel noise from a hash of the seed, the step and its number, and the survivor
// with the highest noisy score is drawn. That needs no order among the tokens, so it does not
// depend on how the work is divided. Every filter keeps the tokens from some rank upwards.
#pragma once

#include <cmath>

#include "core/order.h"
#include "ops/sampling/params.h"

namespace opforge {

OPFORGE_INLINE Rank rank_of(uint32_t key, uint32_t token) { return Rank{key} << 32 | ~token; }
OPFORGE_INLINE float logit_of(Rank rank) { return score_of(static_cast<uint32_t>(rank >> 32)); }
OPFORGE_INLINE int token_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

/// The lowest rank that a token with this logit can have.
OPFORGE_INLINE Rank floor_of(float logit) { return Rank{key_of(logit)} << 32; }

/// A one-to-one mix, with the multipliers of MurmurHash3.
template <class Bits>
OPFORGE_INLINE Bits mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

OPFORGE_INLINE float quick_log(float x) {
#if defined(__CUDA_ARCH__)
  return __logf(x);
#else
  return logf(x);
#endif
}

/// One row's options. Values out of range, which a GPU cannot refuse, act like the nearest valid.
class Rule {
 public:
  OPFORGE_INLINE Rule(const SampleParams& p, int64_t row)
      : temperature_(p.temperature(row)),
        coldness_(least(greatest(1 / temperature_, FLT_MIN), FLT_MAX)),
        top_p_(p.top_p(row)),
        min_p_(p.min_p(row)),
        top_k_(top_k_of(p, row)) {
    const int64_t seed = p.seeds(row), step = p.steps.present ? p.steps(row) : 0;
    const int64_t words[] = {seed, seed >> 32, step, step >> 32};
    for (const int64_t word : words) {
      keys_[0] = mix(keys_[0] + static_cast<uint32_t>(word)) ^ keys_[1];
      keys_[1] = mix(keys_[1] + 0x9e3779b9u) + keys_[0];
    }
  }

  static OPFORGE_INLINE bool draws_from_all(const SampleParams& p, int64_t row) {
    return p.temperature(row) > 0 && top_k_of(p, row) == 0;
  }

  OPFORGE_INLINE bool is_greedy() const { return !(temperature_ > 0) || top_k_ == 1; }
  OPFORGE_INLINE bool has_top_k() const { return top_k_ > 0; }

  /// The log of a token's weight beside one with logit `best`.
  template <class Float>
  OPFORGE_INLINE Float log_weight(Float logit, float best) const {
    return (logit - best) * coldness_;
  }

  template <class Bits>
  OPFORGE_INLINE Bits hash(Bits token) const {
    return mix(mix(token ^ keys_[0]) + keys_[1]);
  }

  /// From about -2.8 to 22.9, and highest for the lowest hash.
  OPFORGE_INLINE float noise(uint32_t token) const {
    const float uniform = least((static_cast<float>(hash(token)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    // -log(1 - uniform), where the small values are the ones that count.
    float series = 1.0f / 7;
    for (int n = 6; n > 0; --n) series = series * uniform + 1.0f / static_cast<float>(n);
    return -quick_log(uniform < 0.125f ? series * uniform : -quick_log(1 - uniform));
  }

  /// `row` supplies, for its tokens from a given rank upwards,
  ///   kth(k, floor): a floor that leaves the best k of them, mass(floor): the sum of their
  ///   weights, and draw(floor): the rank of the one with the highest score.
  OPFORGE_EITHER_SIDE
  template <class Row>
  OPFORGE_INLINE int choose(Row& row, Rank best) const {
    Rank floor = floor_of(-FLT_MAX);
    if (is_greedy() || best < floor) return token_of(best);
    if (has_top_k()) floor = row.kth(top_k_, floor);
    const bool has_top_p = top_p_ < 1;
    const float budget = has_top_p ? top_p_ * row.mass(floor) : 0;
    if (min_p_ > 0) {
      floor = greatest(floor, floor_of(logit_of(best) + logf(least(min_p_, 1.0f)) / coldness_));
    }
    // If top-p drops the drawn token, it drops all worse ones too. That takes 1 - ln p rounds.
    for (;;) {
      const Rank drawn = row.draw(floor);
      floor = drawn + 1;
      if (!has_top_p || drawn >= best || row.mass(floor) < budget) return token_of(drawn);
    }
  }

 private:
  static OPFORGE_INLINE int top_k_of(const SampleParams& p, int64_t row) {
    const int64_t top_k = p.top_ks.present ? p.top_ks(row) : p.top_k;
    return in_range(top_k, p.vocabulary) ? static_cast<int>(top_k) : 0;
  }

  float temperature_, coldness_, top_p_, min_p_;
  int top_k_;
  uint32_t keys_[2] = {};
};

}  // namespace opforge
