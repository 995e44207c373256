// torch.ops.opforge. Every operator writes into tensors that it is given, and returns nothing.
#include "adapter.h"
#include "flat.h"

namespace opforge::pytorch {
namespace {

#define OPFORGE_WEIGHT_OPTIONS "Tensor? scale=None, bool quantize_activations=False"

#define OPFORGE_MOE_OPTIONS                                                            \
  "str activation, int expert_offset, Tensor? shared_w13, Tensor? shared_w2, Tensor? " \
  "shared_token_weights, Tensor? w13_scale=None, Tensor? w2_scale=None, Tensor? "      \
  "shared_w13_scale=None, Tensor? shared_w2_scale=None, int quantize_activations=0"

#define OPFORGE_ATTENTION_OPTIONS                                                       \
  "float? scale, bool causal, int? window, Tensor? kv_starts, float? softcap, Tensor? " \
  "alibi_slopes, Tensor? sinks, Tensor? k_scale, Tensor? v_scale"

// clang-format off
[[maybe_unused]] const bool registered = [] {
  bind<flat::copy>("copy(Tensor(a!) out, Tensor x) -> ()");
  bind<flat::gather_rows>("gather_rows(Tensor(a!) out, Tensor x, Tensor indices) -> ()");
  bind<flat::gather_columns>("gather_columns(Tensor(a!) out, Tensor x, Tensor indices) -> ()");
  bind<flat::vector_add>("vector_add(Tensor(a!) out, Tensor a, Tensor b) -> ()");
  bind<flat::relu>("relu(Tensor(a!) out, Tensor x, float negative_slope) -> ()");
  bind<flat::sigmoid_gate>("sigmoid_gate(Tensor(a!) out, Tensor x, Tensor gate) -> ()");
  bind<flat::act_and_mul>("act_and_mul(Tensor(a!) out, Tensor x, str activation) -> ()");
  bind<flat::silu_and_mul>("silu_and_mul(Tensor(a!) out, Tensor x) -> ()");
  bind<flat::gelu_and_mul>("gelu_and_mul(Tensor(a!) out, Tensor x) -> ()");
  bind<flat::gelu_tanh_and_mul>("gelu_tanh_and_mul(Tensor(a!) out, Tensor x) -> ()");
  bind<flat::reduce_sum>("reduce_sum(Tensor(a!) out, Tensor x) -> ()");
  bind<flat::reduce_max>("reduce_max(Tensor(a!) out, Tensor x) -> ()");
  bind<flat::softmax>("softmax(Tensor(a!) out, Tensor x) -> ()");

  bind<flat::rms_norm>("rms_norm(Tensor(a!) out, Tensor x, Tensor weight, float eps, float weight_offset) -> ()");
  bind<flat::fused_add_rms_norm>("fused_add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps, float weight_offset) -> ()");
  bind<flat::residual_rms_norm>("residual_rms_norm(Tensor(a!) out, Tensor(b!) residual_out, Tensor x, Tensor? residual, Tensor weight, float eps, Tensor? bias, float weight_offset) -> ()");
  bind<flat::gated_rms_norm>("gated_rms_norm(Tensor(a!) out, Tensor x, Tensor gate, Tensor weight, float eps) -> ()");

  bind<flat::rotary_embedding>("rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_dim, Tensor cos_sin_cache, bool is_neox, Tensor? position_axes) -> ()");
  bind<flat::reshape_paged_cache>("reshape_paged_cache(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale) -> ()");
  bind<flat::qk_norm_rope_cache>("qk_norm_rope_cache(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor positions, Tensor cos_sin_cache, Tensor(b!) key_cache, Tensor(c!) value_cache, Tensor slot_mapping, Tensor? q_weight, Tensor? k_weight, float eps, float weight_offset, bool is_neox, Tensor? position_axes, Tensor? k_scale, Tensor? v_scale) -> ()");
  bind<flat::block_copy>("block_copy(Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, Tensor block_mapping) -> ()");

  bind<flat::quantize_fp8>("quantize_fp8(Tensor(a!) out, Tensor(b!) scale, Tensor x) -> ()");
  bind<flat::pack_int4>("pack_int4(Tensor(a!) data, Tensor(b!) scale, Tensor qweight, Tensor? qzeros, Tensor scales, str layout, int group_size, Tensor? order) -> ()");
  bind<flat::linear>("linear(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, " OPFORGE_WEIGHT_OPTIONS ") -> ()");
  bind<flat::norm_linear>("norm_linear(Tensor(a!) out, Tensor(b!) normed, Tensor(c!) sum, Tensor x, Tensor? residual, Tensor norm_weight, Tensor weight, Tensor? bias, float eps, float weight_offset, " OPFORGE_WEIGHT_OPTIONS ") -> ()");
  bind<flat::batched_gemm>("batched_gemm(Tensor(a!) out, Tensor a, Tensor b) -> ()");
  bind<flat::group_gemm>("group_gemm(Tensor(a!) out, Tensor x, Tensor weight, Tensor tokens_per_expert, Tensor? dst_to_src, " OPFORGE_WEIGHT_OPTIONS ") -> ()");

  bind<flat::moe_topk>("moe_topk(Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor logits, int top_k, str scoring, bool renormalize, Tensor? bias, int num_groups, int? top_groups, float scale) -> ()");
  bind<flat::moe_compute_index>("moe_compute_index(Tensor(a!) src_to_dst, Tensor(b!) dst_to_src, Tensor(c!) tokens_per_expert, Tensor topk_ids, int num_experts) -> ()");
  bind<flat::moe_expand>("moe_expand(Tensor(a!) out, Tensor x, Tensor dst_to_src, int top_k) -> ()");
  bind<flat::moe_combine>("moe_combine(Tensor(a!) out, Tensor y, Tensor topk_weights) -> ()");
  bind<flat::fused_moe>("fused_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor topk_weights, Tensor topk_ids, " OPFORGE_MOE_OPTIONS ") -> ()");
  bind<flat::routed_moe>("routed_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor logits, int top_k, bool renormalize, " OPFORGE_MOE_OPTIONS ") -> ()");

  bind<flat::paged_attention>("paged_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, Tensor? cu_seqlens_q, " OPFORGE_ATTENTION_OPTIONS ") -> ()");
  bind<flat::varlen_attention>("varlen_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, " OPFORGE_ATTENTION_OPTIONS ") -> ()");
  bind<flat::merge_attention_states>("merge_attention_states(Tensor(a!) out, Tensor(b!) lse, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> ()");

  bind<flat::causal_conv1d>("causal_conv1d(Tensor(a!) out, Tensor x, Tensor weight, Tensor(b!) state, Tensor? cu_seqlens, Tensor? slots, Tensor? has_state, Tensor? bias, str? activation) -> ()");
  bind<flat::gdn_gating>("gdn_gating(Tensor(a!) g, Tensor(b!) beta, Tensor a, Tensor b, Tensor a_log, Tensor dt_bias) -> ()");
  bind<flat::gated_delta_rule>("gated_delta_rule(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(b!) state, Tensor? cu_seqlens, Tensor? slots, Tensor? has_state, float? scale, bool normalize_qk) -> ()");
  bind<flat::gated_deltanet>("gated_deltanet(Tensor(a!) out, Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor norm_weight, float eps, Tensor(b!) conv_state, Tensor(c!) state, Tensor? cu_seqlens, Tensor? slots, Tensor? has_state) -> ()");

  bind<flat::sample>("sample(Tensor(a!) out, Tensor logits, Tensor seeds, Tensor? steps, float temperature, Tensor? temperatures, int top_k, Tensor? top_ks, float top_p, Tensor? top_ps, float min_p, Tensor? min_ps) -> ()");
  return true;
}();
// clang-format on

}  // namespace
}  // namespace opforge::pytorch
