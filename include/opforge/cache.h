// The paged cache: [num_blocks, block_size, num_kv_heads, head_dim], with any strides on the first
// three dimensions.
#pragma once

#include <vector>

#include "opforge/context.h"

namespace opforge {

/// Writes token t of `key` and `value`, [num_tokens, num_kv_heads, head_dim], to row
/// slot % block_size of block slot / block_size, for slot = slot_mapping[t]. Negative slots are
/// skipped. A float8_e4m3 cache stores value / scale, saturating; a scale is float32, with one
/// element or one per head.
OPFORGE_API void reshape_paged_cache(const Context& ctx, const Tensor& key,
                                     const OptionalTensor& value, const Tensor& key_cache,
                                     const OptionalTensor& value_cache, const Tensor& slot_mapping,
                                     const OptionalTensor& k_scale = {},
                                     const OptionalTensor& v_scale = {});

/// For each (source, destination) row of `block_mapping` [n, 2], copies pool[source] to
/// pool[destination] in every pool. Pools have any shape, strides and dtype; `value_caches` may be
/// empty. A pair with a negative index is skipped.
OPFORGE_API void block_copy(const Context& ctx, const std::vector<Tensor>& key_caches,
                            const std::vector<Tensor>& value_caches, const Tensor& block_mapping);

}  // namespace opforge
