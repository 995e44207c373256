// fused_moe for a few tokens, in two launches that stream weights. Blocks find their experts in the
// ids, so there is no sort; the activation ends the first product and the weighted sum the second.
#include "arch/sm80/stream.cuh"
#include "core/mass.h"
#include "ops/gemm/epilogue.cuh"
#include "ops/moe/params.h"
#include "ops/moe/scoring.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

/// A token's choices, and then its shared expert if there is one.
OPFORGE_INLINE int choices_per_token(const DirectParams& p) {
  return p.routing.top_k + (p.shared.width > 0);
}

/// moe_topk for one token, by one warp. A 16-bit logit leaves room in its key for the expert.
template <class T>
class Router {
 public:
  OPFORGE_DEVICE Router(const DirectParams& p, int token) : p_(p) {
    const T* row = p.logits.row<T>(token);
    T logits[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = row[least(expert(i), p.num_logits - 1)];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys_[i] = expert(i) < p.num_logits ? (key_of(widen(logits[i])) | kIdBits) - expert(i) : 0;
    }
  }

  /// The id of the next best expert.
  OPFORGE_DEVICE int next() {
    uint32_t gap = ~0u;  // Keys already taken wrap around.
#pragma unroll
    for (const uint32_t key : keys_) gap = least(gap, taken_ - 1 - key);
    taken_ = warp_max(taken_ - 1 - gap < taken_ ? taken_ - 1 - gap : 0);
    return static_cast<int>(~taken_ & kIdBits);
  }

  /// Lane c gets the id and the weight of choice c.
  OPFORGE_DEVICE void choose(int& id, float& weight) {
    uint32_t own = 0;
    for (int choice = 0; choice < p_.routing.top_k; ++choice) {
      if (const int best = next(); choice == threadIdx.x % 32) id = best, own = taken_;
    }
    const float origin = Mass{logit_in(shuffle(own, 0))}.origin();
    const auto share = [&](uint32_t key) {
      return key == 0 ? 0 : Math::exp(logit_in(key) - origin);
    };
    float sum = p_.renormalize ? share(own) : 0;
#pragma unroll
    for (int i = 0; i < kPerLane && !p_.renormalize; ++i) sum += share(keys_[i]);
    weight = share(own) * Mass{0, warp_reduce(sum, Plus{})}.normalizer();
  }

 private:
  static constexpr int kPerLane = DirectParams::kMostLogits / 32;
  static constexpr uint32_t kIdBits = DirectParams::kMostLogits - 1;

  static OPFORGE_DEVICE int expert(int i) { return 32 * i + threadIdx.x % 32; }
  static OPFORGE_DEVICE float logit_in(uint32_t key) {
    return tame(__uint_as_float(__float_as_uint(score_of(key)) & ~kIdBits));
  }

  const DirectParams& p_;
  uint32_t keys_[kPerLane];
  uint32_t taken_ = ~0u;
};

/// A block makes eight activations of one choice. Choices count fastest, so that tokens with the
/// same expert read it at about the same time, and all but one find it in the L2.
template <class T, bool kWhole>
__global__ __launch_bounds__(32 * kMaxStreamWarps) void up_kernel(
    const __grid_constant__ DirectParams p) {
  const int choices = choices_per_token(p);
  const int choice = blockIdx.x % choices;
  const int token = blockIdx.x / choices % p.num_tokens;
  const int column = blockIdx.x / choices / p.num_tokens * 8 + stream_row();
  const bool is_shared = choice == p.routing.top_k;
  const Experts& experts = is_shared ? p.shared : p.routed;
  const T* x = p.x.row<T>(token);
  await_predecessor();
  int expert = is_shared ? 0 : p.routing.expert(token, choice);
  if (p.logits.data && !is_shared) {
    Router<T> router(p, token);
    for (int c = 0; c <= choice; ++c) expert = p.routing.local(router.next());
  }
  if (expert < 0 || column >= experts.width) return;

  const T* gate = static_cast<const T*>(experts.w13) + expert * experts.w13_expert_stride +
                  column * experts.w13_row_stride;
  const T* up = gate + experts.width * experts.w13_row_stride;
  float4 sums[1] = {};
#pragma unroll 1
  for (int k = threadIdx.x / 32 * kSlabDepth; k < p.hidden_size;
       k += blockDim.x / 32 * kSlabDepth) {
    Slab<T, kWhole>(gate, up, k, p.hidden_size).multiply(sums[0], x);
  }
  sum_over_warps(sums, [&](int, float4 total) {
    if (threadIdx.x % 4 != 0) return;
    T* row = static_cast<T*>(p.activations) + token * p.activations_per_token();
    row[choice * p.routed.width + column] = narrow<T>(gate_product(p.activation, total.x, total.z));
  });
}

