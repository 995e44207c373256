// Matrix products. Sums accumulate in float32, and float32 inputs never use TF32.
#pragma once

#include "opforge/elementwise.h"
#include "opforge/weight.h"

namespace opforge {

/// out [..., N] = x [..., K] * weight [N, K]^T + bias [N]. `out` has the dtype of x, or float32.
OPFORGE_API void linear(const Context& ctx, const Tensor& out, const Tensor& x,
                        const Weight& weight, const OptionalTensor& bias = {});

/// residual_rms_norm and then linear, for x [num_tokens, K]: `sum` is x + residual, `normed` its
/// norm, and `out` the product of that, which may be float32. For one token on a GPU this is one
/// launch.
OPFORGE_API void norm_linear(const Context& ctx, const Tensor& out, const Tensor& normed,
                             const Tensor& sum, const Tensor& x, const OptionalTensor& residual,
                             const Tensor& norm_weight, const Weight& weight,
                             const OptionalTensor& bias = {}, float eps = 1e-6f,
                             float weight_offset = 0);

/// norm_linear and then act_and_mul, for weight [2N, K]: the first half of a gated MLP. The two
/// products are never rounded or written.
OPFORGE_API void norm_gated_linear(const Context& ctx, const Tensor& out, const Tensor& normed,
                                   const Tensor& sum, const Tensor& x,
                                   const OptionalTensor& residual, const Tensor& norm_weight,
                                   const Weight& weight, Activation activation = Activation::silu,
                                   float eps = 1e-6f, float weight_offset = 0);

/// out [B, M, N] = a [B, M, K] * b [B, K, N]. `b` may have any strides.
OPFORGE_API void batched_gemm(const Context& ctx, const Tensor& out, const Tensor& a,
                              const Tensor& b);

/// Multiplies consecutive runs of the rows of x [M, K], tokens_per_expert[e] long, by
/// weight [E, N, K][e]^T. Result row p lands in out[p], or in out[dst_to_src[p]]. Rows that nothing
/// lands in are zero.
OPFORGE_API void group_gemm(const Context& ctx, const Tensor& out, const Tensor& x,
                            const Weight& weight, const Tensor& tokens_per_expert,
                            const OptionalTensor& dst_to_src = {});

}  // namespace opforge
