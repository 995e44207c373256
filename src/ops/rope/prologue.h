#pragma once

#include "core/call.h"
#include "opforge/rope.h"
#include "ops/rope/params.h"

namespace opforge {

/// The arguments of qk_norm_rope_cache.
PrologueParams check_prologue(Call& call, const Tensor& out, const Tensor& query, const Tensor& key,
                              const Tensor& value, const Tensor& positions,
                              const Tensor& cos_sin_cache, const Tensor& key_cache,
                              const OptionalTensor& value_cache, const Tensor& slot_mapping,
                              const PrologueOptions& options, const OptionalTensor& v_weight);

}  // namespace opforge
