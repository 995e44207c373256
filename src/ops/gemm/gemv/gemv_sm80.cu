// The product for few tokens: a block streams 16 weight rows, its warps sharing their length.
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/tuning.h"
#include "ops/gemm/gemv/warp_tile.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

struct StreamParams : GemmParams {
  Prefetch prefetch;
  int repeats;  ///< Runs of 16 weight rows that a block takes in turn.
};

/// For tiles of 8 * kEights rows.
template <class T, Format kFormat, int kEights, bool kWhole, bool kRepeats>
__global__ __maxnreg__(kEights == 1
                           ? kStreamRegisters<kFormat>
                           : 255) void stream_kernel(const __grid_constant__ StreamParams p) {
  const BlockPlace place = place_block(p, kSlabRows * (kRepeats ? p.repeats : 1));
  RowTile tile = find_tile(p, place.tile);
  if (tile.rows == 0) return await_predecessor();
  const T* tokens[kEights];
#pragma unroll
  for (int i = 0; i < kEights; ++i) tokens[i] = input_row<T>(p, tile, 8 * i + stream_row());

#pragma unroll 1
  for (int column = place.column + stream_row(), left = p.repeats;;) {
    const WeightRow low = paired_weights<T, kFormat>(p, tile.group, column, 8, false);
    const WeightRow high = paired_weights<T, kFormat>(p, tile.group, column, 8, true);
    if (!kRepeats && !p.grouped()) {
      prefetch_rows(low, high, p.prefetch);
      await_predecessor();
    }
    float4 sums[kEights] = {};
#pragma unroll 1
    for (int k = threadIdx.x / 32 * kSlabDepth; k < p.k; k += blockDim.x / 32 * kSlabDepth) {
      const Slab<T, kFormat, kWhole> slab(p.weight, low, high, k, p.k);
      await_predecessor();  // With awaits_only_x, for the first time.
      slab.multiply(sums, tokens);
    }
    // Or the compiler keeps what it works out from the tile in registers, which the slab needs.
    if (kRepeats) asm volatile("" : "+r"(tile.group), "+r"(tile.begin), "+r"(tile.rows));
    sum_over_warps(sums,
                   [&](int i, float4 total) { write_sums<T>(p, tile, 8 * i, column, total); });
    if (!kRepeats || --left == 0) return;
    column += columns_of(p, kSlabRows);
    __syncthreads();
  }
}

}  // namespace

void gemm_stream_sm80(const GemmParams& p, const Launch& launch) {
  const StreamParams params{p, plan_prefetch(p, launch.device), stream_repeats(p, launch.device)};
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2, 4>(p.tile_rows / 8, [&](auto eights) {
      using T = type_of<decltype(type)>;
      dispatch_format(p.weight.format, [&](auto format) {
        constexpr int kEights = decltype(eights)::value;
        auto kernel = p.k % kSlabDepth == 0 ? stream_kernel<T, format, kEights, true, false>
                                            : stream_kernel<T, format, kEights, false, false>;
        if (params.repeats > 1) kernel = stream_kernel<T, format, 1, true, true>;
        const int64_t blocks = count_blocks(p, kSlabRows * params.repeats);
        launch_grid(kernel, stream_grid(launch.device, format, blocks, p.k, kEights), launch,
                    params);
      });
    });
  });
}

}  // namespace opforge
