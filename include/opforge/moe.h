// Mixture of experts. A *slot* is one (token, choice) pair, numbered token * top_k + choice.
#pragma once

#include "opforge/elementwise.h"
#include "opforge/weight.h"

namespace opforge {

inline constexpr int kMaxExperts = 4096;

enum class Scoring : uint8_t { softmax, sigmoid };

struct TopkOptions {
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;            ///< Make each token's weights sum to 1.
  OptionalTensor bias;                ///< [E], added to the scores for the choice only.
  int64_t num_groups = 1;             ///< Equal runs of consecutive experts.
  std::optional<int64_t> top_groups;  ///< How many groups compete; all by default.
  float scale = 1.0f;                 ///< Multiplies the weights last.
};

/// Picks the `top_k` best experts of each row of `logits` [T, E], best first and ties to the lower
/// id, into `topk_weights` (float32) and `topk_ids` (int32), both [T, top_k]. NaN counts as -inf.
OPFORGE_API void moe_topk(const Context& ctx, const Tensor& topk_weights, const Tensor& topk_ids,
                          const Tensor& logits, int64_t top_k, const TopkOptions& options = {});

/// A stable sort of the slots of `topk_ids` [T, top_k] by expert, into int32 outputs. A slot whose
/// id is outside [0, num_experts) gets -1 in `src_to_dst`, and `dst_to_src` ends in as many -1s.
OPFORGE_API void moe_compute_index(const Context& ctx, const Tensor& src_to_dst,
                                   const Tensor& dst_to_src, const Tensor& tokens_per_expert,
                                   const Tensor& topk_ids, int64_t num_experts);

/// out[p] = x[dst_to_src[p] / top_k], or zeros where the index is negative.
OPFORGE_API void moe_expand(const Context& ctx, const Tensor& out, const Tensor& x,
                            const Tensor& dst_to_src, int64_t top_k);

/// out[t] = the sum over k of topk_weights[t, k] * y[t * top_k + k].
OPFORGE_API void moe_combine(const Context& ctx, const Tensor& out, const Tensor& y,
                             const Tensor& topk_weights);

/// An expert that every token takes.
struct SharedExpert {
  Weight w13;                    ///< [2 * width, H], gate rows first.
  Weight w2;                     ///< [H, width].
  OptionalTensor token_weights;  ///< [T] or [T, 1]; 1 by default.
  bool has_logits = false;       ///< The weights are the sigmoids of `token_weights`.
};

struct MoeOptions {
  Activation activation = Activation::silu;
  int64_t expert_offset = 0;  ///< The id of w13[0]. Slots with ids of other experts add nothing.
  std::optional<SharedExpert> shared;
};

/// The whole expert layer for x [T, H], w13 [E, 2I, H] (gate rows first) and w2 [E, H, I]. Each
/// expert's activation and output may be rounded to the dtype of x.
OPFORGE_API void fused_moe(const Context& ctx, const Tensor& out, const Tensor& x,
                           const Weight& w13, const Weight& w2, const Tensor& topk_weights,
                           const Tensor& topk_ids, const MoeOptions& options = {});

/// Of the routed experts.
struct ExpertExtras {
  OptionalTensor w13_bias;  ///< [E, 2I], added before the activation.
  OptionalTensor w2_bias;   ///< [E, H], added before the routing weight multiplies.
  /// [all experts]: each id's place in w13, or -1 if it is elsewhere. It replaces `expert_offset`.
  OptionalTensor expert_map;
};

OPFORGE_API void fused_moe_ex(const Context& ctx, const Tensor& out, const Tensor& x,
                              const Weight& w13, const Weight& w2, const Tensor& topk_weights,
                              const Tensor& topk_ids, const MoeOptions& options,
                              const ExpertExtras& extras);

/// moe_topk with softmax scoring, and then fused_moe. `logits` is [T, all experts]. For a few
/// tokens on a GPU the choice costs no launch.
OPFORGE_API void routed_moe(const Context& ctx, const Tensor& out, const Tensor& x,
                            const Weight& w13, const Weight& w2, const Tensor& logits,
                            int64_t top_k, bool renormalize = true, const MoeOptions& options = {});

/// The same with any routing. `upcoming` is the weights that the next layer reads first: if they
/// are contiguous, a GPU may bring some into its L2 while routing leaves the memory idle. No result
/// depends on them. `expert_scales` [all experts] multiplies the weights of each one's tokens.
OPFORGE_API void routed_moe_ex(const Context& ctx, const Tensor& out, const Tensor& x,
                               const Weight& w13, const Weight& w2, const Tensor& logits,
                               int64_t top_k, const TopkOptions& routing, const MoeOptions& options,
                               const ExpertExtras& extras, const OptionalTensor& upcoming = {},
                               const OptionalTensor& expert_scales = {});

}  // namespace opforge
