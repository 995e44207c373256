// moe_topk with softmax scoring for one token, by one warp inside another kernel.
#pragma once

#include "arch/simt/math.cuh"
#include "core/online_softmax.h"
#include "core/order.h"
#include "ops/moe/direct.h"

namespace opforge::simt {

/// A 16-bit logit leaves room in its key for the expert, so one reduction finds each choice.
template <class T, int kPerLane>
class Router {
 public:
  OPFORGE_DEVICE Router(const T* row, int num_experts) {
    T logits[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = row[least(expert(i), num_experts - 1)];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      keys_[i] = expert(i) < num_experts ? key(logits[i], expert(i)) : 0;
  }

  /// From this lane's keys, of any experts and with 0 for none, and that of its choice if known.
  OPFORGE_DEVICE explicit Router(const uint32_t (&keys)[kPerLane], uint32_t own = 0) : own_(own) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys_[i] = keys[i];
  }

  static OPFORGE_DEVICE uint32_t key(T logit, int expert) {
    return (key_of(as_float(logit)) | kIdBits) - expert;
  }
  static OPFORGE_DEVICE int expert_in(uint32_t key) { return static_cast<int>(~key & kIdBits); }

  /// The expert of choice `last`. Lane c is left with the key of choice c, up to that one.
  OPFORGE_DEVICE int choose(int last) {
    uint32_t taken = ~0u;
#pragma unroll 1
    for (int choice = 0; choice <= last; ++choice) {
      uint32_t below = 0;  // Subtracting wraps the keys that are left to the top, in order.
#pragma unroll
      for (const uint32_t key : keys_) below = greatest(below, key - taken);
      taken += warp_max(below);
      if (choice == threadIdx.x % 32) own_ = taken;
    }
    return expert_in(taken);
  }

  /// Of this lane's choice, once all have been made.
  OPFORGE_DEVICE uint32_t own_key() const { return own_; }

  /// Likewise, by the whole warp.
  OPFORGE_DEVICE float own_weight(bool renormalize) const {
    const float origin = OnlineSoftmax{logit_in(shuffle(own_, 0))}.origin();
    const auto share = [&](uint32_t key) {
      return key == 0 ? 0 : Math::exp(logit_in(key) - origin);
    };
    float sum = renormalize ? share(own_) : 0;
#pragma unroll
    for (int i = 0; i < kPerLane && !renormalize; ++i) sum += share(keys_[i]);
    return share(own_) * OnlineSoftmax{0, warp_reduce(sum, Plus{})}.normalizer();
  }

 private:
  static constexpr uint32_t kIdBits = DirectParams::kMostLogits - 1;

  static OPFORGE_DEVICE int expert(int i) { return 32 * i + threadIdx.x % 32; }
  static OPFORGE_DEVICE float logit_in(uint32_t key) {
    return tame(__uint_as_float(__float_as_uint(score_of(key)) & ~kIdBits));
  }

  uint32_t keys_[kPerLane];
  uint32_t own_ = 0;
};

}  // namespace opforge::simt
