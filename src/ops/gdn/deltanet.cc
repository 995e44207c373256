#include <algorithm>

#include "core/choice.h"
#include "opforge/norm.h"
#include "ops/gdn/parts.h"

namespace opforge {
namespace {

constexpr int64_t kAny = Argument::kAny;
constexpr Kernel<StepParams> kStepKernel{"deltanet_step_sm90", OPFORGE_SM90(deltanet_step_sm90)};
constexpr Kernel<StepParams> kReplayKernel{"deltanet_replay_sm80",
                                           OPFORGE_SM80(deltanet_replay_sm80)};

/// Beyond this, on an H100, the states alone keep the memory busy, and the plain kernel moves them
/// faster.
constexpr int kFusedHeadsPerSm = 4;

/// With fewer, the chunk kernels' longer start costs more than the passes that they save.
constexpr int kLeastFusedTokens = 1024;

/// What all fused kernels ask.
bool suits_fusion(const StepParams& p) {
  const DeltaParams& rule = p.rule;
  const Coefficients& taps = p.conv.weight;
  return rule.dtype != DType::float32 && rule.key_dim == kStepHeadDim &&
         rule.value_dim == kStepHeadDim && p.conv.taps == kMaxTaps && !taps.is_float &&
         taps.row_stride == kMaxTaps &&
         std::min(
             {taps.vector, rule.vector, rule.state_vector, p.z.vector, p.norm_weight.vector}) >= 4;
}

bool has_aligned_taps(const ConvParams& p) {
  return reinterpret_cast<uintptr_t>(p.weight.data) % 16 == 0;
}

bool suits_fused_chunks(const StepParams& p, const DeviceInfo& device) {
  const auto strides = {p.conv.x.offsets.strides[0], p.z.offsets.strides[0], p.conv.channels,
                        p.rule.out.token_stride};
  return device.tier == Tier::sm90 && suits_fusion(p) && suits_chunks(p.rule, device) &&
         has_aligned_taps(p.conv) && p.conv.x.vector >= 4 && std::min(strides) >= 0 &&
         std::max(strides) < kMaxLength;
}

bool holds_step([[maybe_unused]] const StepParams& p, [[maybe_unused]] Device device) {
#if OPFORGE_HAS_SM90
  return holds_deltanet_step_sm90(p, device.index);
#else
  return false;
#endif
}

Shortcut fusion(const StepParams& p, const Context& ctx, const DeviceInfo& device) {
  const DeltaParams& rule = p.rule;
  if (rule.batch.cu_seqlens.present)
    return {"fused", suits_fused_chunks(p, device), rule.batch.num_tokens >= kLeastFusedTokens};
  if (rule.batch.seq_lens.present) {
    return {"fused",
            can_run(kReplayKernel, p, device) && suits_fusion(p) &&
                rule.key_stride == kStepHeadDim && rule.batch.run_length <= rule.replay.revocable &&
                least(p.conv.x.vector, p.conv.state_vector) >= 8 && has_aligned_taps(p.conv),
            true};
  }
  return {"fused",
          device.tier >= kStepKernel.tier && suits_fusion(p) &&
              rule.gva_ratio <= kMostStepGvaRatio && holds_step(p, ctx.device),
          rule.batch.num_seqs * rule.num_v_heads <= kFusedHeadsPerSm * device.num_units,
          std::min({rule.vector, p.z.vector, p.norm_weight.vector}) >= 8};
}

ReplayBuffer check_replay(Call& call, const Tensor& buffer, const Tensor& state,
                          int64_t revocable) {
  const int64_t key_dim = state.size(2), value_dim = state.size(3),
                width = key_dim + value_dim + kReplayRowExtra;
  call.require(revocable >= 1 && revocable <= kMostRevocable, "conv_state must have from 1 to ",
               kMostRevocable, " rows more than it would without replay_buffer, got ", revocable,
               " more");
  call.require(value_dim <= ReplayBuffer::kMostColumns && (key_dim | value_dim) % 4 == 0,
               "state must have head sizes that are multiples of 4, up to ",
               ReplayBuffer::kMostColumns, ", with replay_buffer, got shape ", Shape(state));
  call.output("replay_buffer", buffer)
      .dtype(DType::float32)
      .shape({state.size(0), state.size(1), kAny, width})
      .rows();
  call.require(buffer.size(2) >= 2 * revocable && buffer.size(2) <= kMostReplayRows,
               "replay_buffer must have from ", 2 * revocable, " to ", kMostReplayRows,
               " rows, got ", buffer.size(2));
  call.require(buffer.stride(2) == width && vector_of(buffer) >= 4,
               "replay_buffer must have the rows of each head end to end, and aligned to 16 bytes");
  return {static_cast<float*>(buffer.data),
          buffer.stride(0),
          buffer.stride(1),
          static_cast<int>(key_dim),
          static_cast<int>(value_dim),
          Divisor(buffer.size(2)),
          static_cast<int>(revocable)};
}

}  // namespace

void gated_deltanet(const Context& ctx, const Tensor& out, const Tensor& qkv, const Tensor& z,
                    const Tensor& a, const Tensor& b, const DeltaNetWeights& weights,
                    const Tensor& conv_state, const Tensor& state, const Sequences& sequences) {
  gated_deltanet_ex(ctx, out, qkv, z, a, b, weights, conv_state, state, sequences, {});
}

void gated_deltanet_ex(const Context& ctx, const Tensor& out, const Tensor& qkv, const Tensor& z,
                       const Tensor& a, const Tensor& b, const DeltaNetWeights& weights,
                       const Tensor& conv_state, const Tensor& state, const Sequences& sequences,
                       const std::optional<Replay>& replay) {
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
  const int64_t taps = weights.conv.size(1);
  call.require(taps >= 2 && taps <= kMaxTaps, "conv_weight must have a width from 2 to ", kMaxTaps,
               ", got ", taps);
  call.output("conv_state", conv_state)
      .dtype(qkv.dtype)
      .shape({state.size(0), replay ? kAny : taps - 1, channels});
  call.output("out", out).like(z).rows();
  const OptionalTensor seq_lens = replay ? OptionalTensor(replay->seq_lens) : std::nullopt;
  const Batch batch = check_batch(call, sequences, num_tokens, state.size(0), seq_lens);

  const Tensor heads = split_last(out, value_dim);
  StepParams step{conv_params(qkv, qkv, weights.conv, conv_state, batch, {}, true),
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
  if (replay)
    step.rule.replay = check_replay(call, replay->buffer, state, conv_state.size(1) - (taps - 1));
  const bool fuses = takes_shortcut(Choice::deltanet, fusion(step, ctx, call.device()), "unfused");
  if (fuses && !batch.cu_seqlens.present) {
    return call.launch([&](const Launch& launch) {
      launch_kernel(replay ? kReplayKernel : kStepKernel, step, launch);
    });
  }
  call.compose([&](const Context& inner, Arena& arena) {
    const Tensor mixed = arena.take_tensor(qkv.dtype, shape_of(qkv));
    const Tensor g = arena.take_tensor(DType::float32, shape_of(a));
    const Tensor beta = arena.take_tensor(DType::float32, shape_of(a));
    const auto part = [&](int index, int64_t width, int64_t head_dim) {
      return split_last(slice(mixed, 1, index * key_width, width), head_dim);
    };
    const ConvParams conv = conv_params(mixed, qkv, weights.conv, conv_state, batch, {}, true);
    const DeltaParams params =
        with_tokens(step.rule, part(0, key_width, key_dim), part(1, key_width, key_dim),
                    part(2, z.size(1), value_dim), g, beta);
    if (!fuses) {
      Call convolution(inner, "causal_conv1d");
      convolution.output("out", mixed);
      convolution.launch(kConvKernels, conv);
    }
    gdn_gating(inner, g, beta, a, b, weights.a_log, weights.dt_bias);
    Call rule(inner, "gated_delta_rule");
    rule.output("out", heads);
    if (fuses) return run_chunked_layer(rule, params, {conv, step.z, step.norm_weight, step.eps});
    run_delta_rule(rule, params);
    gated_rms_norm(inner, heads, heads, split_last(z, value_dim), weights.norm, weights.eps);
  });
}

}  // namespace opforge
