// fused_moe for a few tokens, in two launches that stream weights. Blocks find their experts in the
// ids, so there is no sort; the activation ends the first product and the weighted sum the second.
#include "arch/sm80/stream.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/tuning.h"
#include "ops/moe/params.h"

namespace opforge {
int knob(const char*, int); //TUNE
namespace {

using namespace simt;
using namespace sm80;

struct Tuned : DirectParams { int pf; }; //TUNE

/// A token's choices, and then its shared expert if there is one.
OPFORGE_INLINE int choices_per_token(const DirectParams& p) {
  return p.routing.top_k + (p.shared.width > 0);
}

/// A block makes eight activations of one choice. Choices count fastest, so that tokens with the
/// same expert read it at about the same time, and all but one find it in the L2.
template <class T>
__global__ __launch_bounds__(32 * kMaxStreamWarps, 2) void up_kernel(const __grid_constant__ Tuned p) {
  const int choices = choices_per_token(p);
  const int choice = blockIdx.x % choices;
  const int token = blockIdx.x / choices % p.num_tokens;
  const int column = blockIdx.x / choices / p.num_tokens * 8 + stream_row();
  const bool is_shared = choice == p.routing.top_k;
  const Experts& experts = is_shared ? p.shared : p.routed;
  const T* x = stream_row() == 0 ? p.x.row<T>(token) : nullptr;
  await_predecessor();
  const int expert = is_shared ? 0 : p.routing.expert(token, choice);
  if (expert < 0 || column >= experts.width) return;

  const T* gate = static_cast<const T*>(experts.w13) + expert * experts.w13_expert_stride +
                  column * experts.w13_row_stride;
  const T* up = gate + experts.width * experts.w13_row_stride;
  float4 sums[1] = {};
  for (int k = threadIdx.x / 32 * kSlabDepth; k < p.hidden_size; k += blockDim.x / 32 * kSlabDepth) {
    Slab<T>(gate, up, k, p.hidden_size).multiply(sums[0], x);
  }
  sum_over_warps(sums, [&](int, float4 total) {
    if (threadIdx.x % 4 != 0) return;
    T* row = static_cast<T*>(p.activations) + token * p.activations_per_token();
    row[choice * p.routed.width + column] = narrow<T>(gate_product(p.activation, total.x, total.z));
  });
}

/// A block makes 16 outputs of one token; its warps share the slabs of all the token's experts.
/// Only the activations come from the preceding kernel, so everything else is read before the wait.
template <class T>
__global__ __launch_bounds__(32 * kMaxStreamWarps, 2) void down_kernel(const __grid_constant__ Tuned p) {
  const int top_k = p.routing.top_k;
  const int token = blockIdx.x % p.num_tokens;
  const int first_column = blockIdx.x / p.num_tokens * kSlabRows;
  const int lane = threadIdx.x % 32;
  __threadfence();  // In place of the wait, this drops what the L1 holds from earlier kernels.
  // Lane c holds the expert and the weight of choice c.
  const int lane_expert = lane < top_k ? p.routing.expert(token, lane) : 0;
  const float lane_weight =
      lane < top_k ? p.weights.of_slot<T>(token, lane) : p.weights.of_shared<T>(token);
  const auto weight_row = [&](int choice, int expert, int row) {
    const Experts& experts = choice < top_k ? p.routed : p.shared;
    return static_cast<const T*>(experts.w2) + expert * experts.w2_expert_stride +
           least(first_column + row, p.hidden_size - 1) * experts.w2_row_stride;
  };
  const auto width_of = [&](int choice) { return choice < top_k ? p.routed.width : p.shared.width; };
  for (int choice = threadIdx.x / 32; choice < choices_per_token(p); choice += blockDim.x / 32) {
    const int expert = shuffle(lane_expert, choice);
    if (expert >= 0 && lane < kSlabRows && p.pf > 0) {
      prefetch_early(weight_row(choice, expert, lane), least(width_of(choice) * 2, p.pf));
    }
  }
  await_predecessor();

  const T* activations = static_cast<const T*>(p.activations) + token * p.activations_per_token();
  const int slabs_per_choice = ceil_div(p.routed.width, kSlabDepth);
  const int slabs = top_k * slabs_per_choice + ceil_div(p.shared.width, kSlabDepth);
  float4 sums[1] = {};
  for (int slab = threadIdx.x / 32; slab < slabs; slab += blockDim.x / 32) {
    const int choice = least(slab / slabs_per_choice, top_k);
    const int expert = shuffle(lane_expert, choice);
    const float weight = shuffle(lane_weight, choice);
    if (expert < 0) continue;
    float4 part = {};
    Slab<T>(weight_row(choice, expert, stream_row()), weight_row(choice, expert, stream_row() + 8),
            (slab - choice * slabs_per_choice) * kSlabDepth, width_of(choice))
        .multiply(part, stream_row() == 0 ? activations + choice * p.routed.width : nullptr);
    sums[0].x += weight * part.x;
    sums[0].z += weight * part.z;
  }
  sum_over_warps(sums, [&](int, float4 total) {
    const int column = first_column + stream_row() + lane % 4 * 8;
    const float high = shuffle(total.z, lane / 4 * 4);
    if (lane % 4 < 2 && column < p.hidden_size) {
      p.out.row<T>(token)[column] = narrow<T>(lane % 4 == 0 ? total.x : high);
    }
  });
}

}  // namespace

void moe_direct_sm80(const DirectParams& p0, const Launch& launch) {
  const Tuned p{p0, knob("K_DPF", 2048)};
  const auto grid = [&](int64_t blocks, int64_t k, const char* n) {
    const int warps = knob(n, stream_warps(blocks, k, launch.device));
    return Grid{blocks, dim3(32 * warps), exchange_bytes(warps, 1)};
  };
  const int64_t tokens = p.num_tokens;
  const Grid up = grid(tokens * choices_per_token(p) * (greatest(p.routed.width, p.shared.width) / 8), p.hidden_size, "K_UW");
  const Grid down = grid(tokens * ceil_div(p.hidden_size, kSlabRows), p.activations_per_token(), "K_DW");
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(up_kernel<type_of<decltype(type)>>, up, launch, p);
    launch_grid(down_kernel<type_of<decltype(type)>>, down, launch, p);
  });
}

}  // namespace opforge
