// The operators as both bindings offer them: flat::name takes tensors and scalars, and no struct.
#pragma once

#include <string>

#include "opforge/opforge.h"

namespace opforge::flat {

// An operator that this file does not name is flat as it is.
using namespace opforge;

inline void moe_topk(const Context& ctx, const Tensor& topk_weights, const Tensor& topk_ids,
                     const Tensor& logits, int64_t top_k, Scoring scoring, bool renormalize,
                     const OptionalTensor& bias, int64_t num_groups,
                     std::optional<int64_t> top_groups, float scale) {
  opforge::moe_topk(ctx, topk_weights, topk_ids, logits, top_k,
                    {scoring, renormalize, bias, num_groups, top_groups, scale});
}

/// For kProduct, whose weights lie between `Before` and `After`. What makes them quantised comes
/// last.
template <auto kProduct, class Before, class After>
struct Product;

template <auto kProduct, class... Before, class... After>
struct Product<kProduct, void(Before...), void(After...)> {
  static void call(const Context& ctx, const Before&... before, const Tensor& weight,
                   const After&... after, const OptionalTensor& scale, bool quantize_activations) {
    kProduct(ctx, before..., {weight, scale, quantize_activations}, after...);
  }
};

inline constexpr auto linear =
    Product<opforge::linear, void(Tensor, Tensor), void(OptionalTensor)>::call;
inline constexpr auto norm_linear =
    Product<opforge::norm_linear, void(Tensor, Tensor, Tensor, Tensor, OptionalTensor, Tensor),
            void(OptionalTensor, float, float)>::call;
inline constexpr auto norm_gated_linear =
    Product<opforge::norm_gated_linear,
            void(Tensor, Tensor, Tensor, Tensor, OptionalTensor, Tensor),
            void(Activation, float, float)>::call;
inline constexpr auto group_gemm =
    Product<opforge::group_gemm, void(Tensor, Tensor), void(Tensor, OptionalTensor)>::call;

/// For kLayer, whose routing lies between its weights and its options, and `Later` after those.
template <auto kLayer, bool kHasLogits, class Routing, class Later>
struct Moe;

template <auto kLayer, bool kHasLogits, class... Routing, class... Later>
struct Moe<kLayer, kHasLogits, void(Routing...), void(Later...)> {
  static void call(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& w13,
                   const Tensor& w2, const Routing&... routing, Activation activation,
                   int64_t expert_offset, const OptionalTensor& shared_w13,
                   const OptionalTensor& shared_w2, const OptionalTensor& shared_token_weights,
                   const OptionalTensor& w13_scale, const OptionalTensor& w2_scale,
                   const OptionalTensor& shared_w13_scale, const OptionalTensor& shared_w2_scale,
                   int64_t quantize_activations, const Later&... later) {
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
    kLayer(ctx, out, x, weight(w13, w13_scale, 0), weight(w2, w2_scale, 1), routing..., options,
           later...);
  }
};

inline void fused_layer(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& w13,
                        const Weight& w2, const Tensor& topk_weights, const Tensor& topk_ids,
                        const MoeOptions& options, const OptionalTensor& w13_bias,
                        const OptionalTensor& w2_bias, const OptionalTensor& expert_map) {
  fused_moe_ex(ctx, out, x, w13, w2, topk_weights, topk_ids, options,
               {w13_bias, w2_bias, expert_map});
}

inline void routed_layer(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& w13,
                         const Weight& w2, const Tensor& logits, int64_t top_k, bool renormalize,
                         const MoeOptions& options, const OptionalTensor& upcoming,
                         const OptionalTensor& w13_bias, const OptionalTensor& w2_bias,
                         const OptionalTensor& expert_map, std::optional<Scoring> scoring,
                         const OptionalTensor& bias, std::optional<int64_t> num_groups,
                         std::optional<int64_t> top_groups, std::optional<float> scale,
                         const OptionalTensor& expert_scales) {
  const TopkOptions routing{scoring.value_or(Scoring::softmax),
                            renormalize,
                            bias,
                            num_groups.value_or(1),
                            top_groups,
                            scale.value_or(1)};
  routed_moe_ex(ctx, out, x, w13, w2, logits, top_k, routing, options,
                {w13_bias, w2_bias, expert_map}, upcoming, expert_scales);
}

inline constexpr auto fused_moe = Moe<fused_layer, false, void(Tensor, Tensor),
                                      void(OptionalTensor, OptionalTensor, OptionalTensor)>::call;
inline constexpr auto routed_moe =
    Moe<routed_layer, true, void(Tensor, int64_t, bool),
        void(OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, std::optional<Scoring>,
             OptionalTensor, std::optional<int64_t>, std::optional<int64_t>, std::optional<float>,
             OptionalTensor)>::call;

inline void gated_deltanet(const Context& ctx, const Tensor& out, const Tensor& qkv,
                           const Tensor& z, const Tensor& a, const Tensor& b,
                           const Tensor& conv_weight, const Tensor& a_log, const Tensor& dt_bias,
                           const Tensor& norm_weight, float eps, const Tensor& conv_state,
                           const Tensor& state, const OptionalTensor& cu_seqlens,
                           const OptionalTensor& slots, const OptionalTensor& has_state,
                           const OptionalTensor& replay_buffer, const OptionalTensor& seq_lens) {
  if (replay_buffer.has_value() != seq_lens.has_value())
    throw InvalidArgument("gated_deltanet: replay_buffer and seq_lens must come together, got one");
  std::optional<Replay> replay;
  if (replay_buffer && seq_lens) replay = {*replay_buffer, *seq_lens};
  opforge::gated_deltanet_ex(ctx, out, qkv, z, a, b,
                             {conv_weight, a_log, dt_bias, norm_weight, eps}, conv_state, state,
                             {cu_seqlens, slots, has_state}, replay);
}

inline void qk_norm_rope_cache(const Context& ctx, const Tensor& out, const Tensor& query,
                               const Tensor& key, const Tensor& value, const Tensor& positions,
                               const Tensor& cos_sin_cache, const Tensor& key_cache,
                               const Tensor& value_cache, const Tensor& slot_mapping,
                               const OptionalTensor& q_weight, const OptionalTensor& k_weight,
                               float eps, float weight_offset, bool is_neox,
                               const OptionalTensor& position_axes, const OptionalTensor& k_scale,
                               const OptionalTensor& v_scale, const OptionalTensor& v_weight) {
  qk_norm_rope_cache_ex(
      ctx, out, query, key, value, positions, cos_sin_cache, key_cache, value_cache, slot_mapping,
      {q_weight, k_weight, eps, weight_offset, is_neox, position_axes, k_scale, v_scale}, v_weight);
}

inline void qk_norm_rope_attention(
    const Context& ctx, const Tensor& out, const Tensor& query, const Tensor& key,
    const Tensor& value, const Tensor& positions, const Tensor& cos_sin_cache,
    const Tensor& key_cache, const Tensor& value_cache, const Tensor& slot_mapping,
    const Tensor& block_table, const Tensor& seq_lens, const OptionalTensor& cu_seqlens_q,
    const OptionalTensor& q_weight, const OptionalTensor& k_weight, float eps, float weight_offset,
    bool is_neox, const OptionalTensor& position_axes, const OptionalTensor& k_scale,
    const OptionalTensor& v_scale, const OptionalTensor& gate, std::optional<float> scale,
    std::optional<int64_t> window, std::optional<float> softcap, const OptionalTensor& sinks,
    const OptionalTensor& v_weight) {
  const PrologueOptions prologue{q_weight, k_weight,      eps,     weight_offset,
                                 is_neox,  position_axes, k_scale, v_scale};
  opforge::qk_norm_rope_attention(ctx, out, query, key, value, positions, cos_sin_cache, key_cache,
                                  value_cache, slot_mapping, block_table, seq_lens, cu_seqlens_q,
                                  {prologue, gate, scale, window, softcap, sinks, v_weight});
}

inline void causal_conv1d(const Context& ctx, const Tensor& out, const Tensor& x,
                          const Tensor& weight, const Tensor& state,
                          const OptionalTensor& cu_seqlens, const OptionalTensor& slots,
                          const OptionalTensor& has_state, const OptionalTensor& bias,
                          std::optional<Activation> activation) {
  opforge::causal_conv1d(ctx, out, x, weight, state, {cu_seqlens, slots, has_state}, bias,
                         activation);
}

inline void gated_delta_rule(const Context& ctx, const Tensor& out, const Tensor& q,
                             const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                             const Tensor& state, const OptionalTensor& cu_seqlens,
                             const OptionalTensor& slots, const OptionalTensor& has_state,
                             std::optional<float> scale, bool normalize_qk) {
  opforge::gated_delta_rule(ctx, out, q, k, v, g, beta, state, {cu_seqlens, slots, has_state},
                            scale, normalize_qk);
}

/// An option's tensor, where given, stands in for its scalar.
template <class T>
PerRow<T> either(T all, const OptionalTensor& each) {
  return each ? PerRow<T>(*each) : PerRow<T>(all);
}

inline void apply_penalties(const Context& ctx, const Tensor& out, const Tensor& logits,
                            const Tensor& counts, const Tensor& slots,
                            const OptionalTensor& new_tokens, const OptionalTensor& bias,
                            float repetition, const OptionalTensor& repetitions, float presence,
                            const OptionalTensor& presences, float frequency,
                            const OptionalTensor& frequencies) {
  opforge::apply_penalties(ctx, out, logits, counts, slots, new_tokens,
                           {bias, either(repetition, repetitions), either(presence, presences),
                            either(frequency, frequencies)});
}

inline void sample(const Context& ctx, const Tensor& out, const Tensor& logits, const Tensor& seeds,
                   const OptionalTensor& steps, float temperature,
                   const OptionalTensor& temperatures, int64_t top_k, const OptionalTensor& top_ks,
                   float top_p, const OptionalTensor& top_ps, float min_p,
                   const OptionalTensor& min_ps) {
  opforge::sample(ctx, out, logits, seeds, steps,
                  {either(temperature, temperatures), either(top_k, top_ks), either(top_p, top_ps),
                   either(min_p, min_ps)});
}

/// `Lengths` are the parameters of kAttention between the values and the options.
template <auto kAttention, class... Lengths>
struct Attention {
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

inline constexpr auto paged_attention =
    Attention<opforge::paged_attention, Tensor, Tensor, OptionalTensor>::call;
inline constexpr auto varlen_attention = Attention<opforge::varlen_attention, Tensor, Tensor>::call;

}  // namespace opforge::flat
