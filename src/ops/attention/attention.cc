#include "opforge/attention.h"

#include "ops/attention/paged.h"
#include "ops/attention/plan.h"

namespace opforge {
namespace {

constexpr int64_t kAny = Argument::kAny;
constexpr Kernel<MergeParams> kMergeKernels[] = {OPFORGE_PORTABLE(merge_states)};

Cache cache_of(Call& call, const Tensor& cache, const char* scale_name,
               const OptionalTensor& scale) {
  const auto bytes = [&](int dim) { return cache.stride(dim) * size_of(cache.dtype); };
  return {static_cast<const char*>(cache.data), bytes(0), bytes(1), bytes(2),
          head_scales(call, scale_name, scale, cache)};
}

void require_head_dim(const Call& call, const char* name, const Tensor& t, int most) {
  call.require(t.size(-1) >= 1 && t.size(-1) <= most, name, " must have a head_dim from 1 to ",
               most, ", got ", t.size(-1));
}

void check_queries(Call& call, const char* name, const Tensor& q, int widest = kMaxHeadDim) {
  call.input(name, q).floating().rank(3).rows();
  require_head_dim(call, name, q, widest);
  call.require(q.size(0) * q.size(1) < kMaxLength, name, " must have fewer than ", kMaxLength,
               " tokens times heads, got shape ", Shape(q));
}

/// Of `rank` dimensions, the first two of which count keys or blocks.
void check_keys(Call& call, const char* name, const Tensor& keys, size_t rank, const Tensor& q) {
  std::vector<int64_t> shape(rank - 1, kAny);
  shape.push_back(q.size(2));
  Argument& argument = call.input(name, keys).shape(shape).rows();
  q.dtype == DType::float32 ? argument.dtype(q.dtype)
                            : argument.dtype({q.dtype, DType::float8_e4m3});
  call.require(greatest(keys.size(0), keys.size(1)) < kMaxLength, name, " must have sizes below ",
               kMaxLength, ", got shape ", Shape(keys));
}

void require_groups(const Call& call, const char* q_name, const Tensor& q, const char* key_name,
                    const Tensor& keys) {
  call.require(keys.size(-2) >= 1 && q.size(1) % keys.size(-2) == 0, key_name,
               " must have a number of heads that divides ", q_name, "'s ", q.size(1), ", got ",
               keys.size(-2));
}

/// All but how keys are found. The caches are [num_blocks, block_size, num_kv_heads, head_dim].
AttentionParams common_params(Call& call, const Tensor& out, const OptionalTensor& lse,
                              const Tensor& q, const Tensor& keys, const Tensor& values,
                              int64_t num_seqs, const OptionalTensor& cu_seqlens_q,
                              const AttentionOptions& options) {
  const int64_t num_heads = q.size(1);
  call.require(num_seqs * num_heads < kMaxLength, "the batch must have fewer than ", kMaxLength,
               " sequences times heads, got ", num_seqs, " sequences");
  call.input("kv_starts", options.kv_starts).index().shape({num_seqs});
  call.input("alibi_slopes", options.alibi_slopes).coefficients_for(q).shape({num_heads});
  call.input("sinks", options.sinks).coefficients_for(q).shape({num_heads});
  call.output("out", out).dtype(q.dtype).shape({q.size(0), num_heads, values.size(3)}).rows();
  call.output("lse", lse).dtype(DType::float32).shape(shape_of(q, 1)).rows();

  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(q.size(2))));
  const float softcap = options.softcap.value_or(1);
  const int64_t window = options.window.value_or(kMaxLength);
  call.require(std::isfinite(scale), "scale must be finite, got ", scale);
  call.require(softcap > 0 && std::isfinite(softcap), "softcap must be positive and finite, got ",
               softcap);
  call.require(window >= 1, "window must be at least 1, got ", window);
  if (cu_seqlens_q) call.require_offsets("cu_seqlens_q", *cu_seqlens_q, q.size(0));

