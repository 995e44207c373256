// norm_linear for one token: a GEMV with the residual add and RMSNorm as its prologue. Every CTA
// normalises the token for itself while its weights are on their way.
//
//   Tile      16 weight rows; each warp has 256 of K, and normalises just those; swap-AB mma.sync
//   Pipeline  None: all of a CTA's weights are in flight at once, in registers
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/norm_prologue.cuh"
#include "ops/gemm/gemv/tuning.h"
#include "ops/gemm/gemv/warp_tile.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kThreads = 32 * kMaxGemvWarps;
static_assert(NormLinearParams::kWidest == kMaxGemvWarps * kWarpTileK);

struct GemvParams : NormLinearParams {
  Prefetch prefetch;
};

template <class T, Format kFormat, bool kWhole>
__global__ __launch_bounds__(kThreads, kFormat == Format::plain ? 1 : 2) void norm_linear_kernel(
    const __grid_constant__ GemvParams p) {
  __shared__ Vector<T, 8> token[kThreads], residuals[kThreads], norm_weights[kThreads];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int column = blockIdx.x * kWarpTileRows + fragment_row();
  const WeightRow low = paired_weights<T, kFormat>(p, 0, column, 8, false);
  const WeightRow high = paired_weights<T, kFormat>(p, 0, column, 8, true);
  const bool is_inside = kWhole || 8 * threadIdx.x < p.k;
  const int channel = is_inside ? 8 * threadIdx.x : 0;
  const T* x = p.x.row<T>(0, 0) + channel;
  const T* residual_row = p.residual.data ? p.residual.row<T>(0) + channel : x;
  const T* norm_weight = static_cast<const T*>(p.norm_weight.data) + channel;
  if (p.prefetch.triggers_first) pdl_launch_dependents();
  prefetch_rows(low, high, p.prefetch);
  if (blockIdx.x < p.prefetch.ctas && lane % 8 == 0) prefetch_line(norm_weight);

  // The compiler sinks the warp tile's loads as far as it can. It cannot take them past a barrier,
  // nor bring the norm up past one if the token comes through shared memory.
  const auto load_token = [&] {
    pdl_wait_and_launch();
    copy_async(&token[threadIdx.x], x, true);
    copy_async(&residuals[threadIdx.x], residual_row, p.residual.data != nullptr);
    copy_async(&norm_weights[threadIdx.x], norm_weight, true);
  };
  // Later CTAs find the wait over, and their token should not queue behind the weights.
  const bool is_early = p.prefetch.loads_early && blockIdx.x < p.prefetch.ctas;
  if (!is_early) load_token();
  const WarpTile<T, kFormat, kWhole> warp_tile(p.weight, low, high, warp * kWarpTileK, p.k,
                                               p.prefetch.loads_early);
  if (is_early) load_token();
  __syncthreads();
  await_all_copies();

  normalize_token(p, token[threadIdx.x].values, is_inside, token[threadIdx.x],
                  residuals[threadIdx.x], norm_weights[threadIdx.x]);

  float4 acc[1] = {};
  const T* const tokens[1] = {token[0].values};
  warp_tile.multiply(acc, tokens);
  sum_over_warps(acc, [&](int, float4 total) {
    if (lane % 4 == 0) write_pair(p, p.out.row<T>(0, 0), column, 8, total.x, total.z);
  });
}

}  // namespace

void norm_linear_sm80(const NormLinearParams& p, const Launch& launch) {
  const auto threads = static_cast<unsigned>(32 * ceil_div(p.k, kWarpTileK));
  const GemvParams params{p, plan_prefetch(p, launch, threads / 32)};
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    Formats::dispatch(p.weight.format, [&](auto format) {
      launch_grid(p.k % kWarpTileK == 0 ? norm_linear_kernel<T, format, true>
                                        : norm_linear_kernel<T, format, false>,
                  {ceil_div(p.n, kWarpTileRows), threads, sizeof(float4) * threads}, launch,
                  params);
    });
  });
}

}  // namespace opforge
