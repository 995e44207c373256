// The routers of topk.cuh and router.cuh, with a warp per token.
#include "ops/moe/router.cuh"
#include "ops/moe/topk.cuh"
#include "ops/moe/upcoming.cuh"

namespace opforge {
namespace {

using namespace simt;

template <class T>
__global__ void topk_kernel(const OPFORGE_GRID_CONSTANT WithTrigger<TopkParams> p) {
  uint32_t* keys = dynamic_shared<uint32_t>() + threadIdx.y * (p.num_experts + p.num_groups);
  // A warp past the last token repeats it, to take part in the barriers.
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  prefetch_upcoming(p.upcoming);
  pdl_wait_and_launch(p.triggers_first);
  Topk<T> topk(p, least(token, p.num_tokens - 1), keys, [] { __syncthreads(); });
  if (token < p.num_tokens) topk.write();
}

template <class T, int kPerLane>
__global__ void router_kernel(const OPFORGE_GRID_CONSTANT WithTrigger<TopkParams> p) {
  const int token = blockIdx.x * blockDim.y + threadIdx.y;
  prefetch_upcoming(p.upcoming);
  pdl_wait_and_launch(p.triggers_first);
  if (token >= p.num_tokens) return;
  Router<T, kPerLane> router(p, token);
  router.choose(p.top_k - 1);
  router.write();
}

template <class T>
auto kernel_for(const TopkParams& p) {
  constexpr int kMost = TopkParams::kMostInRegisters;
  if constexpr (kIsNvidia && sizeof(T) == 2) {
    if (p.is_plain_softmax() && p.top_k <= 32 && p.num_experts <= kMost &&
        p.num_tokens < kMaxLength)
      return p.num_experts <= kMost / 2 ? router_kernel<T, kMost / 64>
                                        : router_kernel<T, kMost / 32>;
  }
  return topk_kernel<T>;
}

}  // namespace

void topk_simt(const TopkParams& p, const Launch& launch) {
  const size_t bytes_per_token = sizeof(uint32_t) * (p.num_experts + p.num_groups);
  const auto tokens = static_cast<unsigned>(least<size_t>(48 * 1024 / bytes_per_token, 4));
  const int64_t ctas = greatest<int64_t>(ceil_div(p.num_tokens, tokens),
                                         p.upcoming.pieces > 0 ? Upcoming::kCtas : 0);
  dispatch_float(p.dtype, [&](auto type) {
    launch_grid(kernel_for<type_of<decltype(type)>>(p),
                {ctas, dim3(kWarpSize, tokens), tokens * bytes_per_token}, launch,
                with_trigger(p, launch));
  });
}

}  // namespace opforge
