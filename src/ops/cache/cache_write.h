// Writing to the paged cache, for other families.
#pragma once

#include "core/call.h"
#include "ops/cache/params.h"

namespace opforge {

/// Checks the caches, slots and scales against `key` and `value`, which the caller has checked as
/// [num_tokens, num_kv_heads, head_dim]. The values may have a size of their own.
CacheWriteParams check_cache_write(Call& call, const Tensor& key, const OptionalTensor& value,
                                   const Tensor& key_cache, const OptionalTensor& value_cache,
                                   const Tensor& slot_mapping, const OptionalTensor& k_scale,
                                   const OptionalTensor& v_scale);

}  // namespace opforge
