// fused_moe for a few tokens, as two GEMV launches. CTAs find their experts in the ids, or route
// for themselves from the logits, so there is no sort. The activation is the first one's epilogue,
// and the weighted sum over experts the second's.
//
//   Tile      Up: 8 gate and 8 up rows of one slot. Down: 16 outputs of one token, over all its
//             experts. Per warp and step, 256 of K; swap-AB mma.sync
//   Pipeline  None, but the down kernel loads its first weights before its PDL wait
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/row_sums.cuh"
#include "ops/moe/router.cuh"
#include "ops/moe/upcoming.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

/// The weights of a layer are all of one format, or else each is looked at.
template <Format kOnly, bool kMixed = false>
struct LayerFormats {
  static constexpr int kRegisters = FormatTraits<kOnly>::kGemvRegisters;

  template <class F>
  static OPFORGE_DEVICE void select(const Weights& weights, F f) {
    std::conditional_t<kMixed, Formats, FormatList<kOnly>>::dispatch(weights.format, f);
  }
};

/// The local expert of a choice, from the logits. One CTA of each token `publishes` all choices,
/// which the second kernel reads before its wait.
template <class T>
OPFORGE_DEVICE int route(const DirectParams& p, int token, int choice, bool publishes) {
  __shared__ int id;
  const auto choose = [&](auto router) {
    const int chosen = router.choose(choice);
    if (threadIdx.x == 0) id = chosen;
    if (!publishes) return;
    router.write();
    __threadfence();
  };
  if (threadIdx.x < 32) {
    constexpr int kMost = DirectParams::kMostLogits / 32;
    p.topk.num_experts <= 16 * kMost ? choose(Router<T, kMost / 2>(p.topk, token))
                                     : choose(Router<T, kMost>(p.topk, token));
  }
  __syncthreads();
  return p.routing.local(id);
}

/// Starts bringing a matrix into the L2, the first CTAs taking its rows in turn.
OPFORGE_DEVICE void prefetch_matrix(const Weights& weights, int rows, int k) {
  constexpr int kCtas = 128;
  if (blockIdx.x >= kCtas || threadIdx.x >= 32) return;
  const int64_t stride = weights.row_stride * (weights.format == Format::plain ? 2 : 1);
  for (int row = threadIdx.x * kCtas + blockIdx.x; row < rows; row += 32 * kCtas)
    prefetch_early(static_cast<const char*>(weights.data) + row * stride, weights.bytes_of(k));
}

/// A CTA's eight activations.
struct UpWork {
  int token, choice, first_column;

  /// Choices count fastest, so that tokens with the same expert read it at about the same time, and
  /// all but one find it in the L2. A lone token's shared expert goes first: it needs no routing.
  OPFORGE_DEVICE explicit UpWork(const DirectParams& p) {
    const int leading = leading_ctas(p);
    const bool leads = blockIdx.x < leading;
    const unsigned index = leads ? blockIdx.x : blockIdx.x - leading;
    const unsigned choices = leads ? 1 : leading > 0 ? p.routing.top_k : p.choices_per_token();
    choice = leads ? p.routing.top_k : index % choices;
    token = index / choices % p.num_tokens;
    first_column = index / choices / p.num_tokens * 8;
  }

  static OPFORGE_INLINE int leading_ctas(const DirectParams& p) {
    return p.num_tokens == 1 ? p.shared.width / 8 : 0;
  }

  static int64_t count(const DirectParams& p) {
    if (leading_ctas(p) > 0) return p.activations_per_token() / 8;
    return int64_t{p.num_tokens} * p.choices_per_token() *
           greatest(p.routed.width, p.shared.width) / 8;
  }
};

template <class T, class Kinds, bool kWhole, bool kOrdered = false>
__global__ __maxnreg__(Kinds::kRegisters) void up_kernel(const __grid_constant__ DirectParams p) {
  const UpWork work(p);
  const int token = work.token, choice = work.choice, column = work.first_column + fragment_row();
  const bool is_shared = choice == p.routing.top_k;
  const Experts& experts = is_shared ? p.shared : p.routed;
  const T* const x[1] = {p.x.row<T>(token)};
  if (p.prefetches_shared) {
    prefetch_matrix(p.shared.w13, 2 * p.shared.width, p.hidden_size);
    prefetch_matrix(p.shared.w2, p.hidden_size, p.shared.width);
  }
  prefetch_upcoming(p.topk.upcoming);
  pdl_wait();
  int expert = 0;
  if (!is_shared) {
    const bool publishes = choice == p.routing.top_k - 1 && column < 8;
    expert = p.topk.logits.data ? route<T>(p, token, choice, publishes)
                                : p.routing.expert(token, choice);
  }
  pdl_launch_dependents();
  if (expert < 0 || column >= experts.width) return;

  RowSums<kOrdered> sums;
  Kinds::select(experts.w13, [&](auto format) {
    const WeightRow gate = experts.w13.at<T, format>(expert, column);
    const WeightRow up = experts.w13.at<T, format>(expert, experts.width + column);
#pragma unroll 1
    for (int k = threadIdx.x / 32 * kWarpTileK; k < p.hidden_size;
         k += blockDim.x / 32 * kWarpTileK) {
      sums.add(WarpTile<T, format, kWhole>(experts.w13, gate, up, k, p.hidden_size), x, k);
    }
  });
  sums.finish(p.hidden_size, [&](int, float4 total) {
    if (threadIdx.x % 4 != 0) return;
    T* row = static_cast<T*>(p.activations) + token * p.activations_per_token();
    row[choice * p.routed.width + column] = round_to<T>(gated(p.activation, total.x, total.z));
  });
}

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

  float4 acc[1] = {};
