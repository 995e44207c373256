// moe_topk with softmax scoring for one token, by one warp of 32 lanes in its registers, with
// the bits of topk.cuh.
#pragma once

#include "arch/simt/math.cuh"
#include "core/online_softmax.h"
#include "core/order.h"
#include "ops/moe/params.h"

namespace opforge::simt {

/// A 16-bit logit leaves room in its key for the expert, so one reduction finds each choice.
template <class T, int kPerLane>
class Router {
 public:
  OPFORGE_DEVICE Router(const TopkParams& p, int token) : p_(p), token_(token) {
    const T* row = p.logits.row<T>(token);
    T logits[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = row[least(expert(i), p.num_experts - 1)];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys_[i] =
          expert(i) < p.num_experts ? (key_of(as_float(logits[i])) | kIdBits) - expert(i) : 0;
    }
  }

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
    return static_cast<int>(~taken & kIdBits);
  }

  /// The ids and weights, after choosing them all.
  OPFORGE_DEVICE void write() const {
    const float origin = OnlineSoftmax{logit_in(shuffle(own_, 0))}.origin();
    const auto share = [&](uint32_t key) { return key == 0 ? 0 : expf(logit_in(key) - origin); };
    float sum = p_.renormalize ? share(own_) : 0;
#pragma unroll
    for (int i = 0; i < kPerLane && !p_.renormalize; ++i) sum += share(keys_[i]);
    const float normalizer = OnlineSoftmax{0, warp_reduce(sum, Plus{})}.normalizer();
    if (const int choice = threadIdx.x % 32; choice < p_.top_k) {
      p_.ids.row<int32_t>(token_)[choice] = static_cast<int>(~own_ & kIdBits);
      p_.weights.row<float>(token_)[choice] = share(own_) * normalizer;
    }
  }

 private:
  static constexpr uint32_t kIdBits = TopkParams::kMostInRegisters - 1;

  static OPFORGE_DEVICE int expert(int i) { return 32 * i + threadIdx.x % 32; }
  static OPFORGE_DEVICE float logit_in(uint32_t key) {
    return tame(__uint_as_float(__float_as_uint(score_of(key)) & ~kIdBits));
  }

  const TopkParams& p_;
  int token_;
  uint32_t keys_[kPerLane];
  uint32_t own_ = 0;
};

}  // namespace opforge::simt