  AttentionParams p{};
  p.dtype = q.dtype;
  p.is_fp8 = keys.dtype == DType::float8_e4m3;
  p.aligned = (q.size(2) | values.size(3)) % 8 == 0;
  for (const Tensor* t : {&out, &q, &keys, &values}) p.aligned &= vector_of(*t) >= 8;
  p.num_seqs = static_cast<int>(num_seqs);
  p.num_tokens = static_cast<int>(q.size(0));
  p.num_kv_heads = static_cast<int>(keys.size(2));
  p.gqa_ratio = Divisor(num_heads / keys.size(2));
  p.head_dim = static_cast<int>(q.size(2));
  p.value_dim = static_cast<int>(values.size(3));
  p.out = Heads(out);
  p.lse = lse ? Heads(*lse) : Heads{};
  p.q = Heads(q);
  p.keys = cache_of(call, keys, "k_scale", options.k_scale);
  p.values = cache_of(call, values, "v_scale", options.v_scale);
  p.num_blocks = static_cast<int>(keys.size(0));
  p.block_size = Divisor(keys.size(1));
  p.cu_seqlens_q = Indices(cu_seqlens_q);
  p.kv_starts = Indices(options.kv_starts);
  p.scale = scale;
  p.softcap = options.softcap.value_or(0);
  p.causal = options.causal;
  p.window = static_cast<int>(least<int64_t>(window, kMaxLength));
  p.alibi_slopes = Coefficients(options.alibi_slopes);
  p.sinks = Coefficients(options.sinks);
  return p;
}

/// Only the entries that some query sees have to name a block.
void check_block_table(const Call& call, AttentionParams p, const Tensor& block_table,
                       const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                       const OptionalTensor& kv_starts) {
  const auto on_host = [&](Indices& indices, const OptionalTensor& tensor) {
    std::vector<int64_t> values = tensor ? call.visible_indices(*tensor) : std::vector<int64_t>();
    indices.data = values.data();
    indices.row_stride = 1;
    indices.is_wide = true;
    return values;
  };
  const std::vector<int64_t> lengths = on_host(p.seq_lens, seq_lens);
  if (lengths.empty()) return;
  const std::vector<int64_t> kept[] = {on_host(p.cu_seqlens_q, cu_seqlens_q),
                                       on_host(p.kv_starts, kv_starts)};
  for (int s = 0; s < p.num_seqs; ++s) {
    call.require(lengths[s] >= 0 && lengths[s] <= p.max_kv_len, "seq_lens must be from 0 to the ",
                 p.max_kv_len, " tokens that a row of block_table holds, got ", lengths[s]);
    const Sequence seq = p.sequence(s);
    const KeyRange live = p.live_keys(seq);
    if (seq.q_len == 0 || live.begin == live.end) continue;
    const int first = live.begin / p.block_size;
    const Tensor used =
        slice(slice(block_table, 0, s, 1), 1, first, ceil_div(live.end, p.block_size) - first);
    for (const int64_t block : call.visible_indices(used)) {
      call.require(in_range(block, p.num_blocks), "block_table must name one of the ", p.num_blocks,
                   " blocks for each key in sight, got ", block, " in sequence ", s);
    }
  }
}

/// For queries and caches that have been checked.
AttentionParams paged_params(Call& call, const Tensor& out, const OptionalTensor& lse,
                             const Tensor& q, const Tensor& key_cache, const Tensor& value_cache,
                             const Tensor& block_table, const Tensor& seq_lens,
                             const OptionalTensor& cu_seqlens_q, const AttentionOptions& options) {
  call.input("seq_lens", seq_lens).index().shape({cu_seqlens_q ? kAny : q.size(0)});
  const int64_t num_seqs = seq_lens.size(0);
  call.input("block_table", block_table).index().shape({num_seqs, kAny});
  call.input("cu_seqlens_q", cu_seqlens_q).index().shape({num_seqs + 1});

  AttentionParams p =
      common_params(call, out, lse, q, key_cache, value_cache, num_seqs, cu_seqlens_q, options);
  p.block_table = Indices(block_table);
  p.seq_lens = Indices(seq_lens);
  p.max_kv_len =
      static_cast<int>(least<int64_t>(block_table.size(1) * p.block_size, kMaxLength - 1));
  check_block_table(call, p, block_table, seq_lens, cu_seqlens_q, options.kv_starts);
  return p;
}

}  // namespace

