// fused_feed_forward for up to 16 tokens, as one persistent kernel with a CTA on each SM. Its steps
// are GEMVs, each of which needs all results of the one before. Only the routed experts' addresses
// depend on any result, so the producers run ahead through the steps, and the memory stays busy
// while the CTAs wait for each other. Every CTA routes for itself.
//
//   Tile      16 weight rows by all tokens, dealt to the CTAs in turn; swap-AB mma.sync
//   Pipeline  One ring of 8 KB boxes. Two warps fill it by TMA, eight multiply a box each, and four
//             add up the products
#include "arch/simt/launch.cuh"
#include "ops/feed_forward/finisher.cuh"
#include "ops/feed_forward/multiplier.cuh"
#include "ops/feed_forward/producer.cuh"

namespace opforge::feed_forward {
namespace {

using namespace simt;

/// The registers leave room for a mixer's CTAs, which so run beside this kernel's first loads.
template <int kTiles>
__global__ __maxnreg__(64) void persistent_kernel(const __grid_constant__ KernelParams p) {
  const int warp = shuffle(threadIdx.x / 32, 0);
  if (threadIdx.x == 32) shared().weights.init(1 + 32, 1);
  if (threadIdx.x == 64) shared().products.init(1, Finisher<kTiles>::warps(p));
  if (threadIdx.x < kSteps) Barrier::init(&shared().has_input[threadIdx.x], 1);
  if (threadIdx.x < kFinishers) Barrier::init(&shared().gathered[threadIdx.x], 1);
  cutlass::arch::fence_barrier_init();
  shared().routes.init();
  __syncthreads();
  if (warp < kFinishers) {
    Finisher<kTiles>(p).run();
  } else if (warp < kFinishers + kProducers) {
    Producer(p, warp - kFinishers).run();
  } else {
    Multiplier<kTiles>(p, warp - kFinishers - kProducers).run();
  }
}

struct ResetParams {
  uint4* words;
  int count;
};

/// Marks all exchanges as unwritten.
__global__ void reset_kernel(const WithTrigger<ResetParams> p) {
  pdl_wait_and_launch(p.triggers_first);
  constexpr uint32_t kPair = kUnwritten * 0x10001;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.count; i += gridDim.x * blockDim.x)
    p.words[i] = {kPair, kPair, kPair, kPair};
}

/// A box lands as [atom][gate or up][row][128 bytes].
CUtensorMap map_of(const Matrix& m) {
  const int halves = m.gated ? 2 : 1, rows = m.rows / halves, packing = packing_of(m.format);
  return sm90::make_tensor_map(m.data, {{kAtomBytes / 2, 1, kAtomBytes / 2},
                                        {rows, m.row_stride / packing, kUnitRows / halves},
                                        {halves, rows * m.row_stride / packing, halves},
                                        {m.atoms, kAtomBytes / 2, kBoxAtoms},
                                        {m.experts, m.group_stride / packing, 1}});
}

}  // namespace

void persistent_sm90(const Params& p, const Launch& launch) {
  KernelParams params{p, {}, launch.constant_weights};
  for (int role = 0; role < kRoles; ++role) {
    if (p.matrices[role].k > 0) params.maps[role] = map_of(p.matrices[role]);
  }
  const ResetParams reset{reinterpret_cast<uint4*>(p.inputs[kFirstSum].data),
                          p.workspace_bytes / 16};
  launch_grid(reset_kernel, {ceil_div(reset.count, 128), 32}, launch, with_trigger(reset, launch));
  Grid grid{launch.device.num_units, 32u * (kFinishers + kProducers + kMultipliers),
            static_cast<size_t>(p.shared.bytes)};
  grid.most_shared_bytes = launch.device.shared_bytes;
  grid.is_cooperative = true;
  launch_grid(p.num_tokens <= 8 ? persistent_kernel<1> : persistent_kernel<2>, grid, launch,
              params);
}

}  // namespace opforge::feed_forward
