// direct_sm80.cu's two GEMVs as persistent kernels, where the weights are constant. A CTA routes
// once, and its ring holds the shared expert's first rows, or the down projection's, before the
// PDL wait.
//
//   Tile      Up: 8 gate and 8 up rows of one slot. Down: 16 outputs of one token, over all its
//             experts. Per warp and step, 256 of K; swap-AB mma.sync
//   Pipeline  Up to eight cp.async stages of 4 KB for each warp
#include "ops/gemm/gemv/ring.cuh"
#include "ops/moe/router.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

/// Eight activations: of the shared expert for all tokens, which come first, or of one slot. Slots
/// count fastest, so that those with the same expert read it at about the same time.
struct UpRun {
  bool is_shared;
  int token, choice, first_column;

  OPFORGE_DEVICE UpRun(const RingMoeParams& p, int run) : is_shared(8 * run < p.shared.width) {
    const int routed = is_shared ? 0 : run - p.shared.width / 8, slot = p.slots.remainder(routed);
    token = p.top_k.divide(slot);
    choice = is_shared ? p.routing.top_k : p.top_k.remainder(slot);
    first_column = 8 * (is_shared ? run : p.slots.divide(routed));
  }
};

/// Each warp in turn finds one token's local experts. The last CTA also writes what it chose, which
/// the down kernel reads before its wait.
template <class T>
OPFORGE_DEVICE void route(const RingMoeParams& p, int (&experts)[kRingTokens][32]) {
  const int lane = threadIdx.x % 32;
  for (int token = threadIdx.x / 32; token < p.num_tokens; token += p.up.warps) {
    if (!p.topk.logits.data) {
      if (lane < p.routing.top_k) experts[token][lane] = p.routing.expert(token, lane);
      continue;
    }
    with_router<T>(p.topk, token, [&](auto router) {
      router.choose(p.routing.top_k - 1);
      experts[token][lane] = p.routing.local(router.own_expert());
      if (blockIdx.x != gridDim.x - 1) return;
      router.write();
      __threadfence();
    });
  }
}

template <class T, Format kFormat>
__global__ __maxnreg__(80) void up_kernel(const __grid_constant__ RingMoeParams p) {
  __shared__ int experts[kRingTokens][32];
  const int runs = (p.slots * p.routed.width + p.shared.width) / 8,
            tiles = p.hidden_size / kWarpTileK;
  const auto expert_of = [&](const UpRun& run) {
    return run.is_shared ? 0 : experts[run.token][run.choice];
  };
  RingCta<T> cta(p.up);
  auto ring = make_ring<T, kFormat>(p.up, runs, tiles, [&](int number, int index) {
    const UpRun run(p, number);
    const Experts& of = run.is_shared ? p.shared : p.routed;
    return WeightTile{of.w13,           expert_of(run),
                      run.first_column, of.width + run.first_column,
                      2 * of.width - 1, index * kWarpTileK};
  });
  ring.fill(p.shared.width / 8);
  if (p.prefetches_shared && threadIdx.x == 0) {
    for (int row = blockIdx.x; row < p.hidden_size; row += gridDim.x)
      prefetch_early(p.shared.w2.at<T, kFormat>(0, row).data, p.shared.w2.bytes_of(p.shared.width));
  }
  pdl_wait();
  cta.load_tokens(p.num_tokens, p.hidden_size, [&](int token) { return p.x.row<T>(token); });
  route<T>(p, experts);
  await_all_copies();
  __syncthreads();
  ring.fill(runs);
  if (p.up.triggers_first) pdl_launch_dependents();

  const T* x = cta.own_token(p.num_tokens);
#pragma unroll 1
  for (int number = blockIdx.x; number < runs; number += gridDim.x) {
    float4 acc = {};
#pragma unroll 1
    for (int index = threadIdx.x / 32; index < tiles; index += p.up.warps)
      ring.multiply(acc, x + index * kWarpTileK);
    cta.sum(acc, [&](float4 total) {
      const UpRun run(p, number);
      T* column = static_cast<T*>(p.activations) + run.choice * p.routed.width + run.first_column +
                  fragment_row();
      const auto write = [&](int token, float gate, float up) {
        if (run.is_shared ? token < p.num_tokens : token == run.token)
          column[token * p.activations_per_token()] = round_to<T>(gated(p.activation, gate, up));
      };
      write(threadIdx.x % 4 * 2, total.x, total.z);
      write(threadIdx.x % 4 * 2 + 1, total.y, total.w);
    });
  }
}

