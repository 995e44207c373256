// torch.ops.opforge. Every operator writes into tensors that it is given, and returns nothing.
#include "adapter.h"

namespace opforge::pytorch {
namespace {

// Schemas are flat, so these spell out the structs of options.

void flat_moe_topk(const Context& ctx, const Tensor& topk_weights, const Tensor& topk_ids,
                   const Tensor& logits, int64_t top_k, Scoring scoring, bool renormalize,
                   const OptionalTensor& bias, int64_t num_groups,
                   std::optional<int64_t> top_groups, float scale) {
  moe_topk(ctx, topk_weights, topk_ids, logits, top_k,
           {scoring, renormalize, bias, num_groups, top_groups, scale});
}

/// For kProduct, whose weights lie between `Before` and `After`. What makes them quantised comes
/// last.
template <auto kProduct, class Before, class After>
struct FlatProduct;

template <auto kProduct, class... Before, class... After>
struct FlatProduct<kProduct, void(Before...), void(After...)> {
  static void call(const Context& ctx, const Before&... before, const Tensor& weight,
                   const After&... after, const OptionalTensor& scale, bool quantize_activations) {
    kProduct(ctx, before..., {weight, scale, quantize_activations}, after...);
  }
};

/// `Routing` are the parameters of kLayer between the weights and the options.
template <auto kLayer, bool kHasLogits, class... Routing>
struct FlatMoe {
  static void call(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& w13,
                   const Tensor& w2, const Routing&... routing, Activation activation,
                   int64_t expert_offset, const OptionalTensor& shared_w13,
                   const OptionalTensor& shared_w2, const OptionalTensor& shared_token_weights,
                   const OptionalTensor& w13_scale, const OptionalTensor& w2_scale,
                   const OptionalTensor& shared_w13_scale, const OptionalTensor& shared_w2_scale,
                   int64_t quantize_activations) {
    const auto weight = [&](const Tensor& data, const OptionalTensor& scale, int bit) {
      return Weight(data, scale, (quantize_activations >> bit & 1) != 0);
    };
    MoeOptions options{activation, expert_offset, {}};
    if (shared_w13 && shared_w2) {
      options.shared = {weight(*shared_w13, shared_w13_scale, 2),
                        weight(*shared_w2, shared_w2_scale, 3), shared_token_weights, kHasLogits};
    } else if (shared_w13 || shared_w2 || shared_token_weights) {
      throw InvalidArgument(std::string(kHasLogits ? "routed_moe" : "fused_moe") +
                            ": a shared expert must have both w13 and w2, got a part of one");
    }
    kLayer(ctx, out, x, weight(w13, w13_scale, 0), weight(w2, w2_scale, 1), routing..., options);
  }
};

#define OPFORGE_WEIGHT_OPTIONS "Tensor? scale=None, bool quantize_activations=False"

// quantize_activations has a bit for each of the four weights, in the order of their scales.
#define OPFORGE_MOE_OPTIONS                                                            \
  "str activation, int expert_offset, Tensor? shared_w13, Tensor? shared_w2, Tensor? " \
  "shared_token_weights, Tensor? w13_scale=None, Tensor? w2_scale=None, Tensor? "      \
  "shared_w13_scale=None, Tensor? shared_w2_scale=None, int quantize_activations=0"

void flat_gated_deltanet(const Context& ctx, const Tensor& out, const Tensor& qkv, const Tensor& z,
                         const Tensor& a, const Tensor& b, const Tensor& conv_weight,
                         const Tensor& a_log, const Tensor& dt_bias, const Tensor& norm_weight,
                         float eps, const Tensor& conv_state, const Tensor& state,
                         const OptionalTensor& cu_seqlens, const OptionalTensor& slots,
                         const OptionalTensor& has_state) {
  gated_deltanet(ctx, out, qkv, z, a, b, {conv_weight, a_log, dt_bias, norm_weight, eps},
                 conv_state, state, {cu_seqlens, slots, has_state});
}

void flat_qk_norm_rope_cache(const Context& ctx, const Tensor& out, const Tensor& query,
                             const Tensor& key, const Tensor& value, const Tensor& positions,
                             const Tensor& cos_sin_cache, const Tensor& key_cache,
                             const Tensor& value_cache, const Tensor& slot_mapping,
                             const OptionalTensor& q_weight, const OptionalTensor& k_weight,
                             float eps, float weight_offset, bool is_neox,
                             const OptionalTensor& position_axes, const OptionalTensor& k_scale,
                             const OptionalTensor& v_scale) {
  qk_norm_rope_cache(
      ctx, out, query, key, value, positions, cos_sin_cache, key_cache, value_cache, slot_mapping,
      {q_weight, k_weight, eps, weight_offset, is_neox, position_axes, k_scale, v_scale});
}

void flat_causal_conv1d(const Context& ctx, const Tensor& out, const Tensor& x,
                        const Tensor& weight, const Tensor& state, const OptionalTensor& cu_seqlens,
                        const OptionalTensor& slots, const OptionalTensor& has_state,
                        const OptionalTensor& bias, std::optional<Activation> activation) {
  causal_conv1d(ctx, out, x, weight, state, {cu_seqlens, slots, has_state}, bias, activation);
}

void flat_gated_delta_rule(const Context& ctx, const Tensor& out, const Tensor& q, const Tensor& k,
                           const Tensor& v, const Tensor& g, const Tensor& beta,
                           const Tensor& state, const OptionalTensor& cu_seqlens,
                           const OptionalTensor& slots, const OptionalTensor& has_state,
                           std::optional<float> scale, bool normalize_qk) {
  gated_delta_rule(ctx, out, q, k, v, g, beta, state, {cu_seqlens, slots, has_state}, scale,
                   normalize_qk);
}

/// An option's tensor, where given, stands in for its scalar.
void flat_sample(const Context& ctx, const Tensor& out, const Tensor& logits, const Tensor& seeds,
                 const OptionalTensor& steps, float temperature, const OptionalTensor& temperatures,
                 int64_t top_k, const OptionalTensor& top_ks, float top_p,
                 const OptionalTensor& top_ps, float min_p, const OptionalTensor& min_ps) {
  const auto either = [](auto all, const OptionalTensor& each) {
    return each ? PerRow<decltype(all)>(*each) : PerRow<decltype(all)>(all);
  };
  sample(ctx, out, logits, seeds, steps,
         {either(temperature, temperatures), either(top_k, top_ks), either(top_p, top_ps),
          either(min_p, min_ps)});
}

/// `Lengths` are the parameters of kAttention between the values and the options.
template <auto kAttention, class... Lengths>
struct FlatAttention {
  static void call(const Context& ctx, const Tensor& out, const OptionalTensor& lse,
                   const Tensor& q, const Tensor& k, const Tensor& v, const Lengths&... lengths,
                   std::optional<float> scale, bool causal, std::optional<int64_t> window,
                   const OptionalTensor& kv_starts, std::optional<float> softcap,
                   const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                   const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
    kAttention(ctx, out, lse, q, k, v, lengths...,
               {scale, causal, window, kv_starts, softcap, alibi_slopes, sinks, k_scale, v_scale});
  }
};

#define OPFORGE_ATTENTION_OPTIONS                                                       \
  "float? scale, bool causal, int? window, Tensor? kv_starts, float? softcap, Tensor? " \
  "alibi_slopes, Tensor? sinks, Tensor? k_scale, Tensor? v_scale"

// clang-format off
[[maybe_unused]] const bool registered = [] {
  bind<copy>("copy(Tensor(a!) out, Tensor x) -> ()");
  bind<gather_rows>("gather_rows(Tensor(a!) out, Tensor x, Tensor indices) -> ()");
  bind<vector_add>("vector_add(Tensor(a!) out, Tensor a, Tensor b) -> ()");
  bind<relu>("relu(Tensor(a!) out, Tensor x, float negative_slope) -> ()");
  bind<sigmoid_gate>("sigmoid_gate(Tensor(a!) out, Tensor x, Tensor gate) -> ()");
  bind<act_and_mul>("act_and_mul(Tensor(a!) out, Tensor x, str activation) -> ()");
  bind<silu_and_mul>("silu_and_mul(Tensor(a!) out, Tensor x) -> ()");
  bind<gelu_and_mul>("gelu_and_mul(Tensor(a!) out, Tensor x) -> ()");
  bind<gelu_tanh_and_mul>("gelu_tanh_and_mul(Tensor(a!) out, Tensor x) -> ()");
  bind<reduce_sum>("reduce_sum(Tensor(a!) out, Tensor x) -> ()");
  bind<reduce_max>("reduce_max(Tensor(a!) out, Tensor x) -> ()");
  bind<softmax>("softmax(Tensor(a!) out, Tensor x) -> ()");

  bind<rms_norm>("rms_norm(Tensor(a!) out, Tensor x, Tensor weight, float eps, float weight_offset) -> ()");
  bind<fused_add_rms_norm>("fused_add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps, float weight_offset) -> ()");
  bind<residual_rms_norm>("residual_rms_norm(Tensor(a!) out, Tensor(b!) residual_out, Tensor x, Tensor? residual, Tensor weight, float eps, Tensor? bias, float weight_offset) -> ()");
  bind<gated_rms_norm>("gated_rms_norm(Tensor(a!) out, Tensor x, Tensor gate, Tensor weight, float eps) -> ()");

  bind<rotary_embedding>("rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_dim, Tensor cos_sin_cache, bool is_neox, Tensor? position_axes) -> ()");
  bind<reshape_paged_cache>("reshape_paged_cache(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale) -> ()");
  bind<flat_qk_norm_rope_cache>("qk_norm_rope_cache(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor positions, Tensor cos_sin_cache, Tensor(b!) key_cache, Tensor(c!) value_cache, Tensor slot_mapping, Tensor? q_weight, Tensor? k_weight, float eps, float weight_offset, bool is_neox, Tensor? position_axes, Tensor? k_scale, Tensor? v_scale) -> ()");
  bind<block_copy>("block_copy(Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, Tensor block_mapping) -> ()");

  bind<quantize_fp8>("quantize_fp8(Tensor(a!) out, Tensor(b!) scale, Tensor x) -> ()");
  bind<FlatProduct<linear, void(Tensor, Tensor), void(OptionalTensor)>::call>("linear(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, " OPFORGE_WEIGHT_OPTIONS ") -> ()");
  bind<FlatProduct<norm_linear, void(Tensor, Tensor, Tensor, Tensor, OptionalTensor, Tensor), void(OptionalTensor, float, float)>::call>("norm_linear(Tensor(a!) out, Tensor(b!) normed, Tensor(c!) sum, Tensor x, Tensor? residual, Tensor norm_weight, Tensor weight, Tensor? bias, float eps, float weight_offset, " OPFORGE_WEIGHT_OPTIONS ") -> ()");
  bind<batched_gemm>("batched_gemm(Tensor(a!) out, Tensor a, Tensor b) -> ()");
  bind<FlatProduct<group_gemm, void(Tensor, Tensor), void(Tensor, OptionalTensor)>::call>("group_gemm(Tensor(a!) out, Tensor x, Tensor weight, Tensor tokens_per_expert, Tensor? dst_to_src, " OPFORGE_WEIGHT_OPTIONS ") -> ()");

  bind<flat_moe_topk>("moe_topk(Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor logits, int top_k, str scoring, bool renormalize, Tensor? bias, int num_groups, int? top_groups, float scale) -> ()");
  bind<moe_compute_index>("moe_compute_index(Tensor(a!) src_to_dst, Tensor(b!) dst_to_src, Tensor(c!) tokens_per_expert, Tensor topk_ids, int num_experts) -> ()");
  bind<moe_expand>("moe_expand(Tensor(a!) out, Tensor x, Tensor dst_to_src, int top_k) -> ()");
  bind<moe_combine>("moe_combine(Tensor(a!) out, Tensor y, Tensor topk_weights) -> ()");
  bind<FlatMoe<fused_moe, false, Tensor, Tensor>::call>("fused_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor topk_weights, Tensor topk_ids, " OPFORGE_MOE_OPTIONS ") -> ()");
  bind<FlatMoe<routed_moe, true, Tensor, int64_t, bool>::call>("routed_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor logits, int top_k, bool renormalize, " OPFORGE_MOE_OPTIONS ") -> ()");

  bind<FlatAttention<paged_attention, Tensor, Tensor, OptionalTensor>::call>("paged_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, Tensor? cu_seqlens_q, " OPFORGE_ATTENTION_OPTIONS ") -> ()");
  bind<FlatAttention<varlen_attention, Tensor, Tensor>::call>("varlen_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, " OPFORGE_ATTENTION_OPTIONS ") -> ()");
  bind<merge_attention_states>("merge_attention_states(Tensor(a!) out, Tensor(b!) lse, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> ()");

  bind<flat_causal_conv1d>("causal_conv1d(Tensor(a!) out, Tensor x, Tensor weight, Tensor(b!) state, Tensor? cu_seqlens, Tensor? slots, Tensor? has_state, Tensor? bias, str? activation) -> ()");
  bind<gdn_gating>("gdn_gating(Tensor(a!) g, Tensor(b!) beta, Tensor a, Tensor b, Tensor a_log, Tensor dt_bias) -> ()");
  bind<flat_gated_delta_rule>("gated_delta_rule(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(b!) state, Tensor? cu_seqlens, Tensor? slots, Tensor? has_state, float? scale, bool normalize_qk) -> ()");
  bind<flat_gated_deltanet>("gated_deltanet(Tensor(a!) out, Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor norm_weight, float eps, Tensor(b!) conv_state, Tensor(c!) state, Tensor? cu_seqlens, Tensor? slots, Tensor? has_state) -> ()");

  bind<flat_sample>("sample(Tensor(a!) out, Tensor logits, Tensor seeds, Tensor? steps, float temperature, Tensor? temperatures, int top_k, Tensor? top_ks, float top_p, Tensor? top_ps, float min_p, Tensor? min_ps) -> ()");
  return true;
}();
// clang-format on

}  // namespace
}  // namespace opforge::pytorch
