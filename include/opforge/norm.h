// RMS norms over the last dimension: norm(x) = x * rsqrt(mean(x^2) + eps) * (weight + offset).
// `weight` and `bias` have the dtype of x, or float32.
#pragma once

#include "opforge/context.h"

namespace opforge {

/// out = norm(x).
OPFORGE_API void rms_norm(const Context& ctx, const Tensor& out, const Tensor& x,
                          const Tensor& weight, float eps = 1e-6f, float weight_offset = 0.0f);

/// In place: `residual` becomes x + residual, and `x` becomes its norm.
OPFORGE_API void fused_add_rms_norm(const Context& ctx, const Tensor& x, const Tensor& residual,
                                    const Tensor& weight, float eps = 1e-6f,
                                    float weight_offset = 0.0f);

/// residual_out = x + bias + residual, and out = norm(residual_out), as stored.
OPFORGE_API void residual_rms_norm(const Context& ctx, const Tensor& out,
                                   const Tensor& residual_out, const Tensor& x,
                                   const OptionalTensor& residual, const Tensor& weight,
                                   float eps = 1e-6f, const OptionalTensor& bias = {},
                                   float weight_offset = 0.0f);

/// out = (norm(x) + residual) * factor, where `factor` has one element: the end of a block whose
/// output is normed.
OPFORGE_API void rms_norm_add(const Context& ctx, const Tensor& out, const Tensor& x,
                              const Tensor& residual, const Tensor& weight, float eps = 1e-6f,
                              float weight_offset = 0.0f, const OptionalTensor& factor = {});

/// out = norm(x) * silu(gate).
OPFORGE_API void gated_rms_norm(const Context& ctx, const Tensor& out, const Tensor& x,
                                const Tensor& gate, const Tensor& weight, float eps = 1e-6f);

}  // namespace opforge
