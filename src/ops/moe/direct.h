#pragma once

#include "ops/gemm/formats/weights.h"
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
  bool has_w13_bias, has_w2_bias;  ///< Here, where a kernel's first load of parameters finds them.
  Rows out, x;
  Routing routing;
  SlotWeights weights;
  Experts routed, shared;
  void* activations;  ///< Per token: top_k rows of routed.width, then one of shared.width.

  /// With its logits given, the first kernel makes the choices, and writes the ids and weights.
  /// They are float32, or else for a plain softmax.
  TopkParams topk{};
  static constexpr int kMostLogits = TopkParams::kMostInRegisters;

  /// Of the shared expert: into the L2, while the preceding kernels leave the memory idle.
  int prefetched_w13_rows = 0, prefetched_w2_rows = 0;
  int repeats = 1;  ///< The runs of eight activations that a CTA of the first kernel makes in turn.
  bool keeps_order = false;  ///< Under batch invariance: the ordered kernel can run.

  Coefficients w13_bias = {}, w2_bias = {};  ///< Of the routed experts.

  OPFORGE_INLINE const Experts& experts_of(int choice) const {
    return choice < routing.top_k ? routed : shared;
  }
  template <class T>
  OPFORGE_INLINE float w2_bias_at(int expert, int column) const {
    return w2_bias.at<T>(expert * w2_bias.row_stride + column);
  }
  OPFORGE_INLINE int choices_per_token() const { return routing.top_k + (shared.width > 0); }
  OPFORGE_INLINE int64_t activations_per_token() const {
    return int64_t{routing.top_k} * routed.width + shared.width;
  }
};

void moe_direct_sm80(const DirectParams&, const Launch&);
void moe_direct_ordered_sm90(const DirectParams&, const Launch&);

}  // namespace opforge
