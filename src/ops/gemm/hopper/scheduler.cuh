// The Hopper GEMM's persistent tile scheduler. Tiles go in raster groups of a few row tiles, which
// pass over all weights together, so that both operands stay in the L2.
#pragma once

#include "ops/gemm/hopper/tiling.cuh"

namespace opforge::sm90 {

/// The part of every row that this CTA multiplies.
struct KRange {
  int begin, end;

  OPFORGE_DEVICE explicit KRange(const HopperParams& p)
      : begin(p.split_k > 1 ? cute::block_rank_in_cluster() * p.part_length : 0),
        end(least(begin + p.part_length, p.length)) {}
};

struct Work {
  RowTile tile;
  int column;  ///< The first of the output.
};

/// Deals tiles to the clusters in turn, reading each one ahead.
class TileScheduler {
 public:
  OPFORGE_DEVICE explicit TileScheduler(const HopperParams& p)
      : p_(p),
        row_tiles_(p.num_tiles()),
        index_(cute::cluster_id_in_grid().x),
        work_(find()),
        ahead_(find()) {}

  OPFORGE_DEVICE bool has_work() const { return simt::shuffle(work_.tile.rows, 0) > 0; }
  OPFORGE_DEVICE const Work& work() const { return work_; }
  /// The next work. Past the end it has no rows, and is of the first group.
  OPFORGE_DEVICE const Work& ahead() const { return ahead_; }
  OPFORGE_DEVICE void advance() { work_ = ahead_, ahead_ = find(); }

 private:
  OPFORGE_DEVICE Work find() {
    const int index = index_;
    index_ += cute::cluster_grid_dims().x;
    if (index >= row_tiles_ * p_.across) return {};
    const int first = p_.raster_tiles.divide(index) * p_.raster_group;
    const unsigned height = least(p_.raster_group, row_tiles_ - first),
                   within = index - first * p_.across;
    const int down = first + within % height, rank = blockIdx.x & (p_.cluster - 1);
    const int column = (within / height * p_.cluster + rank) * p_.columns;
    // threadIdx.y is zero. Without it the tile would go to uniform registers at once, and stall.
    if (p_.tiles) return {p_.tiles[down + threadIdx.y], column};
    // TMA is slow on rows that do not exist, so the last tile repeats some of its neighbour's.
    const RowTile tile = p_.tile(down);
    if (tile.begin == 0) return {tile, column};
    return {{tile.group, least(tile.begin, p_.num_rows - p_.tile_rows), p_.tile_rows}, column};
  }

  const HopperParams& p_;
  int row_tiles_, index_;
  Work work_, ahead_;
};

}  // namespace opforge::sm90
