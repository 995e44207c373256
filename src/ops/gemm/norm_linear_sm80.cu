// norm_linear for a few tokens, in one launch. Every block normalises the tokens for itself while
// its weights are on their way. A warp has one slab, and normalises just the columns that it needs.
#include "arch/sm80/stream.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/tuning.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

static_assert(NormLinearParams::kWidest == kMaxStreamWarps * kSlabDepth);

struct StreamParams : NormLinearParams {
  int prefetch_bytes;  ///< Of each weight row.
};

template <class T, int kRows, bool kWhole>
__global__ __launch_bounds__(32 * kMaxStreamWarps,
                             1) void norm_linear_kernel(const __grid_constant__ StreamParams p) {
  // The padding keeps the rows in different banks.
  __shared__ Pack<T, 8> tokens[kRows][32 * kMaxStreamWarps + 4];
  __shared__ float partials[kRows][kMaxStreamWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int column = blockIdx.x * kSlabRows + stream_row();
  const T* low = paired_weights<T>(p, 0, column, 8, false);
  const T* high = paired_weights<T>(p, 0, column, 8, true);
  const bool is_inside = kWhole || 8 * threadIdx.x < p.k;
  const int channel = is_inside ? 8 * threadIdx.x : 0;
  prefetch_rows(low, high, p.prefetch_bytes);
  prefetch_line(static_cast<const char*>(p.norm_weight.data) +
                channel * (p.norm_weight.is_float ? 4 : 2));
  await_predecessor();

  Pack<T, 8> sums[kRows], addends[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = least(r, p.num_rows - 1);
    sums[r] = load<8>(p.x.row<T>(0, row) + channel);
    addends[r] = p.residual.data ? load<8>(p.residual.row<T>(row) + channel) : Pack<T, 8>{};
  }
  const Pack<float, 8> weight = load_floats<8, T>(p.norm_weight, channel);
  const Slab<T, kWhole> slab(low, high, warp * kSlabDepth, p.k);

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Pack<float, 8> values = widen(sums[r]);
    const Pack<float, 8> addend = widen(addends[r]);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += addend[i];
    values = widen(sums[r] = narrow<T>(values));
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
    squares = warp_reduce(is_inside ? squares : 0, Plus{});
    if (lane == 0) partials[r][warp] = squares;
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float part =
        lane % kMaxStreamWarps < blockDim.x / 32 ? partials[r][lane % kMaxStreamWarps] : 0;
    const float scale = rsqrtf(__fdividef(warp_reduce(part, Plus{}, kMaxStreamWarps), p.k) + p.eps);
    Pack<float, 8> values = widen(sums[r]);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = values[i] * scale * (weight[i] + p.weight_offset);
    store_floats(tokens[r][threadIdx.x].values, values);
    if (blockIdx.x > 0 || r >= p.num_rows || !is_inside) continue;
    store_floats(p.normed.row<T>(r) + channel, values);
    store(p.sum.row<T>(r) + channel, sums[r]);
  }
  __syncwarp();

  float4 products[1] = {};
  slab.multiply(products[0], tokens[stream_row() % kRows][0].values);
  sum_over_warps(products, [&](int, float4 total) {
    const RowTile all{0, 0, p.num_rows};
    write_pair(p, output_row<T>(p, all, lane % 4 * 2), column, 8, total.x, total.z);
    write_pair(p, output_row<T>(p, all, lane % 4 * 2 + 1), column, 8, total.y, total.w);
  });
}

}  // namespace

void norm_linear_sm80(const NormLinearParams& p, const Launch& launch) {
  const StreamParams params{p, bytes_to_prefetch(p, launch.device)};
  const auto threads = static_cast<unsigned>(32 * ceil_div(p.k, kSlabDepth));
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, NormLinearParams::kMostRows>(p.num_rows, [&](auto rows) {
      using T = type_of<decltype(type)>;
      launch_grid(p.k % kSlabDepth == 0 ? norm_linear_kernel<T, rows, true>
                                        : norm_linear_kernel<T, rows, false>,
                  {ceil_div(p.n, kSlabRows), threads, sizeof(float4) * threads}, launch, params);
    });
  });
}

}  // namespace opforge
