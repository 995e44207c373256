/* The C API, for C99 and for any language that can call it. Each operator is the C++ function of
 * the same name, which the header named above it describes, with its options spelled out. No
 * exception leaves these functions. */
#ifndef OPFORGE_C_API_H
#define OPFORGE_C_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define OPFORGE_C_API extern "C" __attribute__((visibility("default")))
#else
#define OPFORGE_C_API extern
#endif

/* NOLINTBEGIN(modernize-use-using) */

typedef enum opforge_status {
  OPFORGE_OK = 0,
  OPFORGE_INVALID_ARGUMENT = 1, /* Nothing has been written. */
  OPFORGE_DEVICE_ERROR = 2,     /* The GPU runtime refused a query or a launch. */
  OPFORGE_OUT_OF_MEMORY = 3,    /* On the host. */
  OPFORGE_INTERNAL_ERROR = 4
} opforge_status;

enum opforge_dtype {
  OPFORGE_FLOAT32 = 0,
  OPFORGE_FLOAT16 = 1,
  OPFORGE_BFLOAT16 = 2,
  OPFORGE_FLOAT8_E4M3 = 3,
  OPFORGE_INT32 = 4,
  OPFORGE_INT64 = 5,
  OPFORGE_UINT8 = 6,
  OPFORGE_BOOL = 7
};

enum opforge_device_type { OPFORGE_CPU = 0, OPFORGE_CUDA = 1 };

typedef struct opforge_device {
  int32_t type; /* An opforge_device_type. */
  int32_t index;
} opforge_device;

/* A view that owns nothing. `sizes` and `strides` are host memory, and only read during a call. */
typedef struct opforge_tensor {
  void* data;
  int32_t dtype; /* An opforge_dtype. */
  int32_t rank;  /* At most 8. */
  const int64_t* sizes;
  const int64_t* strides; /* In elements, and not negative. NULL means row-major. */
  opforge_device device;
} opforge_tensor;

/* Where an operator runs. All zeros is the CPU, without a workspace. */
typedef struct opforge_context {
  opforge_device device;
  void* stream; /* A cudaStream_t. */
  /* Scratch memory on the device. It may hold anything, and is in use until the work that the
   * operator put on the stream has finished. */
  void* workspace;
  size_t workspace_bytes;
  /* If not NULL, an operator runs nothing: it checks its arguments, and raises this number to the
   * workspace that it needs. Tensors then need no data. */
  size_t* workspace_needed;
} opforge_context;

/* The kinds of argument. An optional one may be NULL. */
typedef const opforge_tensor* opforge_in;
typedef const opforge_tensor* opforge_out; /* Its data is written. */
typedef const opforge_tensor* opforge_optional_in;
typedef const opforge_tensor* opforge_optional_out;
typedef const int64_t* opforge_optional_int;
typedef const float* opforge_optional_float;
typedef const char* opforge_name; /* Of a C++ enumerator, such as "gelu_tanh" or "gptq_v2". */
typedef const char* opforge_optional_name;
typedef struct opforge_outs {
  const opforge_tensor* tensors;
  size_t count;
} opforge_outs;

/* What an operator has gained since its release, for its _ex form. Set `size` to the struct's own,
 * and leave zeros for the defaults. */
typedef struct opforge_qk_norm_rope_cache_options {
  size_t size;
  opforge_optional_in v_weight;
} opforge_qk_norm_rope_cache_options;

typedef struct opforge_fused_moe_options {
  size_t size;
  opforge_optional_in w13_bias;
  opforge_optional_in w2_bias;
  opforge_optional_in expert_map;
} opforge_fused_moe_options;

typedef struct opforge_routed_moe_options {
  size_t size;
  opforge_optional_in upcoming;
  opforge_optional_in w13_bias;
  opforge_optional_in w2_bias;
  opforge_optional_in expert_map;
  opforge_optional_name scoring;
  opforge_optional_in bias;
  opforge_optional_int num_groups;
  opforge_optional_int top_groups;
  opforge_optional_float scale;
  opforge_optional_in expert_scales;
} opforge_routed_moe_options;

