// The online softmax of the tensor-core kernels, on accumulators as both kinds of MMA leave them: a
// thread has two rows, 8 apart, and acc[4j + 2h + i] is its row h at column 8j + 2 * (lane % 4) +
// i.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "arch/sm80/mma.cuh"
#include "ops/attention/partial.cuh"

namespace opforge::sm80 {

/// Without kMayBend, bends_logits() must be false.
template <class T, bool kMayBend = true>
class WarpSoftmax {
 public:
  /// `warp_row` is the first of the warp's 16 rows in `block`.
  OPFORGE_DEVICE WarpSoftmax(const AttentionParams& p, const RowBlock& block, int warp_row)
      : p_(p),
        block_(block),
        row_(warp_row + threadIdx.x % 32 / 4),
        unmasked_(p.seen_by_all(block)),
        scale_(p.scale * p.keys.scales(block.kv_head)) {}

  /// Turns the scores of keys from `first_key` into weights.
  template <int N>
  OPFORGE_DEVICE void weigh(float (&s)[N], int first_key) {
    exponentiate(s, score(s, first_key));
  }

  /// The first half of weigh(). Returns what `s` is still to be multiplied by to give logits.
  template <int N>
  OPFORGE_DEVICE float score(float (&s)[N], int first_key) const {
    const int key = first_key + threadIdx.x % 4 * 2;
    float scale = scale_ * kLog2E;
    if (kMayBend && p_.bends_logits()) {
      bend(s, key);
      scale = kLog2E;
    } else if (!(scale > 0)) {
#pragma unroll
      for (float& value : s) value *= scale_;
      scale = kLog2E;
    }
    if (!unmasked_.has_all(first_key, 2 * N)) mask(s, key);
    return scale;
  }

  /// The second half.
  template <int N>
  OPFORGE_DEVICE void exponentiate(float (&s)[N], float scale) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float max = fmaxf(s[2 * h], s[2 * h + 1]);
#pragma unroll
      for (int j = 4; j < N; j += 4) max = fmaxf(max, fmaxf(s[j + 2 * h], s[j + 2 * h + 1]));
      const float before = states_[h].max;
      states_[h].max = fmaxf(before, simt::warp_reduce(max, simt::Larger{}, 4) * scale);
      corrections_[h] = simt::fast_exp2(before - states_[h].origin());
    }
    const float origins[2] = {states_[0].origin(), states_[1].origin()};
    // Added one by one to a large running sum, small weights would be lost.
    float added[2] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      s[i] = simt::fast_exp2(fmaf(s[i], scale, -origins[i / 2 % 2]));
      added[i / 2 % 2] += s[i];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) states_[h].sum = fmaf(states_[h].sum, corrections_[h], added[h]);
  }

  /// Brings accumulators of earlier values to the origin of the latest weights.
  template <int N>
  OPFORGE_DEVICE void rescale(float (&acc)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) acc[i] *= corrections_[i / 2 % 2];
  }

  /// The same, unless no row of the warp has a new largest logit, as is usual in later steps.
  template <int N>
  OPFORGE_DEVICE void rescale_if_needed(float (&acc)[N]) const {
    if (__any_sync(simt::kAllLanes, corrections_[0] != 1 || corrections_[1] != 1)) rescale(acc);
  }

  /// What rescale() multiplies the thread's row h by.
  OPFORGE_DEVICE float correction(int h) const { return corrections_[h]; }

  /// For a warp that takes another's weights to finish with.
  OPFORGE_DEVICE simt::Vector<OnlineSoftmax, 2>& states() { return states_; }

  /// Of the thread's row h. The whole warp must call it.
  OPFORGE_DEVICE OnlineSoftmax state(int h) const {
    return {states_[h].max, simt::warp_reduce(states_[h].sum, simt::Plus{}, 4)};
  }

  /// Where each of the thread's rows goes, and what its accumulators are to be multiplied by.
  template <int kHalves>
  struct Ends {
    T* rows[kHalves];
    float factors[kHalves];
  };

  /// After the last weights. One half is enough for a block of at most 8 rows.
  template <int kHalves = 2>
  OPFORGE_DEVICE Ends<kHalves> finish(bool stores_lse = true) const {
    Ends<kHalves> ends;
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const int r = row_ + 8 * h;
      const int token = p_.token_of(block_, r), head = p_.head_of(block_, r);
      ends.factors[h] = p_.template finish<T>(
          token, head, state(h), stores_lse && r < block_.rows && threadIdx.x % 4 == 0);
      ends.rows[h] = p_.out.template at<T>(token, head);
    }
    return ends;
  }

  /// Normalises the accumulators of values, and writes them, with kGates through p.gate.
  template <bool kGates = false, int N, int kHalves>
  OPFORGE_DEVICE void write(const float (&acc)[N], const Ends<kHalves>& ends,
                            int first_channel = 0) const {
    using Chunk = simt::Vector<T, 8>;
    const int t = threadIdx.x % 4;
    Chunk gates[kHalves][N / 16];
#pragma unroll
    for (int h = 0; kGates && h < kHalves; ++h) {
      const T* row = p_.template row_of<T>(p_.gate, block_, row_ + 8 * h);
#pragma unroll
      for (int j = 0; j < N / 4; j += 4)
        gates[h][j / 4] = simt::load<8>(row + least(first_channel + 8 * (j + t), p_.value_dim - 8));
    }
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
#pragma unroll
      for (int j = 0; j < N / 4; j += 4) {
        uint4 chunk = chunk_of_row<T>(acc, j, h, ends.factors[h]);
        if (kGates) chunk = bit_cast<uint4>(simt::gated(bit_cast<Chunk>(chunk), gates[h][j / 4]));
        const int column = first_channel + 8 * (j + t);
        if (row_ + 8 * h < block_.rows && column < p_.value_dim)
          __stwb(reinterpret_cast<uint4*>(ends.rows[h] + column), chunk);
      }
    }
  }

  /// In place of finish() and write(), for a part of the keys. `first_row` is the block's.
  template <int N>
  OPFORGE_DEVICE void write_partial(const float (&acc)[N], const Partials& partials, int first_row,
                                    int first_channel = 0) const {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const OnlineSoftmax own = state(h);
      const int r = row_ + 8 * h;
      if (r >= block_.rows) continue;
      if (t + first_channel == 0) partials.states[first_row + r] = own;
      auto* pairs =
          reinterpret_cast<float2*>(partials.acc + (first_row + r) * p_.value_dim + first_channel) +
          t;
#pragma unroll
      for (int j = 0; j < N / 4; ++j) {
        if (first_channel + 8 * j < p_.value_dim)
          pairs[4 * j] = {acc[4 * j + 2 * h], acc[4 * j + 2 * h + 1]};
      }
    }
  }

 private:
  /// The softcap of AttentionParams::bend(). Two more special functions for each score would halve
  /// prefill's speed, so up to 3/4 of the cap, tanh is a minimax polynomial, good to 3e-6.
  template <int N>
  OPFORGE_DEVICE void cap(float (&s)[N]) const {
    // A larger cap changes no score, and their ratios to it would underflow.
    const float cap = fminf(p_.softcap, 0x1p60f), to_ratio = __fdividef(scale_, cap);
    const auto near = [&](float x) {
      const float y = x * x;
      return x * fmaf(y,
                      fmaf(y,
                           fmaf(y, fmaf(y, cap * 0.013158442f, cap * -0.050334997f),
                                cap * 0.132701062f),
                           cap * -0.333298422f),
                      cap);
    };
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) largest[i % 2] = fmaxf(largest[i % 2], fabsf(s[i] *= to_ratio));
    if (__all_sync(simt::kAllLanes, fmaxf(largest[0], largest[1]) <= 0.75f)) {
#pragma unroll
      for (float& x : s) x = near(x);
      return;
    }
