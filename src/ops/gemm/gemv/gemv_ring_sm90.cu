// linear for up to 8 tokens and norm_linear for one, where the weights are constant. A CTA is
// persistent, so it reads or normalises the tokens once, and it starts with a full ring.
//
//   Tile      16 weight rows by 8 tokens; per warp and step, 256 of K; swap-AB mma.sync
//   Pipeline  Up to eight cp.async stages of 4 KB for each warp
#include "ops/gemm/gemv/norm_prologue.cuh"
#include "ops/gemm/gemv/ring.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

template <class T, Format kFormat>
__global__ __maxnreg__(80) void ring_kernel(const __grid_constant__ RingGemvParams p) {
  const int runs = ceil_div(p.n, kWarpTileRows), tiles = p.k / kWarpTileK;
  RingCta<T> cta(p.ring);
  auto ring = make_ring<T, kFormat>(p.ring, runs, tiles, [&](int run, int index) {
    const int first = run * kWarpTileRows;
    return WeightTile{p.weight, 0, first, first + 8, p.n - 1, index * kWarpTileK};
  });
  const int channel = 8 * threadIdx.x;
  const T* norm_weight = static_cast<const T*>(p.norm_weight.data);
  const Vector<T, 8> factors = norm_weight ? load<8>(norm_weight + channel) : Vector<T, 8>{};
  if (p.bias.data && threadIdx.x == 0) prefetch_line(p.bias.address<T>(blockIdx.x * kWarpTileRows));
  if (p.ring.triggers_first) pdl_launch_dependents();
  ring.fill(runs);
  if (ring.has_asked_for_all()) pdl_launch_dependents();
  pdl_wait();

  if (norm_weight) {
    const T* residual = static_cast<const T*>(p.residual.data);
    normalize_token(p, cta.token(0) + channel, true, load<8>(p.x.row<T>(0, 0) + channel),
                    residual ? load<8>(residual + channel) : Vector<T, 8>{}, factors);
  } else {
    cta.load_tokens(p.num_rows, p.k, [&](int index) { return p.x.row<T>(0, index); });
    await_all_copies();
    __syncthreads();
  }
  const T* x = cta.own_token(p.num_rows);
#pragma unroll 1
  for (int run = blockIdx.x; run < runs; run += gridDim.x) {
    float4 acc = {};
#pragma unroll 1
    for (int index = threadIdx.x / 32; index < tiles; index += p.ring.warps)
      ring.multiply(acc, x + index * kWarpTileK);
    cta.sum(acc, [&](float4 total) {
      write_fragment<T>(p, {0, 0, p.num_rows}, 0, run * kWarpTileRows + fragment_row(), total);
    });
  }
}

}  // namespace

void gemv_ring_sm90(const RingGemvParams& p, const Launch& launch) {
  dispatch_ring(p.dtype, p.weight.format, [&](auto type, auto format) {
    launch_ring(ring_kernel<type_of<decltype(type)>, format>, p.ring, launch, p);
  });
}

}  // namespace opforge
