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
        column_(simt::shuffle(work.column, 0)),
        row_(simt::shuffle(work.tile.begin, 0)),
        group_(simt::shuffle(work.tile.group, 0)),
        hint_(simt::shuffle(work.tile.rows, 0) <= p.lone_rows ? kReadOnce : kNoCacheHint) {}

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
    } else {
      for_each_atom([&](auto& to, int from) {
        cute::SM90_TMA_LOAD_3D::copy(&p_.weight_map, barrier, hint_, &to, from, column_, group);
      });
    }
  }

  /// Each CTA of a cluster loads its share for all.
  OPFORGE_DEVICE void load_tokens(typename Tile::Stage& stage, uint64_t* barrier, int k) const {
    const int group = p_.x.group_stride ? group_ : 0;
    if (p_.cluster == 1) {
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom) {
        cute::SM90_TMA_LOAD_3D::copy(&p_.x_map, barrier, kNoCacheHint, &stage.tokens[atom],
                                     k + atom * kAtomK, row_, group);
      }
      return;
    }
    const int share = (blockIdx.x & (p_.cluster - 1)) * p_.share;
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p_.x_map, barrier, (1 << p_.cluster) - 1,
                                             kNoCacheHint, stage.tokens[atom].chunks[share],
                                             k + atom * kAtomK, row_ + share, group);
    }
  }

 private:
  const HopperParams& p_;
  int column_, row_, group_;
  uint64_t hint_;
};

/// Prefetches this CTA's share of the first groups' weights.
template <class T, class Tile>
OPFORGE_DEVICE void guess_weights(const HopperParams& p) {
  if (p.guessed_bytes == 0 || threadIdx.x >= Tile::kWeightRows) return;
  const int row = blockIdx.x * Tile::kWeightRows + threadIdx.x, rows = p.weight_rows();
  if (row / rows >= p.num_groups) return;
  simt::prefetch_early(p.weight.at<T, Tile::kFormat>(row / rows, row % rows).data, p.guessed_bytes);
}

/// By the first kLoaders warps, which take the stages in turn.
template <class Tile>
OPFORGE_DEVICE void produce(const HopperParams& p, typename Tile::Shared& shared,
                            TileScheduler& scheduler) {
  const KRange range(p);
  Cursor<Tile::kStages> at;
  for (unsigned count = warp_index(); scheduler.has_work(); scheduler.advance()) {
    const TileLoader<Tile> loader(p, scheduler.work());
#pragma unroll 1
    for (int k = range.begin; k < range.end; k += Tile::kTileK, at.advance(p.stages)) {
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

/// The whole warpgroup gathers tokens, or their scales, or both. Rows past the tile's end keep what
/// they held, which only reaches accumulators that are never stored. One warp per scheduler issues
/// slowly, so each copy has its address ready but for one addition.
template <class Tile>
OPFORGE_DEVICE void produce_gathering(const HopperParams& p, typename Tile::Shared& shared,
                                      TileScheduler& scheduler) {
  constexpr int kRowsAtOnce = cute::size<0>(GatherThreads{}),
                kChunks = cute::size<1>(GatherThreads{});
  constexpr int kCopies = Tile::kTokens / kRowsAtOnce;
  const bool gathers = !Tile::kFp8 || p.gathers;
  const KRange range(p);
  const bool is_first_warp = warp_index() == 0;
  const int chunk = threadIdx.x % kChunks;
  const int first_row = threadIdx.x / kChunks;
  Cursor<Tile::kStages> at, scales_at;
  for (; scheduler.has_work(); scheduler.advance()) {
    const Work& work = scheduler.work();
    const TileLoader<Tile> loader(p, work);
    const auto slot_of = [&](int r) -> uint32_t {
      const int row = work.tile.begin + least(r, work.tile.rows - 1);
      return p.gather ? p.gather[row] : row;
    };
    uint32_t rows[kCopies];  // In units of 16 bytes.
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows[i] = slot_of(first_row + i * kRowsAtOnce);
    const float* scales = nullptr;  // Of the token with this thread's number.
    if (Tile::kFp8)
      scales =
          p.x_scales + int64_t{p.slots_per_row.divide(slot_of(threadIdx.x))} * scales_per_row(p.k);
#pragma unroll
    for (uint32_t& row : rows) row = p.slots_per_row.divide(row) * p.row_chunks + chunk;
    const int copies = ceil_div(work.tile.rows - first_row, kRowsAtOnce);

#pragma unroll 1
    for (int k = range.begin; k < range.end; k += Tile::kTileK, at.advance(p.stages)) {
      auto& stage = shared.stage(p, at.stage);
      shared.pipeline.await_empty(at);
      if (is_first_warp && cute::elect_one_sync()) {
        uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
        loader.load_weights(stage, barrier, k);
        if (!gathers) loader.load_tokens(stage, barrier, k);
      }
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms && gathers; ++atom) {
        const uint4* x = static_cast<const uint4*>(p.x.data) + k / 8 + atom * 8;
        const uint32_t to = sm80::shared_address(stage.tokens[atom].at(first_row, chunk));
        const bool inside = k + atom * kAtomK + chunk * 8 < p.length;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          sm80::copy_async_if(i < copies, to + i * kRowsAtOnce * 128, x, rows[i], inside);
        }
      }
      if (const int step = k / Tile::kTileK; Tile::kFp8 && step % 4 == 0) {
        scales_at.advance();
        sm80::copy_async(&shared.token_scales[scales_at.stage][threadIdx.x], scales + step, true);
      }
      shared.pipeline.arrive_after_copies(at);
    }
  }
  sm80::await_all_copies();
}

}  // namespace opforge::sm90
