// The parts of a Gated DeltaNet layer.
#pragma once

#include "opforge/elementwise.h"

namespace opforge {

/// How packed tokens form sequences, and where each keeps its state. Tokens outside every sequence,
/// and sequences with a negative slot, give zeros. An empty sequence leaves its state as it is.
struct Sequences {
  OptionalTensor cu_seqlens;  ///< [num_seqs + 1]. Without it, each token is a sequence.
  OptionalTensor slots;       ///< [num_seqs], by default 0, 1, 2 and so on.
  OptionalTensor has_state;  ///< [num_seqs], bool or an index type. If false, it starts from zeros.
};

/// A depthwise convolution of x [num_tokens, channels] with weight [channels, width], whose last
/// tap meets the current token. The width is 2 to 4. `state` [num_slots, width - 1, channels] has
/// any strides, holds each sequence's latest inputs, and is updated. The activation is silu or
/// none.
OPFORGE_API void causal_conv1d(const Context& ctx, const Tensor& out, const Tensor& x,
                               const Tensor& weight, const Tensor& state,
                               const Sequences& sequences = {}, const OptionalTensor& bias = {},
                               std::optional<Activation> activation = Activation::silu);

/// g = -exp(a_log) * softplus(a + dt_bias) and beta = sigmoid(b), both float32. `a` and `b` are
/// [..., num_v_heads].
OPFORGE_API void gdn_gating(const Context& ctx, const Tensor& g, const Tensor& beta,
                            const Tensor& a, const Tensor& b, const Tensor& a_log,
                            const Tensor& dt_bias);

/// For each token and value head: S = exp(g) S; S += k (beta (v - S^T k))^T; out = scale S^T q.
///
/// q and k are [num_tokens, num_k_heads, key_dim], v and out [num_tokens, num_v_heads, value_dim],
/// and g and beta [num_tokens, num_v_heads]. `state` is float32 [num_slots, num_v_heads, key_dim,
/// value_dim] with stride 1 in either of the last two, and is updated. With `normalize_qk`, q and k
/// are first multiplied by rsqrt(sum of squares + 1e-6). The default scale is rsqrt(key_dim).
OPFORGE_API void gated_delta_rule(const Context& ctx, const Tensor& out, const Tensor& q,
                                  const Tensor& k, const Tensor& v, const Tensor& g,
                                  const Tensor& beta, const Tensor& state,
                                  const Sequences& sequences = {}, std::optional<float> scale = {},
                                  bool normalize_qk = true);

struct DeltaNetWeights {
  Tensor conv;            ///< [channels, width]
  Tensor a_log, dt_bias;  ///< [num_v_heads]
  Tensor norm;            ///< [value_dim]
  float eps = 1e-6f;
};

/// All between a layer's projections: causal_conv1d of `qkv`, gdn_gating, gated_delta_rule, and
/// gated_rms_norm of each head with `z`. A row of `qkv` is all queries, then keys, then values; `z`
/// and `out` are [num_tokens, num_v_heads * value_dim]. For decode on Hopper this is one launch.
OPFORGE_API void gated_deltanet(const Context& ctx, const Tensor& out, const Tensor& qkv,
                                const Tensor& z, const Tensor& a, const Tensor& b,
                                const DeltaNetWeights& weights, const Tensor& conv_state,
                                const Tensor& state, const Sequences& sequences = {});

/// Lets a sequence's latest tokens wait beside its state, as the rank-one updates that each step
/// replays. The state is then written only every few steps, and a draft can be taken back.
struct Replay {
  /// float32 [num_slots, num_v_heads, rows, key_dim + value_dim + kReplayRowExtra]. What it holds
  /// is private, and belongs to the slot's two states: they are copied together.
  Tensor buffer;
  /// [num_seqs], with this call's tokens. They stand in for `has_state`, and one that is too short
  /// to hold those tokens marks padding.
  Tensor seq_lens;
};

inline constexpr int kReplayRowExtra = 16;

/// The same, for sequences that have had `replay` from their first token. `conv_state` has
/// n more rows, from 1 to 8, and the buffer at least 2 n. After a call that gave a
/// sequence at most n tokens, the next may go on from any prefix of them. Without cu_seqlens, the
/// sequences share the tokens equally.
OPFORGE_API void gated_deltanet_ex(const Context& ctx, const Tensor& out, const Tensor& qkv,
                                   const Tensor& z, const Tensor& a, const Tensor& b,
                                   const DeltaNetWeights& weights, const Tensor& conv_state,
                                   const Tensor& state, const Sequences& sequences,
                                   const std::optional<Replay>& replay);

}  // namespace opforge