typedef struct opforge_gated_deltanet_options {
  size_t size;
  opforge_optional_out replay_buffer;
  opforge_optional_in seq_lens;
} opforge_gated_deltanet_options;

/* As in runtime.h. Tiers and instruction sets go by name. Strings live as long as the library. */
typedef struct opforge_settings {
  const char* max_tier;
  const char* max_isa;
  bool debug;
  bool dependent_launch;
} opforge_settings;

typedef struct opforge_device_info {
  const char* name;
  const char* tier;
  const char* isa;
  int64_t num_units;
  int64_t shared_bytes;
  int64_t l2_bytes;
} opforge_device_info;

typedef struct opforge_build_info {
  const char* version;
  const char* compiler;
  const char* cuda_version;
  const char* cuda_architectures;
  const char* tiers; /* With spaces between them. */
} opforge_build_info;

/* NOLINTEND(modernize-use-using) */

/* Why the calling thread's latest failed call did so. Valid until its next failure. */
OPFORGE_C_API const char* opforge_last_error(void);

/* A kernel of the calling thread's latest operator, or NULL past the last one. */
OPFORGE_C_API const char* opforge_last_kernel(size_t index);

OPFORGE_C_API int opforge_num_gpus(void);
OPFORGE_C_API opforge_status opforge_describe(opforge_device device, opforge_device_info* info);
OPFORGE_C_API opforge_status opforge_describe_build(opforge_build_info* info);

/* Of the calling thread. */
OPFORGE_C_API opforge_status opforge_get_settings(opforge_settings* settings);
OPFORGE_C_API opforge_status opforge_set_settings(const opforge_settings* settings);
OPFORGE_C_API opforge_status opforge_get_constant_weights(bool* promised);
OPFORGE_C_API opforge_status opforge_set_constant_weights(bool promised);
OPFORGE_C_API opforge_status opforge_get_batch_invariant(bool* wanted);
OPFORGE_C_API opforge_status opforge_set_batch_invariant(bool wanted);

/* Plans are text. What these give is valid until the calling thread's next call of one of them.
 * Other plans have spaces between them. */
OPFORGE_C_API opforge_status opforge_last_plan(const char** plan);
OPFORGE_C_API opforge_status opforge_other_plans(const char** plans);
OPFORGE_C_API opforge_status opforge_forced_plan(const char** plan);
OPFORGE_C_API opforge_status opforge_force_plan(const char* plan);

/* The build and the Python package read the declarations that start with this. */
#define OPFORGE_OPERATOR OPFORGE_C_API opforge_status

/* elementwise.h */
OPFORGE_OPERATOR opforge_copy(const opforge_context* ctx, opforge_out out, opforge_in x);
OPFORGE_OPERATOR opforge_gather_rows(const opforge_context* ctx, opforge_out out, opforge_in x,
                                     opforge_in indices);
OPFORGE_OPERATOR opforge_gather_columns(const opforge_context* ctx, opforge_out out, opforge_in x,
                                        opforge_in indices);
OPFORGE_OPERATOR opforge_vector_add(const opforge_context* ctx, opforge_out out, opforge_in a,
                                    opforge_in b);
OPFORGE_OPERATOR opforge_relu(const opforge_context* ctx, opforge_out out, opforge_in x,
                              float negative_slope);
OPFORGE_OPERATOR opforge_scale(const opforge_context* ctx, opforge_out out, opforge_in x,
                               float factor, opforge_optional_float softcap);
OPFORGE_OPERATOR opforge_sigmoid_gate(const opforge_context* ctx, opforge_out out, opforge_in x,
                                      opforge_in gate);
OPFORGE_OPERATOR opforge_act_and_mul(const opforge_context* ctx, opforge_out out, opforge_in x,
                                     opforge_name activation);
