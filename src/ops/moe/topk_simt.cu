// The router, with a warp per token: scores, the best groups if there are any, and then top-k by
// repeated argmax.
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "core/online_softmax.h"
#include "ops/moe/scoring.h"
#include "ops/moe/upcoming.cuh"

namespace opforge {
namespace {

using namespace simt;

/// Of value(i) for i in [0, count), where each lane takes every kWarpSize-th.
template <class F>
OPFORGE_DEVICE OnlineSoftmax softmax_of(int count, F value) {
  OnlineSoftmax state;
  for (int i = threadIdx.x; i < count; i += kWarpSize) state.max = fmaxf(state.max, value(i));
  state.max = warp_reduce(state.max, Larger{});
  for (int i = threadIdx.x; i < count; i += kWarpSize) state.sum += expf(value(i) - state.origin());
  state.sum = warp_reduce(state.sum, Plus{});
  return state;
}

OPFORGE_DEVICE void drop_losing_groups(const TopkParams& p, uint32_t* keys, uint32_t* group_keys) {
  const int size = p.num_experts / p.num_groups;
  __syncthreads();
  for (int group = threadIdx.x; group < p.num_groups; group += kWarpSize) {
    group_keys[group] = group_key(keys + group * size, size, p.bias.data != nullptr);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < p.num_experts; expert += kWarpSize) {
    if (group_rank(group_keys, p.num_groups, expert / size) >= p.top_groups) keys[expert] = 0;
  }
}

/// A warp per token. Each lane owns every kWarpSize-th expert, and every kWarpSize-th choice.
template <class T>
__global__ void topk_kernel(const OPFORGE_GRID_CONSTANT WithTrigger<TopkParams> p) {
  uint32_t* keys = dynamic_shared<uint32_t>() + threadIdx.y * (p.num_experts + p.num_groups);
  const int lane = threadIdx.x;
  // A warp past the last token repeats it, to take part in the barriers.
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t token = least(wanted, p.num_tokens - 1);
  const T* row = p.logits.row<T>(token);
  const auto logit = [&](int expert) { return tame(as_float(row[expert])); };
  prefetch_upcoming(p.upcoming);
  pdl_wait_and_launch(p.triggers_first);

  // What divides a score: 1 for a sigmoid, and the sum over all experts for a softmax.
  OnlineSoftmax state{0, 1};
  if (!p.is_sigmoid && (p.bias.data || !p.renormalize)) state = softmax_of(p.num_experts, logit);
  if (p.bias.data) {
    for (int expert = lane; expert < p.num_experts; expert += kWarpSize) {
      const float x = logit(expert);
      const float score =
          p.is_sigmoid ? 1 / (1 + expf(-x)) : expf(x - state.origin()) * state.normalizer();
      keys[expert] = key_of(score + p.bias.at<T>(expert));
    }
  } else {
    // Logits order as their scores do, and no rounding makes them tie.
#pragma unroll 8
    for (int expert = lane; expert < p.num_experts; expert += kWarpSize) {
      keys[expert] = key_of(as_float(row[expert]));
    }
  }
  if (p.top_groups < p.num_groups) drop_losing_groups(p, keys, keys + p.num_experts);
  if (wanted != token) return;

  int32_t* ids = p.ids.row<int32_t>(token);
  int first_choice = 0;
  for (int k = 0; k < p.top_k; ++k) {
    uint32_t best = 0;
    uint32_t best_expert = 0;
#pragma unroll 8
    for (int expert = lane; expert < p.num_experts; expert += kWarpSize) {
      const uint32_t key = keys[expert];
      if (key > best) best = key, best_expert = expert;
    }
    const bool leads = best == warp_max(best);
    const int winner = ~warp_max(leads ? ~best_expert : 0);
    if (winner % kWarpSize == lane) keys[winner] = 0;
    if (k % kWarpSize == lane) ids[k] = winner;
    if (k == lane) first_choice = winner;
  }

  const auto chosen = [&](int k) {
    return log_score(logit(k < kWarpSize ? first_choice : ids[k]), p.is_sigmoid);
  };
  if (p.renormalize) state = softmax_of(p.top_k, chosen);
  for (int k = lane; k < p.top_k; k += kWarpSize) {
    p.weights.row<float>(token)[k] =
        expf(chosen(k) - state.origin()) * state.normalizer() * p.scale;
  }
}

}  // namespace

void topk_simt(const TopkParams& p, const Launch& launch) {
  const size_t bytes_per_token = sizeof(uint32_t) * (p.num_experts + p.num_groups);
  const auto tokens = static_cast<unsigned>(least<size_t>(48 * 1024 / bytes_per_token, 4));
  const int64_t ctas = greatest<int64_t>(ceil_div(p.num_tokens, tokens),
                                         p.upcoming.pieces > 0 ? Upcoming::kCtas : 0);
  dispatch_float(p.dtype, [&](auto type) {
    launch_grid(topk_kernel<type_of<decltype(type)>>,
                {ctas, dim3(kWarpSize, tokens), tokens * bytes_per_token}, launch,
                with_trigger(p, launch));
  });
}

}  // namespace opforge