/// The L1 may hold the ids as earlier kernels saw them.
OPFORGE_DEVICE int64_t load_past_l1(const Indices& ids, int row, int column) {
  const int64_t offset = row * ids.row_stride + column * ids.column_stride;
  return ids.is_wide ? __ldcg(static_cast<const int64_t*>(ids.data) + offset)
                     : __ldcg(static_cast<const int32_t*>(ids.data) + offset);
}

/// The tokens divide the grid, so all runs of a CTA are of the same one.
template <class T, Format kFormat>
__global__ __maxnreg__(80) void down_kernel(const __grid_constant__ RingMoeParams p) {
  const int top_k = p.routing.top_k, lane = threadIdx.x % 32, token = blockIdx.x % p.num_tokens;
  const int tiles_per_choice = p.routed.width / kWarpTileK;
  const int tiles = static_cast<int>(p.activations_per_token()) / kWarpTileK;
  const int runs = p.num_tokens * (p.hidden_size / kWarpTileRows);
  const auto first_column = [&](int run) { return run / p.num_tokens * kWarpTileRows; };
  const auto choice_of = [&](int index) { return least(index / tiles_per_choice, top_k); };
  // Lane c holds the expert and the weight of choice c.
  const int lane_expert =
      lane < top_k ? p.routing.local(load_past_l1(p.routing.ids, token, lane)) : 0;
  RingCta<T> cta(p.down);
  auto ring = make_ring<T, kFormat>(p.down, runs, tiles, [&](int run, int index) {
    const int choice = choice_of(index), first = first_column(run);
    return WeightTile{choice < top_k ? p.routed.w2 : p.shared.w2,
                      shuffle(lane_expert, choice),
                      first,
                      first + 8,
                      p.hidden_size - 1,
                      (index - choice * tiles_per_choice) * kWarpTileK};
  });
  if (p.down.triggers_first) pdl_launch_dependents();
  ring.fill(runs);
  if (ring.has_asked_for_all()) pdl_launch_dependents();
  pdl_wait();
  cta.load_tokens(1, tiles * kWarpTileK, [&](int) {
    return static_cast<const T*>(p.activations) + token * p.activations_per_token();
  });
  const float lane_weight =
      lane < top_k ? p.weights.of_slot<T>(token, lane) : p.weights.of_shared<T>(token);
  await_all_copies();
  __syncthreads();

#pragma unroll 1
  for (int run = blockIdx.x; run < runs; run += gridDim.x) {
    float4 acc = {};
#pragma unroll 1
    for (int index = threadIdx.x / 32; index < tiles; index += p.down.warps) {
      float4 part = {};
      ring.multiply(part, cta.token(0) + index * kWarpTileK);
      if (shuffle(lane_expert, choice_of(index)) < 0) continue;
      const float weight = shuffle(lane_weight, choice_of(index));
      acc.x += weight * part.x;
      acc.z += weight * part.z;
    }
    cta.sum(acc, [&](float4 total) {
      // All eight tokens of the MMA are the same one, so every lane has its rows' accumulators.
      const int column = first_column(run) + fragment_row() + lane % 4 * 8;
      if (lane % 4 < 2)
        p.out.row<T>(token)[column] = round_to<T>(lane % 4 == 0 ? total.x : total.z);
    });
  }
}

}  // namespace

void moe_ring_sm90(const RingMoeParams& p, const Launch& launch) {
  dispatch_ring(p.dtype, p.routed.w13.format, [&](auto type, auto format) {
    using T = type_of<decltype(type)>;
    launch_ring(up_kernel<T, format>, p.up, launch, p);
    launch_ring(down_kernel<T, format>, p.down, launch, p);
  });
}

}  // namespace opforge