OPFORGE_OPERATOR opforge_silu_and_mul(const opforge_context* ctx, opforge_out out, opforge_in x);
OPFORGE_OPERATOR opforge_gelu_and_mul(const opforge_context* ctx, opforge_out out, opforge_in x);
OPFORGE_OPERATOR opforge_gelu_tanh_and_mul(const opforge_context* ctx, opforge_out out,
                                           opforge_in x);

/* reduce.h */
OPFORGE_OPERATOR opforge_reduce_sum(const opforge_context* ctx, opforge_out out, opforge_in x);
OPFORGE_OPERATOR opforge_reduce_max(const opforge_context* ctx, opforge_out out, opforge_in x);
OPFORGE_OPERATOR opforge_softmax(const opforge_context* ctx, opforge_out out, opforge_in x);

/* norm.h */
OPFORGE_OPERATOR opforge_rms_norm(const opforge_context* ctx, opforge_out out, opforge_in x,
                                  opforge_in weight, float eps, float weight_offset);
OPFORGE_OPERATOR opforge_fused_add_rms_norm(const opforge_context* ctx, opforge_out x,
                                            opforge_out residual, opforge_in weight, float eps,
                                            float weight_offset);
OPFORGE_OPERATOR opforge_residual_rms_norm(const opforge_context* ctx, opforge_out out,
                                           opforge_out residual_out, opforge_in x,
                                           opforge_optional_in residual, opforge_in weight,
                                           float eps, opforge_optional_in bias,
                                           float weight_offset);
OPFORGE_OPERATOR opforge_rms_norm_add(const opforge_context* ctx, opforge_out out, opforge_in x,
                                      opforge_in residual, opforge_in weight, float eps,
                                      float weight_offset, opforge_optional_in factor);
OPFORGE_OPERATOR opforge_gated_rms_norm(const opforge_context* ctx, opforge_out out, opforge_in x,
                                        opforge_in gate, opforge_in weight, float eps);

/* rope.h and cache.h */
OPFORGE_OPERATOR opforge_rotary_embedding(const opforge_context* ctx, opforge_in positions,
                                          opforge_out query, opforge_optional_out key,
                                          int64_t head_dim, opforge_in cos_sin_cache, bool is_neox,
                                          opforge_optional_in position_axes);
OPFORGE_OPERATOR opforge_reshape_paged_cache(const opforge_context* ctx, opforge_in key,
                                             opforge_optional_in value, opforge_out key_cache,
                                             opforge_optional_out value_cache,
                                             opforge_in slot_mapping, opforge_optional_in k_scale,
                                             opforge_optional_in v_scale);
OPFORGE_OPERATOR opforge_qk_norm_rope_cache(
    const opforge_context* ctx, opforge_out out, opforge_in query, opforge_in key, opforge_in value,
    opforge_in positions, opforge_in cos_sin_cache, opforge_out key_cache, opforge_out value_cache,
    opforge_in slot_mapping, opforge_optional_in q_weight, opforge_optional_in k_weight, float eps,
    float weight_offset, bool is_neox, opforge_optional_in position_axes,
    opforge_optional_in k_scale, opforge_optional_in v_scale);
OPFORGE_C_API opforge_status opforge_qk_norm_rope_cache_ex(
    const opforge_context* ctx, opforge_out out, opforge_in query, opforge_in key, opforge_in value,
    opforge_in positions, opforge_in cos_sin_cache, opforge_out key_cache, opforge_out value_cache,
    opforge_in slot_mapping, opforge_optional_in q_weight, opforge_optional_in k_weight, float eps,
    float weight_offset, bool is_neox, opforge_optional_in position_axes,
    opforge_optional_in k_scale, opforge_optional_in v_scale,
    const opforge_qk_norm_rope_cache_options* options);
OPFORGE_OPERATOR opforge_block_copy(const opforge_context* ctx, opforge_outs key_caches,
                                    opforge_outs value_caches, opforge_in block_mapping);

