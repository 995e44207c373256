#pragma once

#include "opforge/context.h"

namespace opforge {

/// Rotates `query` and `key`, each [num_tokens, heads * head_dim] or [num_tokens, heads, head_dim],
/// in place. `cos_sin_cache` is [max_position, rot], cosines then sines; the first `rot` channels
/// of a head rotate. NeoX pairs channel i with i + rot/2, the other style 2i with 2i + 1.
/// `positions` is [num_tokens], or [axes, num_tokens] with `position_axes` [rot/2] naming the axis
/// of each frequency. A negative position leaves its channels as they are.
OPFORGE_API void rotary_embedding(const Context& ctx, const Tensor& positions, const Tensor& query,
                                  const OptionalTensor& key, int64_t head_dim,
                                  const Tensor& cos_sin_cache, bool is_neox = true,
                                  const OptionalTensor& position_axes = {});

struct PrologueOptions {
  OptionalTensor q_weight, k_weight;  ///< [head_dim]. Without one, that side has no norm.
  float eps = 1e-6f;
  float weight_offset = 0;
  bool is_neox = true;
  OptionalTensor position_axes;
  OptionalTensor k_scale, v_scale;
};

/// All that comes between an attention layer's projections and its attention: rms_norm of each head
/// of `query` and `key`, rotary_embedding, and reshape_paged_cache, with one rounding. `out` gets
/// the new query, or zeros for a token whose slot is negative.
OPFORGE_API void qk_norm_rope_cache(const Context& ctx, const Tensor& out, const Tensor& query,
                                    const Tensor& key, const Tensor& value, const Tensor& positions,
                                    const Tensor& cos_sin_cache, const Tensor& key_cache,
                                    const Tensor& value_cache, const Tensor& slot_mapping,
                                    const PrologueOptions& options = {});

/// The same, with a norm of each head of `value`. In both, those may have a size of their own.
OPFORGE_API void qk_norm_rope_cache_ex(const Context& ctx, const Tensor& out, const Tensor& query,
                                       const Tensor& key, const Tensor& value,
                                       const Tensor& positions, const Tensor& cos_sin_cache,
                                       const Tensor& key_cache, const Tensor& value_cache,
                                       const Tensor& slot_mapping, const PrologueOptions& options,
                                       const OptionalTensor& v_weight);

}  // namespace opforge