#pragma unroll
    for (float& x : s) {
      const float below = simt::fast_reciprocal(1 + simt::fast_exp2(x * (2 * kLog2E)));
      x = fabsf(x) <= 0.75f ? near(x) : fmaf(below, -2 * cap, cap);
    }
  }

  template <int N>
  OPFORGE_DEVICE void bend(float (&s)[N], int key) const {
    const bool has_cap = p_.softcap > 0;
    if (has_cap) cap(s);
    if (has_cap && !p_.alibi_slopes.data) return;
    const float scale = has_cap ? 1 : scale_;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float slope = p_.template slope<T>(p_.head_of(block_, row_ + 8 * h));
      const auto distance = static_cast<float>(p_.position_of(block_, row_ + 8 * h) - key);
#pragma unroll
      for (int c = 0; c < N / 2; ++c) {
        float& value = s[c / 2 * 4 + 2 * h + c % 2];
        value = value * scale - slope * fabsf(distance - (c / 2 * 8 + c % 2));
      }
    }
  }

  template <int N>
  OPFORGE_DEVICE void mask(float (&s)[N], int key) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int position = p_.position_of(block_, row_ + 8 * h);
      const KeyRange seen = p_.keys_between(block_.seq, position, position);
      const KeyRange columns{seen.begin - key, seen.end - key};
#pragma unroll
      for (int c = 0; c < N / 2; ++c) {
        if (!columns.has(c / 2 * 8 + c % 2)) s[c / 2 * 4 + 2 * h + c % 2] = -kInfinity;
      }
    }
  }

  const AttentionParams& p_;
  const RowBlock& block_;
  int row_;
  KeyRange unmasked_;
  float scale_;
  simt::Vector<OnlineSoftmax, 2> states_;  ///< Each sum is of this thread's columns only.
  float corrections_[2];
};

}  // namespace opforge::sm80
