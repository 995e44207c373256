// The bookkeeping around a grouped product.
#include <cub/block/block_scan.cuh>

#include "arch/simt/pack.cuh"
#include "ops/gemm/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 256;

/// One block. Counts are clamped so that no tile reaches past the last row.
__global__ __launch_bounds__(kThreads) void list_tiles_kernel(
    const OPFORGE_GRID_CONSTANT GemmParams p) {
  using RowScan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using TileScan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ RowScan::TempStorage row_scratch;
  __shared__ TileScan::TempStorage tile_scratch;
  const int64_t limit = p.num_rows;
  await_predecessor();

  TileTotals totals{0, 0};
  for (int32_t group = threadIdx.x; group < round_up(p.num_groups, kThreads); group += kThreads) {
    const int64_t wanted =
        group < p.num_groups ? least(greatest<int64_t>(p.counts(group), 0), limit) : 0;
    int64_t rows_before, rows;
    RowScan(row_scratch).ExclusiveSum(wanted, rows_before, rows);
    const auto begin = static_cast<int32_t>(least(totals.rows + rows_before, limit));
    const auto count = static_cast<int32_t>(least(wanted, limit - begin));

    const int32_t own_tiles = ceil_div(count, p.tile_rows);
    int32_t tiles_before, tiles;
    TileScan(tile_scratch).ExclusiveSum(own_tiles, tiles_before, tiles);
    for (int32_t i = 0; i < own_tiles; ++i) {
      p.tiles[totals.tiles + tiles_before + i] = split_group(group, begin, count, p.tile_rows, i);
    }
    totals = {totals.tiles + tiles, static_cast<int32_t>(least(totals.rows + rows, limit))};
    __syncthreads();
  }
  for (int32_t i = totals.tiles + threadIdx.x; i < p.max_tiles; i += kThreads) p.tiles[i] = {};
  if (threadIdx.x == 0) *p.totals = totals;
}

struct ClearReached {
  static constexpr int kPack = 1;
  uint8_t* reached;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t) const { reached[row] = 0; }
};

struct MarkReached {
  static constexpr int kPack = 1;
  ZeroUnreachedParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t) const {
    const int32_t to =
        row < p.gemm.totals->rows ? p.gemm.destination(static_cast<int32_t>(row)) : -1;
    if (to >= 0) p.reached[to] = 1;
  }
};

/// A warp for each row, since nearly all rows are left alone.
template <class T>
struct ZeroRow {
  static constexpr int kPack = 1;
  ZeroUnreachedParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t lane) const {
    if (p.gemm.scatter.present ? p.reached[row] : row < p.gemm.totals->rows) return;
    for (int64_t i = lane; i < p.gemm.n; i += kWarpSize) p.gemm.out.row<T>(0, row)[i] = T{};
  }
};

}  // namespace

void list_tiles_simt(const GemmParams& p, const Launch& launch) {
  launch_grid(list_tiles_kernel, {1, kThreads}, launch, p);
}

void zero_unreached_simt(const ZeroUnreachedParams& p, const Launch& launch) {
  if (p.gemm.scatter.present) {
    map_packs(launch, p.gemm.num_rows, 1, ClearReached{p.reached});
    map_packs(launch, p.gemm.num_rows, 1, MarkReached{p});
  }
  dispatch_float(p.gemm.dtype, [&](auto type) {
    map_packs(launch, p.gemm.num_rows, kWarpSize, ZeroRow<type_of<decltype(type)>>{p});
  });
}

}  // namespace opforge
