// Attention over packed sequences. q and out are [num_tokens, num_heads, head_dim], with head_dim
// at most 512 and any whole number of query heads per KV head. A sequence's queries are its last
// positions. With 16-bit inputs, probabilities may be rounded to that type.
#pragma once

#include "opforge/rope.h"

namespace opforge {

/// For a query at position i and a key at j, the logit is scale * q.k, then softcapped, then less
/// alibi_slopes[head] * |i - j|. A query that sees no key gives zeros, and an LSE of -inf.
struct AttentionOptions {
  std::optional<float> scale;     ///< 1 / sqrt(head_dim) by default.
  bool causal = true;             ///< Only j <= i is visible.
  std::optional<int64_t> window;  ///< Only |i - j| < window is visible.
  OptionalTensor kv_starts;       ///< [num_seqs]. Only j >= kv_starts[sequence] is visible.
  std::optional<float> softcap;   ///< s becomes softcap * tanh(s / softcap).
  OptionalTensor alibi_slopes;    ///< [num_heads]
  OptionalTensor sinks;           ///< [num_heads]: one more logit, whose value is zero.
  OptionalTensor k_scale;         ///< Of a float8_e4m3 cache: one element, or one per KV head.
  OptionalTensor v_scale;
};

/// Key j of sequence s is row j % block_size of block block_table[s, j / block_size]. `seq_lens`
/// counts cached tokens, the queries' own included. Without `cu_seqlens_q` [num_seqs + 1], each
/// sequence has one query. `lse` is float32 [num_tokens, num_heads], a natural log.
OPFORGE_API void paged_attention(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                                 const Tensor& q, const Tensor& key_cache,
                                 const Tensor& value_cache, const Tensor& block_table,
                                 const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q = {},
                                 const AttentionOptions& options = {});

/// The same for absorbed multi-head latent attention. All heads of q [num_tokens, num_heads, up to
/// 576] see one `cache` [num_blocks, block_size, as wide], whose rows are the keys. A value is the
/// first `value_dim` of its key, and `out` is as wide.
OPFORGE_API void mla_attention(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                               const Tensor& q, const Tensor& cache, const Tensor& block_table,
                               const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                               float scale, int64_t value_dim = 512, bool causal = true);

/// As paged_attention, over packed k and v, [total_keys, num_kv_heads, head_dim]. The heads of v
/// and `out` may have a size of their own.
OPFORGE_API void varlen_attention(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                                  const Tensor& q, const Tensor& k, const Tensor& v,
                                  const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k,
                                  const AttentionOptions& options = {});

struct RopeAttentionOptions {
  PrologueOptions prologue;
  OptionalTensor gate;  ///< Like the query. The result is multiplied by its sigmoid.
  // As in AttentionOptions.
  std::optional<float> scale;
  std::optional<int64_t> window;
  std::optional<float> softcap;
  OptionalTensor sinks;
  OptionalTensor v_weight;  ///< As in qk_norm_rope_cache_ex.
};

/// All that lies between an attention layer's projections: qk_norm_rope_cache, causal
/// paged_attention and sigmoid_gate. A token's slot is negative, or the place that `block_table`
/// gives it, which no other sequence of the call may see. A small decode is one launch on Hopper.
OPFORGE_API void qk_norm_rope_attention(const Context& ctx, const Tensor& out, const Tensor& query,
                                        const Tensor& key, const Tensor& value,
                                        const Tensor& positions, const Tensor& cos_sin_cache,
                                        const Tensor& key_cache, const Tensor& value_cache,
                                        const Tensor& slot_mapping, const Tensor& block_table,
                                        const Tensor& seq_lens,
                                        const OptionalTensor& cu_seqlens_q = {},
                                        const RopeAttentionOptions& options = {});

/// Joins attention over two disjoint sets of keys. A part whose LSE is infinite is empty.
OPFORGE_API void merge_attention_states(const Context& ctx, const Tensor& out, const Tensor& lse,
                                        const Tensor& out_a, const Tensor& lse_a,
                                        const Tensor& out_b, const Tensor& lse_b);

}  // namespace opforge
