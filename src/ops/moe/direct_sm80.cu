// fused_moe for a few tokens, as two GEMV launches: direct.cuh's, and one whose epilogue is the
// weighted sum over experts.
//
//   Tile      16 outputs of one token, over all its experts; per warp and step, 256 of K; swap-AB
//   Pipeline  None, but the first weights are loaded before the PDL wait
#include "ops/moe/direct.cuh"

namespace opforge {
namespace {

using namespace direct;

/// A CTA makes 16 outputs of one token; its warps share the warp tiles of all the token's experts.
/// Only the activations come from the preceding kernel, so the first weights are on their way
/// before the wait.
template <class T, class Kinds, bool kWhole>
__global__ __maxnreg__(Kinds::kRegisters) void down_kernel(
    const __grid_constant__ WithTrigger<DirectParams> p) {
  const int top_k = p.routing.top_k;
  const int token = blockIdx.x % p.num_tokens;
  const int first_column = blockIdx.x / p.num_tokens * kWarpTileRows;
  const int lane = threadIdx.x % 32;
  if (p.triggers_first) pdl_launch_dependents();
  forget_cached_lines();
  // Lane c holds the expert and the weight of choice c.
  const int lane_expert = lane < top_k ? p.routing.expert(token, lane) : 0;
  const float lane_weight =
      lane < top_k ? p.weights.of_slot<T>(token, lane) : p.weights.of_shared<T>(token);
  const int tiles_per_choice = ceil_div(p.routed.width, kWarpTileK);
  const int warp_tiles = top_k * tiles_per_choice + ceil_div(p.shared.width, kWarpTileK);
  const T* activations = static_cast<const T*>(p.activations) + token * p.activations_per_token();

  const auto column_of = [&](int r) { return least(first_column + r, p.hidden_size - 1); };
  float4 acc[1] = {};
#pragma unroll 1
  for (int choice = threadIdx.x / 32; p.has_w2_bias && choice < top_k; choice += blockDim.x / 32) {
    const int expert = shuffle(lane_expert, choice);
    const float weight = shuffle(lane_weight, choice);
    if (expert < 0) continue;
    acc[0].x += weight * p.w2_bias_at<T>(expert, column_of(fragment_row()));
    acc[0].z += weight * p.w2_bias_at<T>(expert, column_of(fragment_row() + 8));
  }
#pragma unroll 1
  for (int index = threadIdx.x / 32; index < warp_tiles; index += blockDim.x / 32) {
    const int choice = least(index / tiles_per_choice, top_k);
    const int expert = shuffle(lane_expert, choice);
    if (expert < 0) continue;
    const Experts& experts = p.experts_of(choice);
    const T* const inputs[1] = {activations + choice * p.routed.width};
    float4 part[1] = {};
    Kinds::select(experts.w2, [&](auto format) {
      const auto row = [&](int r) {
        return experts.w2.at<T, decltype(format)::value>(expert, column_of(r));
      };
      const WarpTile<T, format, kWhole> warp_tile(
          experts.w2, row(fragment_row()), row(fragment_row() + 8),
          (index - choice * tiles_per_choice) * kWarpTileK, experts.width);
      pdl_wait_and_launch();
      warp_tile.multiply(part, inputs);
    });
    const float weight = shuffle(lane_weight, choice);
    acc[0].x += weight * part[0].x;
    acc[0].z += weight * part[0].z;
  }
  pdl_wait_and_launch();  // For a warp that had no warp tile.
  sum_over_warps(acc, [&](int, float4 total) {
    // All eight tokens of the MMA are the same one, so every lane has its rows' accumulators.
    const int column = first_column + fragment_row() + lane % 4 * 8;
    if (lane % 4 < 2 && column < p.hidden_size) {
      p.out.row<T>(token)[column] = round_to<T>(lane % 4 == 0 ? total.x : total.z);
    }
  });
}

/// Routing float32 logits takes so long that a lone token's CTAs should not do it in every wave.
int repeats_for(const DirectParams& p, const DeviceInfo& device) {
  constexpr int kRepeats = 3, kLeastCtasPerSm = 5, kMostCtasPerSm = 12;  // Measured on an H100.
  const int64_t per_sm = UpWork::count(p) / device.num_units;
  const bool routes_floats = p.topk.logits.data && p.topk.dtype == DType::float32;
  return routes_floats && p.num_tokens == 1 && per_sm >= kLeastCtasPerSm && per_sm <= kMostCtasPerSm
             ? kRepeats
             : 1;
}

Grid down_grid(const DirectParams& p, Format format, const DeviceInfo& device) {
  constexpr int kMostInt4Warps = 8;  // Measured on an H100.
  const int64_t ctas = count_down_ctas(p), k = p.activations_per_token();
  const int warps = gemv_warps(device, format, ctas, k, 1);
  const bool are_too_many = format == Format::int4 && p.num_tokens == 1 && warps > kMostInt4Warps;
  return gemv_grid(ctas, are_too_many ? ceil_div(warps, 2) : warps);
}

}  // namespace

void moe_direct_sm80(const DirectParams& given, const Launch& launch) {
  DirectParams p = given;
  const bool whole = (p.hidden_size | p.routed.width | p.shared.width) % kWarpTileK == 0;
  const Format format = p.routed.w13.format;
  const bool is_mixed =
      p.routed.w2.format != format ||
      (p.shared.width > 0 && (p.shared.w13.format != format || p.shared.w2.format != format));
  if (!is_mixed && format == Format::plain && !p.has_w13_bias)
    p.repeats = repeats_for(p, launch.device);
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    const auto start = [&](auto formats) {
      using Kinds = decltype(formats);
      auto up =
          whole ? up_kernel<T, Kinds, SplitSums<>, true> : up_kernel<T, Kinds, SplitSums<>, false>;
      if (p.repeats > 1)
        up = p.hidden_size % kWarpTileK == 0
                 ? up_kernel<T, LayerFormats<Format::plain>, SplitSums<>, true, true>
                 : up_kernel<T, LayerFormats<Format::plain>, SplitSums<>, false, true>;
      launch_grid(up, up_grid<SplitSums<>>(p, is_mixed ? Format::plain : format, launch.device),
                  launch, p);
      launch_grid(whole ? down_kernel<T, Kinds, true> : down_kernel<T, Kinds, false>,
                  down_grid(p, is_mixed ? Format::plain : format, launch.device), launch,
                  with_trigger(p, launch));
    };
    if (is_mixed) return start(LayerFormats<Format::plain, true>{});
    Formats::dispatch(format, [&](auto only) { start(LayerFormats<decltype(only)::value>{}); });
  });
}

}  // namespace opforge
