// The first of the two GEMV launches of fused_moe for a few tokens. CTAs find their experts in the
// ids, or route for themselves from the logits, so there is no sort. The activation is the
// epilogue.
//
//   Tile      8 gate and 8 up rows of one slot; per warp and step, 256 of K; swap-AB
//   Pipeline  None
#pragma once

#include "ops/gemm/gemv/row_sums.cuh"
#include "ops/moe/direct.h"
#include "ops/moe/router.cuh"
#include "ops/moe/topk.cuh"
#include "ops/moe/upcoming.cuh"

namespace opforge::direct {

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

/// Any routing of float32 logits, by one warp.
OPFORGE_DEVICE int route_floats(const DirectParams& p, int token, int choice, bool publishes) {
  __shared__ uint32_t keys[2 * DirectParams::kMostLogits];
  Topk<float> topk(p.topk, token, keys, [] { __syncwarp(); });
  if (publishes) return topk.write();
#pragma unroll 1
  for (int i = 0; i < choice; ++i) topk.take();
  return topk.take();
}

/// The local expert of a choice, from the logits. One CTA of each token's last choice `publishes`
/// them all, which the second kernel reads before its wait.
template <class T>
OPFORGE_DEVICE int route(const DirectParams& p, int token, int choice, bool publishes) {
  __shared__ int id;
  const auto choose = [&](auto router) {
    const int chosen = router.choose(choice);
    if (publishes) router.write();
    return chosen;
  };
  if (threadIdx.x < 32) {
    constexpr int kMost = DirectParams::kMostLogits / 32;
    const int chosen = p.topk.dtype == DType::float32 ? route_floats(p, token, choice, publishes)
                       : p.topk.num_experts <= 16 * kMost
                           ? choose(Router<T, kMost / 2>(p.topk, token))
                           : choose(Router<T, kMost>(p.topk, token));
    if (threadIdx.x == 0) id = chosen;
    if (publishes) __threadfence();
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

/// A CTA's activations: eight, `repeats` times.
struct UpWork {
  int token, choice, first_column;

  /// Choices count fastest, so that tokens with the same expert read it at about the same time, and
  /// all but one find it in the L2. A lone token's shared expert goes first: it needs no routing.
  OPFORGE_DEVICE UpWork(const DirectParams& p, int repeats) {
    const int leading = leading_ctas(p, repeats);
    const bool leads = blockIdx.x < leading;
    const unsigned index = leads ? blockIdx.x : blockIdx.x - leading;
    const unsigned choices = leads ? 1 : leading > 0 ? p.routing.top_k : p.choices_per_token();
    choice = leads ? p.routing.top_k : index % choices;
    token = index / choices % p.num_tokens;
    first_column = index / choices / p.num_tokens * 8 * repeats;
  }

  static OPFORGE_INLINE int leading_ctas(const DirectParams& p, int repeats) {
    return p.num_tokens == 1 ? ceil_div(p.shared.width, 8 * repeats) : 0;
  }

  static int64_t count(const DirectParams& p, int repeats = 1) {
    const int leading = leading_ctas(p, repeats);
    if (leading > 0)
      return leading + int64_t{p.routing.top_k} * ceil_div(p.routed.width, 8 * repeats);
    return int64_t{p.num_tokens} * p.choices_per_token() *
           ceil_div(greatest(p.routed.width, p.shared.width), 8 * repeats);
  }
};

template <class T, class Kinds, class Sums, bool kWhole = true, bool kRepeats = false>
__global__ __maxnreg__(Kinds::kRegisters) void up_kernel(const __grid_constant__ DirectParams p) {
  const UpWork work(p, kRepeats ? p.repeats : 1);
  const int token = work.token, choice = work.choice;
  int column = work.first_column + fragment_row();
  const bool is_shared = choice == p.routing.top_k;
  const Experts& experts = p.experts_of(choice);
  const T* const x[1] = {p.x.row<T>(token)};
  if (p.prefetched_w13_rows > 0) {
    prefetch_matrix(p.shared.w13, p.prefetched_w13_rows, p.hidden_size);
    prefetch_matrix(p.shared.w2, p.prefetched_w2_rows, p.shared.width);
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

  // The mainloop has no register to spare for the place of the biases.
  __shared__ int64_t first_bias;
  const Coefficients& bias = p.w13_bias;
  if (!kRepeats && p.has_w13_bias && threadIdx.x == 0) {
    first_bias = is_shared ? -1 : expert * bias.row_stride + work.first_column;
    for (int half = 0; half < 2 && !is_shared; ++half)
      prefetch_line(bias.address<T>(first_bias + half * p.routed.width));
  }
#pragma unroll 1
  for (int left = p.repeats;;) {
    Sums sums;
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
      if (!kRepeats && p.has_w13_bias && first_bias >= 0) {
        total.x += bias.at<T>(first_bias + fragment_row());
        total.z += bias.at<T>(first_bias + fragment_row() + p.routed.width);
      }
      T* row = static_cast<T*>(p.activations) + token * p.activations_per_token();
      row[choice * p.routed.width + column] = round_to<T>(gated(p.activation, total.x, total.z));
    });
    column += 8;
    if (!kRepeats || --left == 0 || column >= experts.width) return;
    __syncthreads();
  }
}

/// A lone token's CTAs all run at once if they are narrow, and leave room for the down kernel's.
template <class Sums>
Grid up_grid(const DirectParams& p, Format format, const DeviceInfo& device) {
  constexpr int kCtasPerSm = 5, kNarrowWarps = 2, kMostNarrowK = 2048;  // Measured on an H100.
  const int64_t ctas = UpWork::count(p, p.repeats);
  const bool is_narrow = format == Format::plain && p.num_tokens == 1 && p.repeats == 1 &&
                         p.hidden_size <= kMostNarrowK &&
                         ceil_div(ctas, device.num_units) == kCtasPerSm;
  const int warps = is_narrow ? kNarrowWarps : gemv_warps(device, format, ctas, p.hidden_size, 1);
  return Sums::grid(ctas, warps, p.hidden_size);
}

/// The second launch has a CTA for each 16 outputs of a token.
inline int64_t count_down_ctas(const DirectParams& p) {
  return int64_t{p.num_tokens} * ceil_div(p.hidden_size, kWarpTileRows);
}

}  // namespace opforge::direct
