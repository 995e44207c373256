// The tokens' choices of experts, which every CTA works out for itself.
#pragma once

#include "ops/feed_forward/exchange.cuh"
#include "ops/moe/router.cuh"

namespace opforge::feed_forward {

/// The experts that any token has chosen have *places*, in the order of their ids. Each is read
/// once, whatever the number of its tokens. A finisher warp takes a token, and a lane a choice.
class Routes {
  template <int kPerLane>
  using Router = simt::Router<BFloat16, kPerLane>;

 public:
  /// What is published for a row of the router: an expert's key, or else the logit itself.
  static OPFORGE_DEVICE uint32_t word_of(const Params& p, int row, float logit) {
    const BFloat16 rounded = simt::round_to<BFloat16>(logit);
    return row < num_experts(p) ? Router<1>::key(rounded, row) ^ kFlipped : rounded.bits;
  }

  /// By all threads.
  OPFORGE_DEVICE void init() {
    if (threadIdx.x == 0) count_ = 0;
    if (threadIdx.x < kWords) chosen_[threadIdx.x] = 0;
    if (threadIdx.x < kMostSlots) reinterpret_cast<int4*>(choices_)[threadIdx.x] = {-1, -1, -1, -1};
  }

  /// By all finishers, from rows of words in shared memory. All but the weights, which can wait.
  OPFORGE_DEVICE void choose(const Params& p, const BFloat16* rows) {
    for_own_tokens(p, [&](int token, int slot) {
      with_router(p, rows, token, 0, [&](auto router) {
        router.choose(p.top_k - 1);
        if (lane() >= p.top_k) return;
        const int id = router.expert_in(keys_[slot] = router.own_key());
        atomicOr(&chosen_[id / 32u], 1u << id % 32u);
      });
    });
    sync_finishers();
    for_own_tokens(p, [&](int token, int slot) {
      const int id = lane() < p.top_k ? Router<1>::expert_in(keys_[slot]) : 32 * kWords;
      const int place = count_below(id);
      if (lane() < p.top_k) experts_[place] = id, choices_[place][token] = lane();
      if (lane() == p.top_k && token == 0) count_ = place;
    });
    sync_finishers();
  }

  OPFORGE_DEVICE void weigh(const Params& p, const BFloat16* rows) {
    for_own_tokens(p, [&](int token, int slot) {
      with_router(p, rows, token, lane() < p.top_k ? keys_[slot] : 0, [&](auto router) {
        const float weight = router.own_weight(p.renormalize);
        if (lane() < p.top_k) weights_[slot] = weight;
      });
    });
    sync_finishers();
  }

  OPFORGE_DEVICE int count() const { return count_; }
  OPFORGE_DEVICE int expert(int place) const { return experts_[place]; }
  /// Which of the token's choices that expert is, or -1.
  OPFORGE_DEVICE int choice(int place, int token) const { return choices_[place][token]; }
  OPFORGE_DEVICE float weight(int slot) const { return weights_[slot]; }

 private:
  static constexpr int kWords = DirectParams::kMostLogits / 32;
  /// One of a key's bits between its logit and its id, which are all alike. With it flipped, the
  /// low half never looks unwritten.
  static constexpr uint32_t kFlipped = 0x4000;
  static_assert(kMostTokens == sizeof(int4));

  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }
  static OPFORGE_DEVICE int num_experts(const Params& p) { return p.matrices[kRoutedUp].experts; }

  template <class F>
  static OPFORGE_DEVICE void for_own_tokens(const Params& p, F f) {
#pragma unroll 1
    for (int token = finisher_thread() / 32u; token < p.num_tokens; token += kFinishers)
      f(token, token * p.top_k + lane());
  }

  template <class F>
  static OPFORGE_DEVICE void with_router(const Params& p, const BFloat16* rows, int token,
                                         uint32_t own, F f) {
    const auto* words = reinterpret_cast<const uint32_t*>(rows + token * p.shared.input_stride);
    const auto call = [&](auto per_lane) {
      uint32_t keys[per_lane];
#pragma unroll
      for (int i = 0; i < per_lane; ++i)
        keys[i] = 32 * i + lane() < num_experts(p) ? words[32 * i + lane()] ^ kFlipped : 0;
      f(Router<per_lane>(keys, own));
    };
    num_experts(p) <= 16 * kWords ? call(Constant<kWords / 2>{}) : call(Constant<kWords>{});
  }

  OPFORGE_DEVICE int count_below(int id) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      count += __popc(chosen_[i] & __funnelshift_lc(~0u, 0, greatest(id - 32 * i, 0)));
    return count;
  }

  alignas(16) int8_t choices_[kMostSlots][kMostTokens];
  uint32_t chosen_[kWords];  ///< A bit for each expert.
  union {
    uint32_t keys_[kMostSlots];
    float weights_[kMostSlots];
  };
  uint16_t experts_[kMostSlots];
  int count_;
};

}  // namespace opforge::feed_forward
