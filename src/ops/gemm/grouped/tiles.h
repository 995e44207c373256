// How the rows of a GEMM are cut into tiles. For groups, a kernel lists them on the device.
#pragma once

#include "core/common.h"

namespace opforge {

/// Consecutive rows that meet one group's weights. Kernels work tile by tile.
struct alignas(16) RowTile {
  int32_t group, begin, rows;
};

struct TileTotals {
  int32_t tiles, rows;
  int32_t tickets[2] = {};  ///< Drawn so far by each GEMM that uses the list.
};

/// How the rows of all groups are cut into tiles.
struct Tiles {
  int32_t tile_rows = 0;
  int32_t tile_step = 16;  ///< What the kernel pads a tile's rows to a multiple of.
  int32_t max_tiles = 0;
  RowTile* tiles = nullptr;  ///< With counts: max_tiles entries, the unused ones empty.
  TileTotals* totals = nullptr;
};

/// Tile `index` of a group with `count` rows from `begin`. A group's tiles are about equal.
OPFORGE_INLINE RowTile split_group(const Tiles& t, int32_t group, int32_t begin, int32_t count,
                                   int32_t index) {
  const int32_t even = ceil_div(count, ceil_div(count, t.tile_rows));
  const int32_t size = least(round_up(even, t.tile_step), t.tile_rows);
  return {group, begin + index * size, least(size, count - index * size)};
}

}  // namespace opforge
