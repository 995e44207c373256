#pragma once

#include "opforge/context.h"

namespace opforge {

/// Rotates `query` and `key`, each [num_tokens, heads * head_dim] or [num_tokens, heads, head_dim],
/// in place. `cos_sin_cache` is [max_position, rot], cosines then sines; the first `rot` channels
/// of a head turn. NeoX pairs channel i with i + rot/2, the other style 2i with 2i + 1.
/// `positions` is [num_tokens], or [axes, num_tokens] with `position_axes` [rot/2] naming the axis
/// of each frequency. A negative position leaves its channels as they are.
OPFORGE_API void rotary_embedding(const Context& ctx, const Tensor& positions, const Tensor& query,
                                  const OptionalTensor& key, int64_t head_dim,
                                  const Tensor& cos_sin_cache, bool is_neox = true,
                                  const OptionalTensor& position_axes = {});

}  // namespace opforge
