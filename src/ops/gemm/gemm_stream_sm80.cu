// The product for few tokens: a block streams 16 weight rows, its warps sharing their length.
#include "arch/sm80/stream.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/tuning.h"

namespace opforge {
int knob(const char*, int); //TUNE
namespace {

using namespace simt;
using namespace sm80;

struct StreamParams : GemmParams {
  int prefetch_bytes;  ///< Of each weight row, while the preceding kernel finishes.
};

/// For tiles of 8 * kEights rows.
template <class T, int kEights>
__global__ __launch_bounds__(32 * kMaxStreamWarps, kEights == 1 ? 2 : 1) void stream_kernel(
    const __grid_constant__ StreamParams p) {
  const BlockPlace place = place_block(p, kSlabRows);
  if (p.prefetch_bytes > 0 && threadIdx.x < kSlabRows) {
    prefetch_early(paired_weights<T>(p, p.tile(place.tile).group, place.column + threadIdx.x % 8, 8,
                                     threadIdx.x >= 8),
                   p.prefetch_bytes);
  }
  await_predecessor();
  const RowTile tile = p.tile(place.tile);
  if (tile.rows == 0) return;

  const int column = place.column + stream_row();
  const T* low = paired_weights<T>(p, tile.group, column, 8, false);
  const T* high = paired_weights<T>(p, tile.group, column, 8, true);
  const T* tokens[kEights];
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    const int r = 8 * i + stream_row();
    tokens[i] = r < tile.rows ? input_row<T>(p, tile, r) : nullptr;
  }

  float4 sums[kEights] = {};
  for (int k = threadIdx.x / 32 * kSlabDepth; k < p.k; k += blockDim.x / 32 * kSlabDepth) {
    const Slab<T> slab(low, high, k, p.k);
#pragma unroll
    for (int i = 0; i < kEights; ++i) slab.multiply(sums[i], tokens[i]);
  }
  sum_over_warps(sums, [&](int i, float4 total) {
    const int r = 8 * i + threadIdx.x % 4 * 2;
    T* even = output_row<T>(p, tile, r);
    T* odd = output_row<T>(p, tile, r + 1);
    write_pair(p, even, column, 8, total.x, total.z);
    write_pair(p, odd, column, 8, total.y, total.w);
  });
}

}  // namespace

void gemm_stream_sm80(const GemmParams& p, const Launch& launch) {
  const int64_t blocks = count_blocks(p, kSlabRows);
  const int warps = stream_warps(blocks, p.k, launch.device);
  // Which weights a grouped block needs is not known until the preceding kernel has finished.
  const StreamParams params{p, p.grouped() ? 0 : least(p.k * 2, warps * knob("K_PF", 512))};
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2, 4>(p.tile_rows / 8, [&](auto eights) {
      launch_grid(stream_kernel<type_of<decltype(type)>, eights>,
                  {blocks, dim3(32 * warps), exchange_bytes(warps, eights)}, launch, params);
    });
  });
}

}  // namespace opforge
