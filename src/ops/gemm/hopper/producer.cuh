// The Hopper GEMM's producer warpgroup, which brings tiles into shared memory.
#pragma once

#include "ops/gemm/hopper/scheduler.cuh"

namespace opforge::sm90 {

/// A tile's TMA loads. The whole warp makes one, and an elected lane uses it. The compiler then
/// knows that all lanes agree, and keeps coordinates in the uniform registers that TMA reads;
/// otherwise starting a stage takes longer than multiplying it.
template <class Tile>
class TileLoader {
 public:
  OPFORGE_DEVICE TileLoader(const HopperParams& p, const Work& work)
      : p_(p),
        column_(work.column),
        row_(work.tile.begin),
        group_(work.tile.group),
        hint_(work.tile.rows <= p.lone_rows ? kReadOnce : kNoCacheHint) {}

  OPFORGE_DEVICE void load_weights(typename Tile::Stage& stage, uint64_t* barrier, int k) const {
    const int group = p_.weight.group_stride ? group_ : 0;
    const auto for_each_atom = [&](auto load) {
#pragma unroll
      for (int atom = 0; atom < Tile::kWeightAtoms; ++atom)
        load(stage.weights[atom], k / Tile::kPacking + atom * kAtomK);
    };
    if constexpr (Tile::kTransposed) {
      for_each_atom([&](auto& to, int from) {
        for (int row = 0; row < Tile::kWeightRows; row += 64) {
          cute::SM90_TMA_LOAD_3D::copy(&p_.weight_map, barrier, hint_, to.chunks[row],
                                       column_ + row, from, group);
        }
      });
    } else if (p_.gated) {
      for_each_atom([&](auto& to, int from) {
        cute::SM90_TMA_LOAD_5D::copy(&p_.weight_map, barrier, hint_, &to, from, 0, 0,
                                     static_cast<unsigned>(column_) / kGateRun, group);
      });
    } else if (Tile::kMayShareWeights && p_.hopper.shares_weights) {
      for_each_atom([&](auto& to, int from) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p_.weight_map, barrier, 0b11, hint_,
                                               to.chunks[own_share()], from, column_ + own_share(),
                                               group);
      });
    } else {
      for_each_atom([&](auto& to, int from) {
        cute::SM90_TMA_LOAD_3D::copy(&p_.weight_map, barrier, hint_, &to, from, column_, group);
      });
    }
  }

  /// Each CTA of a cluster loads its share for all.
  OPFORGE_DEVICE void load_tokens(typename Tile::Stage& stage, uint64_t* barrier, int k) const {
    const int group = p_.x.group_stride ? group_ : 0;
    if (p_.cluster == 1 || (Tile::kMayShareWeights && p_.hopper.shares_weights)) {
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom) {
        cute::SM90_TMA_LOAD_3D::copy(&p_.x_map, barrier, kNoCacheHint, &stage.tokens[atom],
                                     k + atom * kAtomK, row_, group);
      }
      return;
    }
    const int share = own_share();
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p_.x_map, barrier, (1 << p_.cluster) - 1,
                                             kNoCacheHint, stage.tokens[atom].chunks[share],
                                             k + atom * kAtomK, row_ + share, group);
    }
  }

 private:
  OPFORGE_DEVICE int own_share() const { return (blockIdx.x & (p_.cluster - 1)) * p_.share; }

  const HopperParams& p_;
  int column_, row_, group_;
  uint64_t hint_;
};

/// Clusters take the rows in turn.
template <class T, class Tile>
OPFORGE_DEVICE void prefetch_early_weights(const HopperParams& p) {
  const unsigned index = (threadIdx.x * gridDim.x + blockIdx.x) / p.split_k;
  if (p.early.bytes == 0 || index >= p.early.rows) return;
  const unsigned group = index / p.weight_rows(), row = index % p.weight_rows();
  const WeightRow weights = p.weight_row<T, Tile::kFormat>(group, row >> p.gated, row & p.gated);
  const KRange range(p);
  const auto bytes = [](int k) { return 2 * k / Tile::kPacking; };
  simt::prefetch_early(weights.data + bytes(range.begin),
                       least(p.early.bytes, bytes(range.end - range.begin)));
}

