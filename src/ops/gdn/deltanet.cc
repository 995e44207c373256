#include <algorithm>

#include "core/choice.h"
#include "opforge/norm.h"
#include "ops/gdn/parts.h"

namespace opforge {
namespace {

constexpr int64_t kAny = Argument::kAny;
constexpr Kernel<StepParams> kStepKernel{"deltanet_step_sm90", OPFORGE_SM90(deltanet_step_sm90)};

/// Beyond this, on an H100, the states alone keep the memory busy, and the plain kernel moves them
/// faster.
constexpr int kFusedHeadsPerSm = 4;

bool suits_one_launch(const StepParams& p, const DeviceInfo& device) {
  const DeltaParams& rule = p.rule;
  const Coefficients& taps = p.conv.weight;
  return device.tier >= kStepKernel.tier && rule.dtype != DType::float32 &&
         !rule.batch.cu_seqlens.present && rule.key_dim == kStepHeadDim &&
         rule.value_dim == kStepHeadDim && rule.gva_ratio <= kMostStepGvaRatio &&
         p.conv.taps == kMaxTaps && !taps.is_float && taps.row_stride == kMaxTaps &&
         std::min(
             {taps.vector, rule.vector, rule.state_vector, p.z.vector, p.norm_weight.vector}) >= 4;
}

bool holds_step([[maybe_unused]] const StepParams& p, [[maybe_unused]] Device device) {
#if OPFORGE_HAS_SM90
  return holds_deltanet_step_sm90(p, device.index);
#else
  return false;
#endif
}

}  // namespace

void gated_deltanet(const Context& ctx, const Tensor& out, const Tensor& qkv, const Tensor& z,
                    const Tensor& a, const Tensor& b, const DeltaNetWeights& weights,
                    const Tensor& conv_state, const Tensor& state, const Sequences& sequences) {
  Call call(ctx, "gated_deltanet");
  call.input("qkv", qkv).floating().rank(2).rows();
  call.output("state", state).dtype(DType::float32).rank(4);
  require_orientation(call, state);
  const int64_t num_tokens = qkv.size(0), channels = qkv.size(1);
  const int64_t num_v_heads = state.size(1), key_dim = state.size(2), value_dim = state.size(3);
  call.require(num_v_heads * value_dim >= 1 && key_dim >= 1 && key_dim <= kMaxKeyDim,
               "state must have heads, with keys from 1 to ", kMaxKeyDim, " wide, got shape ",
               Shape(state));
  const int64_t key_width = (channels - num_v_heads * value_dim) / 2;
  const int64_t num_k_heads = key_width / key_dim;
  call.require(num_k_heads >= 1 && num_v_heads % num_k_heads == 0 && channels < kMaxLength &&
                   channels == 2 * num_k_heads * key_dim + num_v_heads * value_dim,
               "qkv must hold queries, keys and values for a state of shape ", Shape(state),
               ", got ", channels, " columns");
  call.input("z", z).dtype(qkv.dtype).shape({num_tokens, num_v_heads * value_dim}).rows();
  call.input("a", a).dtype(qkv.dtype).shape({num_tokens, num_v_heads}).rows();
  call.input("b", b).like(a).rows();
  call.input("conv_weight", weights.conv).coefficients_for(qkv).shape({channels, kAny}).rows();
  call.input("a_log", weights.a_log).coefficients_for(qkv).shape({num_v_heads}).rows();
  call.input("dt_bias", weights.dt_bias).coefficients_for(qkv).shape({num_v_heads}).rows();
  call.input("norm_weight", weights.norm).coefficients_for(qkv).shape({value_dim}).rows();
  call.require(weights.eps >= 0, "eps must be zero or more, got ", weights.eps);
  call.output("conv_state", conv_state)
      .dtype(qkv.dtype)
      .shape({state.size(0), weights.conv.size(1) - 1, channels});
  call.output("out", out).like(z).rows();
  const Batch batch = check_batch(call, sequences, num_tokens, state.size(0));

  const Tensor heads = split_last(out, value_dim);
  const StepParams step{conv_params(qkv, qkv, weights.conv, conv_state, batch, {}, true),
                        {a.dtype,
                         num_tokens,
                         num_v_heads,
                         {},
                         {},
                         Rows(a),
                         Rows(b),
                         Coefficients(weights.a_log),
                         Coefficients(weights.dt_bias)},
                        delta_params(heads, num_k_heads, state, batch),
                        Rows(z),
                        Coefficients(weights.norm),
                        weights.eps};
  const Shortcut fused{"fused",
                       suits_one_launch(step, call.device()) && holds_step(step, ctx.device),
                       batch.num_seqs * num_v_heads <= kFusedHeadsPerSm * call.device().num_units};
  if (takes_shortcut(Choice::deltanet, fused, "unfused")) {
    return call.launch([&](const Launch& launch) { launch_kernel(kStepKernel, step, launch); });
  }
  call.compose([&](const Context& inner, Arena& arena) {
    const Tensor mixed = arena.take_tensor(qkv.dtype, shape_of(qkv));
    const Tensor g = arena.take_tensor(DType::float32, shape_of(a));
    const Tensor beta = arena.take_tensor(DType::float32, shape_of(a));
    const auto part = [&](int index, int64_t width, int64_t head_dim) {
      return split_last(slice(mixed, 1, index * key_width, width), head_dim);
    };
    causal_conv1d(inner, mixed, qkv, weights.conv, conv_state, sequences);
    gdn_gating(inner, g, beta, a, b, weights.a_log, weights.dt_bias);
    gated_delta_rule(inner, heads, part(0, key_width, key_dim), part(1, key_width, key_dim),
                     part(2, z.size(1), value_dim), g, beta, state, sequences);
    gated_rms_norm(inner, heads, heads, split_last(z, value_dim), weights.norm, weights.eps);
  });
}

}  // namespace opforge
