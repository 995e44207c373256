// All that a pre-norm decoder does between two mixers, which are attention or Gated DeltaNet.
#pragma once

#include "opforge/elementwise.h"
#include "opforge/weight.h"

namespace opforge {

/// w2 * (activation(gate * x) * (up * x)).
struct GatedMlp {
  Weight w13;  ///< [2 * width, H], gate rows first.
  Weight w2;   ///< [H, width].
};

/// As in routed_moe.
struct RoutedExperts {
  /// [E, H]. Beside a dense MLP it may have one more row, whose sigmoid weighs that MLP's output.
  Tensor router;
  Weight w13;  ///< [E, 2 * width, H].
  Weight w2;   ///< [E, H, width].
  int64_t top_k = 1;
  bool renormalize = true;
};

/// A norm, and then a dense MLP, routed experts, or both: the MLP is then the shared expert.
struct FeedForward {
  Tensor norm_weight;
  std::optional<GatedMlp> dense;
  std::optional<RoutedExperts> routed;
  Activation activation = Activation::silu;
};

/// A norm, and the projections of its result.
struct InProjection {
  Tensor norm_weight;
  Weight weight;                ///< [N, H].
  std::optional<Weight> extra;  ///< Further rows, in a format of their own.
  OptionalTensor bias;          ///< Of all rows.
};

/// From one mixer's result x [T, K] and the residual stream [T, H], the next mixer's projections
/// `out` and the new stream `sum`:
///
///   s   = residual + linear(x, out_proj)
///   sum = s + feed_forward(rms_norm(s))
///   out = linear(rms_norm(sum), in_proj)
///
/// Each step may be rounded to the dtype of x.
OPFORGE_API void fused_feed_forward(const Context& ctx, const Tensor& out, const Tensor& sum,
                                    const Tensor& x, const Tensor& residual, const Weight& out_proj,
                                    const FeedForward& feed_forward, const InProjection& in_proj,
                                    float eps = 1e-6f, float weight_offset = 0);

}  // namespace opforge