#pragma unroll 1
  for (int index = threadIdx.x / 32; index < warp_tiles; index += blockDim.x / 32) {
    const int choice = least(index / tiles_per_choice, top_k);
    const int expert = shuffle(lane_expert, choice);
    if (expert < 0) continue;
    const Experts& experts = choice < top_k ? p.routed : p.shared;
    const T* const inputs[1] = {activations + choice * p.routed.width};
    float4 part[1] = {};
    Kinds::select(experts.w2, [&](auto format) {
      const auto row = [&](int r) {
        return experts.w2.at<T, decltype(format)::value>(
            expert, least(first_column + r, p.hidden_size - 1));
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

/// The same with the bits of a GEMM and moe_combine. A warp takes one expert's whole rows, and its
/// results are rounded before they are weighted.
template <class T>
__global__ __maxnreg__(FormatTraits<Format::plain>::kGemvRegisters) void ordered_down_kernel(
    const __grid_constant__ WithTrigger<DirectParams> p) {
  __shared__ float results[kMaxGemvWarps][kWarpTileRows], weights[kMaxGemvWarps];
  const int token = blockIdx.x % p.num_tokens, choice = threadIdx.x / 32;
  const int first_column = blockIdx.x / p.num_tokens * kWarpTileRows;
  const bool is_shared = choice == p.routing.top_k;
  const Experts& experts = is_shared ? p.shared : p.routed;
  if (p.triggers_first) pdl_launch_dependents();
  forget_cached_lines();
  const int expert = is_shared ? 0 : p.routing.expert(token, choice);
  const float weight =
      is_shared ? p.weights.of_shared<T>(token) : p.weights.of_slot<T>(token, choice);
  const auto row = [&](int r) { return experts.w2.at<T, Format::plain>(expert, first_column + r); };
  const T* const inputs[1] = {static_cast<const T*>(p.activations) +
                              token * p.activations_per_token() + choice * p.routed.width};
  float4 acc[1] = {};
#pragma unroll 1
  for (int k = 0; k < experts.width && expert >= 0; k += kWarpTileK) {
    const WarpTile<T, Format::plain, true> warp_tile(experts.w2, row(fragment_row()),
                                                     row(fragment_row() + 8), k, experts.width);
    pdl_wait_and_launch();
    multiply_in_order(acc, warp_tile, inputs, [] {}, [] {});
  }
  pdl_wait_and_launch();
  if (const int half = threadIdx.x % 4; half < 2)
    results[choice][fragment_row() + 8 * half] = as_float(round_to<T>(half ? acc[0].z : acc[0].x));
  if (threadIdx.x % 32 == 0) weights[choice] = expert < 0 ? 0 : weight;
  __syncthreads();
  if (threadIdx.x >= kWarpTileRows) return;
  float sum = 0;
  for (int i = 0; i < p.choices_per_token(); ++i)
    sum = fmaf(results[i][threadIdx.x], weights[i], sum);
  p.out.row<T>(token)[first_column + threadIdx.x] = round_to<T>(sum);
}

/// A lone token's CTAs all run at once if they are narrow, and leave room for the down kernel's.
Grid up_grid(const DirectParams& p, Format format, const DeviceInfo& device) {
  constexpr int kCtasPerSm = 5, kNarrowWarps = 2, kMostNarrowK = 2048;  // Measured on an H100.
  const int64_t ctas = UpWork::count(p);
  const bool is_narrow = format == Format::plain && p.num_tokens == 1 &&
                         p.hidden_size <= kMostNarrowK &&
                         ceil_div(ctas, device.num_units) == kCtasPerSm;
  return is_narrow ? gemv_grid(ctas, kNarrowWarps) : gemv_grid(device, format, ctas, p.hidden_size);
}

}  // namespace

void moe_direct_sm80(const DirectParams& p, const Launch& launch) {
  const int64_t down_ctas = int64_t{p.num_tokens} * ceil_div(p.hidden_size, kWarpTileRows);
  const bool whole = (p.hidden_size | p.routed.width | p.shared.width) % kWarpTileK == 0;
  const Format format = p.routed.w13.format;
  const bool is_mixed =
      p.routed.w2.format != format ||
      (p.shared.width > 0 && (p.shared.w13.format != format || p.shared.w2.format != format));
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    if (p.keeps_order) {
      launch_grid(up_kernel<T, LayerFormats<Format::plain>, true, true>,
                  up_grid(p, format, launch.device), launch, p);
      return launch_grid(ordered_down_kernel<T>, {down_ctas, dim3(32 * p.choices_per_token())},
                         launch, with_trigger(p, launch));
    }
    const auto start = [&](auto formats) {
      using Kinds = decltype(formats);
      launch_grid(whole ? up_kernel<T, Kinds, true> : up_kernel<T, Kinds, false>,
                  up_grid(p, is_mixed ? Format::plain : format, launch.device), launch, p);
      launch_grid(whole ? down_kernel<T, Kinds, true> : down_kernel<T, Kinds, false>,
                  gemv_grid(launch.device, is_mixed ? Format::plain : format, down_ctas,
                            p.activations_per_token()),
                  launch, with_trigger(p, launch));
    };
    if (is_mixed) return start(LayerFormats<Format::plain, true>{});
    Formats::dispatch(format, [&](auto only) { start(LayerFormats<decltype(only)::value>{}); });
  });
}

}  // namespace opforge
