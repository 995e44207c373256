#pragma once

#include "ops/gemm/formats/weights.h"
#include "ops/gemm/gemv/ring_plan.h"
#include "ops/moe/params.h"

namespace opforge {

/// The two weight tensors of the routed experts, or of the shared one.
struct Experts {
  Weights w13, w2;
  int width = 0;
};

/// fused_moe without a sort, where tokens are so few that they seldom share an expert.
struct DirectParams {
  DType dtype;
  int num_tokens, hidden_size;
  Activation activation;
  Rows out, x;
  Routing routing;
  SlotWeights weights;
  Experts routed, shared;
  void* activations;  ///< Per token: top_k rows of routed.width, then one of shared.width.

  /// With its logits given, the first kernel makes the choices, and writes the ids and weights.
  TopkParams topk{};
  static constexpr int kMostLogits = 512;

  /// Into the L2, while the preceding kernel runs. That is the router, which leaves the memory
  /// idle.
  bool prefetches_shared = false;
  bool evicts_first = false;  ///< No other token reads these weights, and more layers will follow.
  int up_warps = 0, down_warps = 0;  ///< That share a run of 16 weight rows.

  bool is_mixed() const {
    const Format format = routed.w13.format;
    return routed.w2.format != format ||
           (shared.width > 0 && (shared.w13.format != format || shared.w2.format != format));
  }

  /// A token's choices, and then its shared expert if there is one.
  OPFORGE_INLINE int choices_per_token() const { return routing.top_k + (shared.width > 0); }

  /// A lone token's shared expert goes first, in so many CTAs: it needs no routing.
  OPFORGE_INLINE int leading_ctas() const { return num_tokens == 1 ? shared.width / 8 : 0; }

  int64_t up_ctas() const {
    if (leading_ctas() > 0) return activations_per_token() / 8;
    return int64_t{num_tokens} * choices_per_token() * greatest(routed.width, shared.width) / 8;
  }

  int64_t down_ctas() const { return int64_t{num_tokens} * ceil_div(hidden_size, 16); }

  OPFORGE_INLINE int64_t activations_per_token() const {
    return int64_t{routing.top_k} * routed.width + shared.width;
  }
};

struct RingMoeParams : DirectParams {
  RingPlan up, down;
  Divisor slots, top_k;
};

void moe_direct_sm80(const DirectParams&, const Launch&);
void moe_ring_sm90(const RingMoeParams&, const Launch&);

}  // namespace opforge