/* weight.h and gemm.h. `scale` and `quantize_activations` are those of the weight. */
OPFORGE_OPERATOR opforge_quantize_fp8(const opforge_context* ctx, opforge_out out,
                                      opforge_out scale, opforge_in x);
OPFORGE_OPERATOR opforge_pack_int4(const opforge_context* ctx, opforge_out data, opforge_out scale,
                                   opforge_in qweight, opforge_optional_in qzeros,
                                   opforge_in scales, opforge_name layout, int64_t group_size,
                                   opforge_optional_in order);
OPFORGE_OPERATOR opforge_pack_fp4(const opforge_context* ctx, opforge_out data, opforge_out scale,
                                  opforge_in codes, opforge_in scales,
                                  opforge_optional_in global_scale);
OPFORGE_OPERATOR opforge_linear(const opforge_context* ctx, opforge_out out, opforge_in x,
                                opforge_in weight, opforge_optional_in bias,
                                opforge_optional_in scale, bool quantize_activations);
OPFORGE_OPERATOR opforge_norm_linear(const opforge_context* ctx, opforge_out out,
                                     opforge_out normed, opforge_out sum, opforge_in x,
                                     opforge_optional_in residual, opforge_in norm_weight,
                                     opforge_in weight, opforge_optional_in bias, float eps,
                                     float weight_offset, opforge_optional_in scale,
                                     bool quantize_activations);
OPFORGE_OPERATOR opforge_norm_gated_linear(const opforge_context* ctx, opforge_out out,
                                           opforge_out normed, opforge_out sum, opforge_in x,
                                           opforge_optional_in residual, opforge_in norm_weight,
                                           opforge_in weight, opforge_name activation, float eps,
                                           float weight_offset, opforge_optional_in scale,
                                           bool quantize_activations);
OPFORGE_OPERATOR opforge_batched_gemm(const opforge_context* ctx, opforge_out out, opforge_in a,
                                      opforge_in b);
OPFORGE_OPERATOR opforge_group_gemm(const opforge_context* ctx, opforge_out out, opforge_in x,
                                    opforge_in weight, opforge_in tokens_per_expert,
                                    opforge_optional_in dst_to_src, opforge_optional_in scale,
                                    bool quantize_activations);

/* moe.h. `quantize_activations` has a bit for each of the four weights, in the order of their
 * scales. In routed_moe, `shared_token_weights` holds logits. */
OPFORGE_OPERATOR opforge_moe_topk(const opforge_context* ctx, opforge_out topk_weights,
                                  opforge_out topk_ids, opforge_in logits, int64_t top_k,
                                  opforge_name scoring, bool renormalize, opforge_optional_in bias,
                                  int64_t num_groups, opforge_optional_int top_groups, float scale);
OPFORGE_OPERATOR opforge_moe_compute_index(const opforge_context* ctx, opforge_out src_to_dst,
                                           opforge_out dst_to_src, opforge_out tokens_per_expert,
                                           opforge_in topk_ids, int64_t num_experts);
OPFORGE_OPERATOR opforge_moe_expand(const opforge_context* ctx, opforge_out out, opforge_in x,
                                    opforge_in dst_to_src, int64_t top_k);
OPFORGE_OPERATOR opforge_moe_combine(const opforge_context* ctx, opforge_out out, opforge_in y,
                                     opforge_in topk_weights);
OPFORGE_OPERATOR opforge_fused_moe(
    const opforge_context* ctx, opforge_out out, opforge_in x, opforge_in w13, opforge_in w2,
    opforge_in topk_weights, opforge_in topk_ids, opforge_name activation, int64_t expert_offset,
    opforge_optional_in shared_w13, opforge_optional_in shared_w2,
    opforge_optional_in shared_token_weights, opforge_optional_in w13_scale,
    opforge_optional_in w2_scale, opforge_optional_in shared_w13_scale,
    opforge_optional_in shared_w2_scale, int64_t quantize_activations);
