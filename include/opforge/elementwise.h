#pragma once

#include "opforge/context.h"

namespace opforge {

/// clamped_swiglu is gpt-oss's: g * sigmoid(1.702 g) * (u + 1), with the gate g at most 7 and the
/// up product u between -7 and 7.
enum class Activation : uint8_t { silu, gelu, gelu_tanh, clamped_swiglu };

/// out = x, with any strides on both sides. Casts among float32, float16 and bfloat16.
OPFORGE_API void copy(const Context& ctx, const Tensor& out, const Tensor& x);

/// out[i...] = x[indices[i...]] for x [num_rows, width]. A negative index gives a row of zeros.
OPFORGE_API void gather_rows(const Context& ctx, const Tensor& out, const Tensor& x,
                             const Tensor& indices);

/// out[t, j] = x[t, indices[j]] for x [num_tokens, width], or with `indices` [num_tokens, count],
/// x[t, indices[t, j]]. A negative index gives zero.
OPFORGE_API void gather_columns(const Context& ctx, const Tensor& out, const Tensor& x,
                                const Tensor& indices);

/// out = a + b, all of one shape.
OPFORGE_API void vector_add(const Context& ctx, const Tensor& out, const Tensor& a,
                            const Tensor& b);

/// out = x where x is not negative, else x * negative_slope.
OPFORGE_API void relu(const Context& ctx, const Tensor& out, const Tensor& x,
                      float negative_slope = 0.0f);

/// out = x * factor, and with a `softcap`, softcap * tanh(that / softcap).
OPFORGE_API void scale(const Context& ctx, const Tensor& out, const Tensor& x, float factor,
                       std::optional<float> softcap = {});

/// out = x * sigmoid(gate), all of one shape.
OPFORGE_API void sigmoid_gate(const Context& ctx, const Tensor& out, const Tensor& x,
                              const Tensor& gate);

/// out [..., d] = activation(x[..., :d]) * x[..., d:], or clamped_swiglu of the two halves.
OPFORGE_API void act_and_mul(const Context& ctx, const Tensor& out, const Tensor& x,
                             Activation activation);

OPFORGE_API void silu_and_mul(const Context& ctx, const Tensor& out, const Tensor& x);
OPFORGE_API void gelu_and_mul(const Context& ctx, const Tensor& out, const Tensor& x);
OPFORGE_API void gelu_tanh_and_mul(const Context& ctx, const Tensor& out, const Tensor& x);

}  // namespace opforge
