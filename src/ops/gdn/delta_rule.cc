#include <cmath>

#include "core/choice.h"
#include "ops/gdn/parts.h"

namespace opforge {
namespace {

constexpr int64_t kAny = Argument::kAny;

static_assert(kLongestRecurrent >= kMostRevocable, "the chunk kernels record nothing");
constexpr int kLongAmongShort = 512;
/// The SMs for each pair of value heads that prepare chunks just as fast as the recurrence goes.
constexpr double kPacingSms = 2.875;

/// Where no chunk kernel takes the long sequences. One may hide among many that decode.
bool suits_scan(const DeltaParams& p, const DeviceInfo& /*device*/) {
  const Batch& batch = p.batch;
  const bool has_long_runs =
      batch.num_tokens > int64_t{kLongestRecurrent} * batch.num_seqs ||
      (batch.cu_seqlens.present && batch.num_tokens > batch.num_seqs + kLongAmongShort);
  return has_long_runs && p.longest_recurrent == kMaxLength && p.key_dim <= kNarrowKeyDim &&
         least(p.vector, p.state_vector) >= 4;
}

constexpr Kernel<DeltaParams> kRecurrentKernels[] = {
    {"delta_scan_simt", OPFORGE_SIMT(delta_scan_simt), suits_scan},
    OPFORGE_PORTABLE(delta_recurrent)};
constexpr Kernel<ChunkParams> kPrepareKernel{"delta_prepare_sm80",
                                             OPFORGE_SM80(delta_prepare_sm80)};

constexpr Kernel<ChunkParams> kLayerKernel{"deltanet_chunks_sm90",
                                           OPFORGE_SM90(deltanet_chunks_sm90)};
constexpr Kernel<ChunkParams> kShortNormKernel{"deltanet_short_norm_sm90",
                                               OPFORGE_SM90(deltanet_short_norm_sm90)};

/// A wider state leaves no registers for asynchronous MMAs.
bool suits_wgmma(const ChunkParams& p, const DeviceInfo& /*device*/) {
  return p.key_dim <= kNarrowKeyDim;
}

constexpr Kernel<ChunkParams> kChunkKernels[] = {
    {"delta_chunks_sm90", OPFORGE_SM90(delta_chunks_sm90), suits_wgmma},
    {"delta_chunks_sm80", OPFORGE_SM80(delta_chunks_sm80)}};

/// One sequence's inter-chunk recurrence has little to do in parallel, and is the slower kernel
/// even if its WY representations are made on half of the card. So they leave it room, and it
/// follows them chunk by chunk.
int preparing_sms(const ChunkParams& p, const DeviceInfo& device) {
  const int recurrence_ctas = p.num_v_heads * ceil_div(p.value_dim, kChunk);
  const bool follows = device.tier == Tier::sm90 && device.dependent_launch && p.max_runs == 1 &&
                       p.key_dim <= kNarrowKeyDim && 2 * recurrence_ctas <= device.num_units;
  if (!follows) return device.num_units;
  const int room = device.num_units - recurrence_ctas;
  // Made far ahead, many of them would have left the L2 by their turn. A convolution slows them.
  const size_t bytes = sizeof(ChunkWy) * p.max_chunks * p.num_v_heads;
  if (p.has_ends || 2 * bytes < static_cast<size_t>(device.l2_bytes)) return room;
  return least(room, static_cast<int>(kPacingSms * p.num_k_heads * p.pairs_per_key()));
}

ChunkParams plan_chunks(const DeltaParams& p, const LayerEnds* ends, const DeviceInfo& device,
                        Arena& arena) {
  const int num_tokens = p.batch.num_tokens;
  const int max_runs = least(p.batch.num_seqs, num_tokens / (kLongestRecurrent + 1));
  const int max_chunks = num_tokens / kChunk + max_runs;
  const bool scales_keys = p.dtype == DType::float16 && p.normalizes;
  ChunkParams chunks{
      p,
      max_runs,
      max_chunks,
      arena.take<ChunkedRun>(max_runs),
      arena.take<Chunk>(max_chunks),
      arena.take<ChunkWy>(int64_t{max_chunks} * p.num_v_heads),
      arena.take<int>(int64_t{max_chunks} * p.num_k_heads),
      scales_keys ? Heads(arena.take_tensor(p.dtype, {num_tokens, p.num_k_heads, p.key_dim})) : p.k,
      0,
      ends != nullptr,
      ends ? *ends : LayerEnds{}};
  chunks.preparing_sms = preparing_sms(chunks, device);
  return chunks;
}

bool is_unit(const Tensor& t, int dim) { return t.stride(dim) == 1 || t.size(dim) == 1; }

}  // namespace

void require_orientation(const Call& call, const Tensor& state) {
  call.require(is_unit(state, 3) || is_unit(state, 2) || state.numel() == 0,
               "state must have stride 1 in one of its last two dimensions, got ", state.stride(3),
               " in the last and ", state.stride(2), " before it");
}

DeltaParams delta_params(const Tensor& out, int64_t num_k_heads, const Tensor& state,
                         const Batch& batch) {
  const bool is_transposed = !is_unit(state, 3);
  DeltaParams p{};
  p.dtype = out.dtype;
  p.batch = batch;
  p.num_k_heads = static_cast<int>(num_k_heads);
  p.num_v_heads = static_cast<int>(state.size(1));
  p.key_dim = static_cast<int>(state.size(2));
  p.value_dim = static_cast<int>(state.size(3));
  p.gva_ratio = Divisor(p.num_v_heads / num_k_heads);
  p.out = Heads(out);
  p.vector = least(vector_dividing(p.key_dim | p.value_dim), vector_of(out));
  p.states = static_cast<float*>(state.data);
  p.slot_stride = state.stride(0);
  p.head_stride = state.stride(1);
  p.key_stride = is_transposed ? 1 : state.stride(2);
  p.value_stride = is_transposed ? state.stride(3) : 1;
  p.state_vector = vector_of(is_transposed ? transpose(state, 2, 3) : state);
  p.scale = 1 / std::sqrt(static_cast<float>(p.key_dim));
  p.normalizes = true;
  return p;
}

DeltaParams with_tokens(DeltaParams p, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& g, const Tensor& beta) {
  p.q = Heads(q);
  p.k = Heads(k);
  p.v = Heads(v);
  for (const Tensor* t : {&q, &k, &v}) p.vector = least(p.vector, vector_of(*t));
  p.g = Coefficients(g);
  p.beta = Coefficients(beta);
  return p;
}

bool suits_chunks(const DeltaParams& p, const DeviceInfo& device) {
  return device.tier >= Tier::sm80 && p.dtype != DType::float32 && p.vector >= 8 &&
         p.batch.cu_seqlens.present && p.batch.num_seqs > 0 &&
         p.batch.num_tokens > kLongestRecurrent;
}

void run_delta_rule(const Call& call, DeltaParams p) {
  const Shortcut chunked{"chunked", suits_chunks(p, call.device()),
                         p.key_dim <= kNarrowKeyDim || call.has_workspace()};
  if (!takes_shortcut(Choice::delta_rule, chunked, "recurrent"))
    return call.launch(kRecurrentKernels, p);
  p.longest_recurrent = kLongestRecurrent;
  call.run([&](Arena& arena) {
    return [&p, chunks = plan_chunks(p, nullptr, call.device(), arena)](const Launch& launch) {
      launch_best(kRecurrentKernels, p, launch);
      launch_kernel(kPrepareKernel, chunks, launch);
      launch_best(kChunkKernels, chunks, launch);
    };
  });
}

void run_chunked_layer(const Call& call, DeltaParams p, LayerEnds ends) {
  p.longest_recurrent = kLongestRecurrent;
  ends.conv.only_starts = true;
  call.run([&](Arena& arena) {
    return [&p, chunks = plan_chunks(p, &ends, call.device(), arena)](const Launch& launch) {
      launch_best(kConvKernels, chunks.ends.conv, launch);
      launch_best(kRecurrentKernels, p, launch);
      for (const auto& kernel : {kShortNormKernel, kPrepareKernel, kLayerKernel})
        launch_kernel(kernel, chunks, launch);
    };
  });
}

void gated_delta_rule(const Context& ctx, const Tensor& out, const Tensor& q, const Tensor& k,
                      const Tensor& v, const Tensor& g, const Tensor& beta, const Tensor& state,
                      const Sequences& sequences, std::optional<float> scale, bool normalize_qk) {
  Call call(ctx, "gated_delta_rule");
  call.input("q", q).floating().rank(3).rows();
  call.require(q.size(2) >= 1 && q.size(2) <= kMaxKeyDim, "q must have a head size from 1 to ",
               kMaxKeyDim, ", got ", q.size(2));
  call.input("k", k).like(q).rows();
  call.input("v", v).dtype(q.dtype).shape({q.size(0), kAny, kAny}).rows();
  call.require(q.size(1) >= 1 && v.size(1) % q.size(1) == 0,
               "q must have a number of heads that divides v's ", v.size(1), ", got ", q.size(1));
  call.require(v.size(1) * greatest<int64_t>(v.size(2), 1) < kMaxLength, "v must have fewer than ",
               kMaxLength, " values per token, got shape ", Shape(v));
  call.input("g", g).coefficients_for(q).shape(shape_of(v, 1)).rows();
  call.input("beta", beta).coefficients_for(q).shape(shape_of(v, 1)).rows();
  call.output("state", state).dtype(DType::float32).shape({kAny, v.size(1), q.size(2), v.size(2)});
  require_orientation(call, state);
  call.output("out", out).like(v).rows();

  const Batch batch = check_batch(call, sequences, q.size(0), state.size(0));
  DeltaParams p = with_tokens(delta_params(out, q.size(1), state, batch), q, k, v, g, beta);
  p.scale = scale.value_or(p.scale);
  p.normalizes = normalize_qk;
  call.require(std::isfinite(p.scale), "scale must be finite, got ", p.scale);
  run_delta_rule(call, p);
}

}  // namespace opforge