OPFORGE_C_API opforge_status
opforge_fused_moe_ex(const opforge_context* ctx, opforge_out out, opforge_in x, opforge_in w13,
                     opforge_in w2, opforge_in topk_weights, opforge_in topk_ids,
                     opforge_name activation, int64_t expert_offset, opforge_optional_in shared_w13,
                     opforge_optional_in shared_w2, opforge_optional_in shared_token_weights,
                     opforge_optional_in w13_scale, opforge_optional_in w2_scale,
                     opforge_optional_in shared_w13_scale, opforge_optional_in shared_w2_scale,
                     int64_t quantize_activations, const opforge_fused_moe_options* options);
OPFORGE_OPERATOR opforge_routed_moe(
    const opforge_context* ctx, opforge_out out, opforge_in x, opforge_in w13, opforge_in w2,
    opforge_in logits, int64_t top_k, bool renormalize, opforge_name activation,
    int64_t expert_offset, opforge_optional_in shared_w13, opforge_optional_in shared_w2,
    opforge_optional_in shared_token_weights, opforge_optional_in w13_scale,
    opforge_optional_in w2_scale, opforge_optional_in shared_w13_scale,
    opforge_optional_in shared_w2_scale, int64_t quantize_activations);
OPFORGE_C_API opforge_status opforge_routed_moe_ex(
    const opforge_context* ctx, opforge_out out, opforge_in x, opforge_in w13, opforge_in w2,
    opforge_in logits, int64_t top_k, bool renormalize, opforge_name activation,
    int64_t expert_offset, opforge_optional_in shared_w13, opforge_optional_in shared_w2,
    opforge_optional_in shared_token_weights, opforge_optional_in w13_scale,
    opforge_optional_in w2_scale, opforge_optional_in shared_w13_scale,
    opforge_optional_in shared_w2_scale, int64_t quantize_activations,
    const opforge_routed_moe_options* options);

/* attention.h */
OPFORGE_OPERATOR opforge_paged_attention(
    const opforge_context* ctx, opforge_out out, opforge_optional_out lse, opforge_in q,
    opforge_in key_cache, opforge_in value_cache, opforge_in block_table, opforge_in seq_lens,
    opforge_optional_in cu_seqlens_q, opforge_optional_float scale, bool causal,
    opforge_optional_int window, opforge_optional_in kv_starts, opforge_optional_float softcap,
    opforge_optional_in alibi_slopes, opforge_optional_in sinks, opforge_optional_in k_scale,
    opforge_optional_in v_scale);
OPFORGE_OPERATOR opforge_qk_norm_rope_attention(
    const opforge_context* ctx, opforge_out out, opforge_in query, opforge_in key, opforge_in value,
    opforge_in positions, opforge_in cos_sin_cache, opforge_out key_cache, opforge_out value_cache,
    opforge_in slot_mapping, opforge_in block_table, opforge_in seq_lens,
    opforge_optional_in cu_seqlens_q, opforge_optional_in q_weight, opforge_optional_in k_weight,
    float eps, float weight_offset, bool is_neox, opforge_optional_in position_axes,
    opforge_optional_in k_scale, opforge_optional_in v_scale, opforge_optional_in gate,
    opforge_optional_float scale, opforge_optional_int window, opforge_optional_float softcap,
    opforge_optional_in sinks, opforge_optional_in v_weight);
OPFORGE_OPERATOR opforge_mla_attention(const opforge_context* ctx, opforge_out out,
                                       opforge_optional_out lse, opforge_in q, opforge_in cache,
                                       opforge_in block_table, opforge_in seq_lens,
                                       opforge_optional_in cu_seqlens_q, float scale,
                                       int64_t value_dim, bool causal);
OPFORGE_OPERATOR opforge_varlen_attention(
    const opforge_context* ctx, opforge_out out, opforge_optional_out lse, opforge_in q,
    opforge_in k, opforge_in v, opforge_in cu_seqlens_q, opforge_in cu_seqlens_k,
    opforge_optional_float scale, bool causal, opforge_optional_int window,
    opforge_optional_in kv_starts, opforge_optional_float softcap, opforge_optional_in alibi_slopes,
    opforge_optional_in sinks, opforge_optional_in k_scale, opforge_optional_in v_scale);
