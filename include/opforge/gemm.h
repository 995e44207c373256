// Matrix products. Sums accumulate in float32, and float32 inputs never use TF32.
#pragma once

#include "opforge/context.h"

namespace opforge {

/// out [..., N] = x [..., K] * weight [N, K]^T + bias [N].
OPFORGE_API void linear(const Context& ctx, const Tensor& out, const Tensor& x,
                        const Tensor& weight, const OptionalTensor& bias = {});

/// out [B, M, N] = a [B, M, K] * b [B, K, N]. `b` may have any strides.
OPFORGE_API void batched_gemm(const Context& ctx, const Tensor& out, const Tensor& a,
                              const Tensor& b);

/// Multiplies consecutive runs of the rows of x [M, K], tokens_per_expert[e] long, by
/// weight [E, N, K][e]^T. Result row p lands in out[p], or in out[dst_to_src[p]]. Rows that nothing
/// lands in are zero.
OPFORGE_API void group_gemm(const Context& ctx, const Tensor& out, const Tensor& x,
                            const Tensor& weight, const Tensor& tokens_per_expert,
                            const OptionalTensor& dst_to_src = {});

}  // namespace opforge
