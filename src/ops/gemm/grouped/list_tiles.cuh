#pragma once

#include <cub/block/block_scan.cuh>

#include "arch/simt/vendor.cuh"
#include "ops/gemm/grouped/tiles.h"

namespace opforge::simt {

/// By one CTA. Counts are clamped so that no tile reaches past `limit` rows.
template <int kThreads, class F>
OPFORGE_DEVICE void list_tiles(const Tiles& p, int num_groups, int64_t limit, F count_of) {
  using RowScan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using TileScan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename RowScan::TempStorage row_scratch;
  __shared__ typename TileScan::TempStorage tile_scratch;

  TileTotals totals{0, 0};
  for (int32_t group = threadIdx.x; group < round_up(num_groups, kThreads); group += kThreads) {
    const int64_t wanted =
        group < num_groups ? least(greatest<int64_t>(count_of(group), 0), limit) : 0;
    int64_t rows_before, rows;
    RowScan(row_scratch).ExclusiveSum(wanted, rows_before, rows);
    const auto begin = static_cast<int32_t>(least(totals.rows + rows_before, limit));
    const auto count = static_cast<int32_t>(least(wanted, limit - begin));

    const int32_t own_tiles = ceil_div(count, p.tile_rows);
    int32_t tiles_before, tiles;
    TileScan(tile_scratch).ExclusiveSum(own_tiles, tiles_before, tiles);
    for (int32_t i = 0; i < own_tiles; ++i) {
      p.tiles[totals.tiles + tiles_before + i] = split_group(p, group, begin, count, i);
    }
    totals = {totals.tiles + tiles, static_cast<int32_t>(least(totals.rows + rows, limit))};
    __syncthreads();
  }
  for (int32_t i = totals.tiles + threadIdx.x; i < p.max_tiles; i += kThreads) p.tiles[i] = {};
  if (threadIdx.x == 0) *p.totals = totals;
}

}  // namespace opforge::simt