AttentionParams check_paged(Call& call, const Tensor& out, const OptionalTensor& lse,
                            const char* q_name, const Tensor& q, const Tensor& key_cache,
                            const Tensor& value_cache, const Tensor& block_table,
                            const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                            const AttentionOptions& options) {
  check_queries(call, q_name, q);
  check_keys(call, "key_cache", key_cache, 4, q);
  require_groups(call, q_name, q, "key_cache", key_cache);
  call.input("value_cache", value_cache).like(key_cache).rows();
  return paged_params(call, out, lse, q, key_cache, value_cache, block_table, seq_lens,
                      cu_seqlens_q, options);
}

void paged_attention(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                     const Tensor& q, const Tensor& key_cache, const Tensor& value_cache,
                     const Tensor& block_table, const Tensor& seq_lens,
                     const OptionalTensor& cu_seqlens_q, const AttentionOptions& options) {
  Call call(ctx, "paged_attention");
  run_attention(call, check_paged(call, out, lse, "q", q, key_cache, value_cache, block_table,
                                  seq_lens, cu_seqlens_q, options));
}

void mla_attention(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                   const Tensor& q, const Tensor& cache, const Tensor& block_table,
                   const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q, float scale,
                   int64_t value_dim, bool causal) {
  Call call(ctx, "mla_attention");
  check_queries(call, "q", q, kMaxLatentDim);
  check_keys(call, "cache", cache, 3, q);
  const int64_t widest = least<int64_t>(q.size(2), kMaxHeadDim);
  call.require(value_dim >= 1 && value_dim <= widest, "value_dim must be from 1 to ", widest,
               ", got ", value_dim);
  AttentionOptions options;
  options.scale = scale;
  options.causal = causal;
  const Tensor keys = unsqueeze(cache, 2);
  AttentionParams p = paged_params(call, out, lse, q, keys, slice(keys, 3, 0, value_dim),
                                   block_table, seq_lens, cu_seqlens_q, options);
  p.is_latent = true;
  run_attention(call, p);
}

void varlen_attention(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                      const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cu_seqlens_q,
                      const Tensor& cu_seqlens_k, const AttentionOptions& options) {
  Call call(ctx, "varlen_attention");
  check_queries(call, "q", q);
  check_keys(call, "k", k, 3, q);
  require_groups(call, "q", q, "k", k);
  call.input("v", v).dtype(k.dtype).shape({k.size(0), k.size(1), kAny}).rows();
  require_head_dim(call, "v", v, kMaxHeadDim);
  call.input("cu_seqlens_q", cu_seqlens_q).index().rank(1);
  call.require(cu_seqlens_q.size(0) >= 1, "cu_seqlens_q must have an element, got none");
  call.input("cu_seqlens_k", cu_seqlens_k).index().shape(shape_of(cu_seqlens_q));

  const OptionalTensor offsets = cu_seqlens_q;
  AttentionParams p = common_params(call, out, lse, q, unsqueeze(k, 0), unsqueeze(v, 0),
                                    cu_seqlens_q.size(0) - 1, offsets, options);
  p.cu_seqlens_k = Indices(cu_seqlens_k);
  p.max_kv_len = p.block_size;
  call.require_offsets("cu_seqlens_k", cu_seqlens_k, k.size(0));
  run_attention(call, p);
}

void merge_attention_states(const Context& ctx, const Tensor& out, const Tensor& lse,
                            const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                            const Tensor& lse_b) {
  Call call(ctx, "merge_attention_states");
  call.input("out_a", out_a).floating().rows();
  call.require(out_a.size(-1) >= 1, "out_a must have a head_dim of 1 or more, got 0");
  call.input("lse_a", lse_a).dtype(DType::float32).shape(shape_of(out_a, 1));
  call.input("out_b", out_b).like(out_a).rows();
  call.input("lse_b", lse_b).like(lse_a);
  call.output("out", out).like(out_a).rows().may_alias(out_a).may_alias(out_b);
  call.output("lse", lse).like(lse_a).unit_stride();
  call.launch(kMergeKernels,
              MergeParams{out.dtype, count_rows(out), out.size(-1), Rows(out), Rows(out_a),
                          Rows(out_b), Rows(lse, 0), Rows(lse_a, 0), Rows(lse_b, 0)});
}

}  // namespace opforge
