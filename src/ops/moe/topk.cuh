// moe_topk for one token, by one warp: scores, the best groups if there are any, and then top-k by
// repeated argmax. Each lane owns every kWarpSize-th expert, and every kWarpSize-th choice.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "core/online_softmax.h"
#include "ops/moe/params.h"
#include "ops/moe/scoring.h"

namespace opforge::simt {

template <class T>
class Topk {
 public:
  /// `keys` is shared memory with a word for each expert and group. sync() makes the warp's writes
  /// to it visible.
  template <class Sync>
  OPFORGE_DEVICE Topk(const TopkParams& p, int64_t token, uint32_t* keys, Sync sync)
      : p_(p), token_(token), logits_(p.logits.row<T>(token)), keys_(keys) {
    if (p.bias.data) {
      if (!p.is_sigmoid) state_ = softmax_of_all();
      for (int expert = lane(); expert < p.num_experts; expert += kWarpSize) {
        const float x = tame(logit(expert));
        const float score =
            p.is_sigmoid ? 1 / (1 + expf(-x)) : expf(x - state_.origin()) * state_.normalizer();
        keys[expert] = key_of(score + p.bias.at<T>(expert));
      }
    } else {
      // Logits order as their scores do, and no rounding makes them tie.
#pragma unroll 8
      for (int expert = lane(); expert < p.num_experts; expert += kWarpSize)
        keys[expert] = key_of(logit(expert));
    }
    if (p.top_groups < p.num_groups) drop_losing_groups(sync);
  }

  /// The best expert that is left.
  OPFORGE_DEVICE int take() {
    uint32_t best = 0, best_expert = 0;
#pragma unroll 8
    for (int expert = lane(); expert < p_.num_experts; expert += kWarpSize) {
      const uint32_t key = keys_[expert];
      if (key > best) best = key, best_expert = expert;
    }
    const bool leads = best == warp_max(best);
    const int winner = ~warp_max(leads ? ~best_expert : 0);
    if (winner % kWarpSize == lane()) keys_[winner] = 0;
    return winner;
  }

  /// Takes all choices, and writes their ids and weights. Returns the last.
  OPFORGE_DEVICE int write() {
    int32_t* ids = p_.ids.row<int32_t>(token_);
    int winner = 0, first_choice = 0;
    for (int k = 0; k < p_.top_k; ++k) {
      winner = take();
      if (k % kWarpSize == lane()) ids[k] = winner;
      if (k == lane()) first_choice = winner;
    }
    const auto id = [&](int k) { return k < kWarpSize ? first_choice : ids[k]; };
    const auto chosen = [&](int k) { return log_score(tame(logit(id(k))), p_.is_sigmoid); };
    if (p_.renormalize) state_ = softmax_of(p_.top_k, chosen);
    if (!p_.renormalize && !p_.is_sigmoid && !p_.bias.data) state_ = softmax_of_all();
    for (int k = lane(); k < p_.top_k; k += kWarpSize) {
      p_.weights.row<float>(token_)[k] =
          expf(chosen(k) - state_.origin()) * state_.normalizer() * p_.scale_of<T>(id(k));
    }
    return winner;
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  OPFORGE_DEVICE float logit(int expert) const { return as_float(logits_[expert]); }

  /// Of value(i) for i in [0, count).
  template <class F>
  static OPFORGE_DEVICE OnlineSoftmax softmax_of(int count, F value) {
    OnlineSoftmax state;
    for (int i = lane(); i < count; i += kWarpSize) state.max = fmaxf(state.max, value(i));
    state.max = warp_reduce(state.max, Larger{});
    for (int i = lane(); i < count; i += kWarpSize) state.sum += expf(value(i) - state.origin());
    state.sum = warp_reduce(state.sum, Plus{});
    return state;
  }

  OPFORGE_DEVICE OnlineSoftmax softmax_of_all() const {
    return softmax_of(p_.num_experts, [&](int expert) { return tame(logit(expert)); });
  }

  template <class Sync>
  OPFORGE_DEVICE void drop_losing_groups(Sync sync) {
    const int size = p_.num_experts / p_.num_groups;
    uint32_t* group_keys = keys_ + p_.num_experts;
    sync();
    for (int group = lane(); group < p_.num_groups; group += kWarpSize)
      group_keys[group] = group_key(keys_ + group * size, size, p_.bias.data != nullptr);
    sync();
    for (int expert = lane(); expert < p_.num_experts; expert += kWarpSize) {
      if (group_rank(group_keys, p_.num_groups, expert / size) >= p_.top_groups) keys_[expert] = 0;
    }
  }

  const TopkParams& p_;
  int64_t token_;
  const T* logits_;
  uint32_t* keys_;
  /// What divides a score: 1 for a sigmoid, and the sum over all experts for a softmax.
  OnlineSoftmax state_{0, 1};
};

}  // namespace opforge::simt