OPFORGE_OPERATOR opforge_merge_attention_states(const opforge_context* ctx, opforge_out out,
                                                opforge_out lse, opforge_in out_a, opforge_in lse_a,
                                                opforge_in out_b, opforge_in lse_b);

/* gdn.h */
OPFORGE_OPERATOR opforge_causal_conv1d(const opforge_context* ctx, opforge_out out, opforge_in x,
                                       opforge_in weight, opforge_out state,
                                       opforge_optional_in cu_seqlens, opforge_optional_in slots,
                                       opforge_optional_in has_state, opforge_optional_in bias,
                                       opforge_optional_name activation);
OPFORGE_OPERATOR opforge_gdn_gating(const opforge_context* ctx, opforge_out g, opforge_out beta,
                                    opforge_in a, opforge_in b, opforge_in a_log,
                                    opforge_in dt_bias);
OPFORGE_OPERATOR opforge_gated_delta_rule(const opforge_context* ctx, opforge_out out, opforge_in q,
                                          opforge_in k, opforge_in v, opforge_in g, opforge_in beta,
                                          opforge_out state, opforge_optional_in cu_seqlens,
                                          opforge_optional_in slots, opforge_optional_in has_state,
                                          opforge_optional_float scale, bool normalize_qk);
OPFORGE_OPERATOR opforge_gated_deltanet(const opforge_context* ctx, opforge_out out, opforge_in qkv,
                                        opforge_in z, opforge_in a, opforge_in b,
                                        opforge_in conv_weight, opforge_in a_log,
                                        opforge_in dt_bias, opforge_in norm_weight, float eps,
                                        opforge_out conv_state, opforge_out state,
                                        opforge_optional_in cu_seqlens, opforge_optional_in slots,
                                        opforge_optional_in has_state);
OPFORGE_C_API opforge_status opforge_gated_deltanet_ex(
    const opforge_context* ctx, opforge_out out, opforge_in qkv, opforge_in z, opforge_in a,
    opforge_in b, opforge_in conv_weight, opforge_in a_log, opforge_in dt_bias,
    opforge_in norm_weight, float eps, opforge_out conv_state, opforge_out state,
    opforge_optional_in cu_seqlens, opforge_optional_in slots, opforge_optional_in has_state,
    const opforge_gated_deltanet_options* options);

/* sampling.h. An option's tensor, where given, stands in for its scalar. */
OPFORGE_OPERATOR opforge_sample(const opforge_context* ctx, opforge_out out, opforge_in logits,
                                opforge_in seeds, opforge_optional_in steps, float temperature,
                                opforge_optional_in temperatures, int64_t top_k,
                                opforge_optional_in top_ks, float top_p, opforge_optional_in top_ps,
                                float min_p, opforge_optional_in min_ps);
OPFORGE_OPERATOR opforge_token_logprobs(const opforge_context* ctx, opforge_out logprobs,
                                        opforge_out top_ids, opforge_out top_logprobs,
                                        opforge_in logits, opforge_in token_ids, int64_t top);
OPFORGE_OPERATOR opforge_apply_penalties(const opforge_context* ctx, opforge_out out,
                                         opforge_in logits, opforge_out counts, opforge_in slots,
                                         opforge_optional_in new_tokens, opforge_optional_in bias,
                                         float repetition, opforge_optional_in repetitions,
                                         float presence, opforge_optional_in presences,
                                         float frequency, opforge_optional_in frequencies);
OPFORGE_OPERATOR opforge_ngram_drafts(const opforge_context* ctx, opforge_out out,
                                      opforge_in history, opforge_in lengths, int64_t count,
                                      opforge_optional_in slots, int64_t longest);

#endif /* OPFORGE_C_API_H */