/// By the first kLoaders warps, which take the stages in turn.
template <class Tile>
OPFORGE_DEVICE void produce(const HopperParams& p, typename Tile::Shared& shared,
                            TileScheduler& scheduler) {
  const KRange range(p);
  Cursor<Tile::kStages> at;
  for (unsigned count = warp_index(); scheduler.has_work(); scheduler.deal_and_advance()) {
    const TileLoader<Tile> loader(p, scheduler.work());
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += Tile::kTileK, at.advance(p.stages)) {
      scheduler.draw_ticket(k);
      if (count++ % Tile::kLoaders != 0) continue;
      shared.pipeline.await_empty(at);
      if (cute::elect_one_sync()) {
        uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
        loader.load_weights(shared.stage(p, at.stage), barrier, k);
        loader.load_tokens(shared.stage(p, at.stage), barrier, k);
      }
    }
  }
}

/// The thread that gathers each (row, chunk of 16 bytes).
using GatherThreads =
    cute::Layout<cute::Shape<cute::_16, cute::_8>, cute::Stride<cute::_8, cute::_1>>;

/// A tile's tokens, row by row, by a whole warpgroup. Rows past the tile's end keep what they held,
/// which only reaches accumulators that are never stored. One warp per scheduler issues slowly, so
/// each copy has its address ready but for one addition.
template <class Tile>
class TokenGatherer {
  static constexpr int kRowsAtOnce = cute::size<0>(GatherThreads{}),
                       kChunks = cute::size<1>(GatherThreads{});
  static constexpr int kCopies = Tile::kTokens / kRowsAtOnce;

 public:
  OPFORGE_DEVICE TokenGatherer(const HopperParams& p, RowTile tile)
      : p_(p), copies_(ceil_div(tile.rows - first_row(), kRowsAtOnce)) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = tile.begin + least(first_row() + i * kRowsAtOnce, tile.rows - 1);
      rows_[i] = p.gather ? p.gather[row] : row;
    }
#pragma unroll
    for (uint32_t& row : rows_) row = p.slots_per_row.divide(row) * p.row_chunks + chunk();
  }

  OPFORGE_DEVICE void load(typename Tile::Stage& stage, int k) const {
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom) {
      const uint4* x = static_cast<const uint4*>(p_.x.data) + k / 8 + atom * 8;
      const uint32_t to = sm80::shared_address(stage.tokens[atom].at(first_row(), chunk()));
      const bool inside = k + atom * kAtomK + chunk() * 8 < p_.length;
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        sm80::copy_async_if(i < copies_, to + i * kRowsAtOnce * 128, x, rows_[i], inside);
    }
  }

 private:
  static OPFORGE_DEVICE int first_row() { return threadIdx.x / kChunks; }
  static OPFORGE_DEVICE int chunk() { return threadIdx.x % kChunks; }

  const HopperParams& p_;
  int copies_;
  uint32_t rows_[kCopies];  ///< In units of 16 bytes.
};

/// By the whole warpgroup.
template <class Tile>
OPFORGE_DEVICE void produce_gathering(const HopperParams& p, typename Tile::Shared& shared,
                                      TileScheduler& scheduler) {
  const KRange range(p);
  const bool is_first_warp = warp_index() == 0;
  Cursor<Tile::kStages> at;
  for (; scheduler.has_work(); scheduler.deal_and_advance()) {
    const Work work = scheduler.work();
    const TileLoader<Tile> loader(p, work);
    const TokenGatherer<Tile> gatherer(p, work.tile);
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += Tile::kTileK, at.advance(p.stages)) {
      auto& stage = shared.stage(p, at.stage);
      shared.pipeline.await_empty(at);
      if (is_first_warp && cute::elect_one_sync())
        loader.load_weights(stage, shared.pipeline.expect(at, p.stage_bytes), k);
      gatherer.load(stage, k);
      shared.pipeline.arrive_after_copies(at);
      scheduler.draw_ticket(k);
    }
  }
  sm80::await_all_copies();
}

}  // namespace opforge::sm90
