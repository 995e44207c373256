#pragma once

#include "core/call.h"
#include "opforge/attention.h"
#include "ops/attention/params.h"

namespace opforge {

/// The arguments of paged_attention. Messages call the queries `q_name`.
AttentionParams check_paged(Call& call, const Tensor& out, const OptionalTensor& lse,
                            const char* q_name, const Tensor& q, const Tensor& key_cache,
                            const Tensor& value_cache, const Tensor& block_table,
                            const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                            const AttentionOptions& options);

}  // namespace opforge