/// A block makes 16 outputs of one token; its warps share the slabs of all the token's experts.
/// Only the activations come from the preceding kernel, so the first weights are on their way
/// before the wait.
template <class T, bool kWhole>
__global__ __launch_bounds__(32 * kMaxStreamWarps) void down_kernel(
    const __grid_constant__ DirectParams p) {
  const int top_k = p.routing.top_k;
  const int token = blockIdx.x % p.num_tokens;
  const int first_column = blockIdx.x / p.num_tokens * kSlabRows;
  const int lane = threadIdx.x % 32;
  __threadfence();  // In place of the wait, this drops what the L1 holds from earlier kernels.
  // Lane c holds the expert and the weight of choice c.
  int lane_expert = 0;
  float lane_weight = p.weights.of_shared<T>(token);
  if (p.logits.data) {
    int id = 0;
    float weight = 0;
    Router<T>(p, token).choose(id, weight);
    if (lane < top_k) lane_expert = p.routing.local(id), lane_weight = weight;
  } else if (lane < top_k) {
    lane_expert = p.routing.expert(token, lane);
    lane_weight = p.weights.of_slot<T>(token, lane);
  }
  const int slabs_per_choice = ceil_div(p.routed.width, kSlabDepth);
  const int slabs = top_k * slabs_per_choice + ceil_div(p.shared.width, kSlabDepth);
  const T* activations = static_cast<const T*>(p.activations) + token * p.activations_per_token();

  float4 sums[1] = {};
#pragma unroll 1
  for (int index = threadIdx.x / 32; index < slabs; index += blockDim.x / 32) {
    const int choice = least(index / slabs_per_choice, top_k);
    const int expert = shuffle(lane_expert, choice);
    if (expert < 0) continue;
    const Experts& experts = choice < top_k ? p.routed : p.shared;
    const auto weight_row = [&](int row) {
      return static_cast<const T*>(experts.w2) + expert * experts.w2_expert_stride +
             least(first_column + row, p.hidden_size - 1) * experts.w2_row_stride;
    };
    const Slab<T, kWhole> slab(weight_row(stream_row()), weight_row(stream_row() + 8),
                               (index - choice * slabs_per_choice) * kSlabDepth, experts.width);
    await_predecessor();
    float4 part = {};
    slab.multiply(part, activations + choice * p.routed.width);
    const float weight = shuffle(lane_weight, choice);
    sums[0].x += weight * part.x;
    sums[0].z += weight * part.z;
  }
  await_predecessor();  // For a warp that had no slab.
  sum_over_warps(sums, [&](int, float4 total) {
    // All eight tokens of the MMA are the same one, so every lane has its rows' sums.
    const int column = first_column + stream_row() + lane % 4 * 8;
    if (lane % 4 < 2 && column < p.hidden_size) {
      p.out.row<T>(token)[column] = narrow<T>(lane % 4 == 0 ? total.x : total.z);
    }
  });
}

}  // namespace

void moe_direct_sm80(const DirectParams& p, const Launch& launch) {
  const int64_t tokens = p.num_tokens;
  const int widest = greatest(p.routed.width, p.shared.width);
  const bool whole = (p.hidden_size | p.routed.width | p.shared.width) % kSlabDepth == 0;
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    launch_grid(
        whole ? up_kernel<T, true> : up_kernel<T, false>,
        stream_grid(launch.device, tokens * choices_per_token(p) * widest / 8, p.hidden_size),
        launch, p);
    launch_grid(whole ? down_kernel<T, true> : down_kernel<T, false>,
                stream_grid(launch.device, tokens * ceil_div(p.hidden_size, kSlabRows),
                            p.activations_per_token()),
                launch, p);
  });
}

}  // namespace opforge
