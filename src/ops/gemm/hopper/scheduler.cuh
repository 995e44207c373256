// The Hopper GEMM's persistent tile scheduler. Tiles go in raster groups of a few row tiles, which
// pass over all weights together, so that both operands stay in the L2.
//
// Equal tiles are dealt to the clusters in turn. Those of groups differ in length, so that CTAs
// which share an operand would drift apart until the L2 had lost it. There a cluster draws a
// *ticket* for each tile instead, as in CUTLASS's dynamic persistent scheduler.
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

/// By every warp that takes part.
class TileScheduler {
 public:
  /// The lanes each find one of the coming tiles, so that divisions and loads seldom stand between
  /// two mainloops.
  OPFORGE_DEVICE TileScheduler(const HopperParams& p, WorkQueue& queue)
      : p_(p),
        queue_(queue),
        row_tiles_(simt::shuffle(p.num_tiles(), 0) >> p.hopper.shares_weights),
        found_(find_in_turn()) {}

  OPFORGE_DEVICE bool has_work() const { return work().tile.rows > 0; }
  OPFORGE_DEVICE Work work() const { return of_lane(0); }
  /// The next work. Past the end it has no rows, but lies within the weights.
  OPFORGE_DEVICE Work ahead() const { return p_.tickets ? queue_.read(turn_) : of_lane(1); }

  OPFORGE_DEVICE void advance() {
    ++turn_;
    if (p_.tickets) {
      found_ = queue_.read(turn_ - 1);
    } else if (turn_ % 16 != 0) {
      found_ = of_lane(threadIdx.x + 1);
    } else {
      found_ = find_in_turn();
    }
  }

  /// By the producer, at each stage. The later the ticket, the closer together tiles begin.
  OPFORGE_DEVICE void draw_ticket(int k) {
    if (k == p_.ticket_k && deals() && threadIdx.x == 0) ticket_ = atomicAdd(p_.tickets, 1);
  }

  /// The producer's advance(). Its first warp tells all others of the cluster.
  OPFORGE_DEVICE void deal_and_advance() {
    if (deals() && warp_index() == 0) {
      const int index = cute::cluster_grid_dims().x + simt::shuffle(ticket_, 0);
      const int rank = threadIdx.x & (p_.cluster - 1);
      const Work work = find(index, rank);
      if (threadIdx.x < p_.cluster) queue_.write(turn_, rank, work);
      __syncwarp();
    }
    advance();
  }

 private:
  OPFORGE_DEVICE int rank() const { return blockIdx.x & (p_.cluster - 1); }
  OPFORGE_DEVICE bool deals() const { return p_.tickets && rank() == 0; }

  OPFORGE_DEVICE Work of_lane(int lane) const {
    const auto take = [=](int value) { return simt::shuffle(value, lane); };
    const RowTile& tile = found_.tile;
    return {{take(tile.group), take(tile.begin), take(tile.rows)}, take(found_.column)};
  }

  OPFORGE_DEVICE Work find_in_turn() const {
    return find(
        cute::cluster_id_in_grid().x + (turn_ + threadIdx.x % 32) * cute::cluster_grid_dims().x,
        rank());
  }

  /// Lanes take no branches of their own, or the compiler would keep nothing in uniform registers.
  OPFORGE_DEVICE Work find(int wanted, int rank) const {
    const int count = row_tiles_ * p_.across;
    if (count == 0) return {};
    const int index = least(wanted, count - 1);
    const int first = p_.raster_tiles.divide(index) * p_.raster_group;
    const unsigned height = least(p_.raster_group, row_tiles_ - first),
                   within = index - first * p_.across;
    const bool is_tall = p_.hopper.shares_weights;
    const int down = ((first + within % height) << is_tall) + (is_tall ? rank : 0);
    RowTile tile = p_.tile(down);
    // TMA is slow on rows that do not exist, so the last tile repeats some of its neighbour's.
    if (!p_.tiles && p_.num_rows > p_.tile_rows)
      tile = {tile.group, least(tile.begin, p_.num_rows - p_.tile_rows), p_.tile_rows};
    tile.rows *= wanted < count;
    const int column =
        (is_tall ? within / height : within / height * p_.cluster + rank) * p_.columns;
    return {tile, least(column, p_.last_column)};
  }

  const HopperParams& p_;
  WorkQueue& queue_;
  int row_tiles_, ticket_ = 0;
  unsigned turn_ = 0;
  Work found_;
};

}  // namespace opforge::sm90
