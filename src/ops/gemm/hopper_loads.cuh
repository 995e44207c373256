// How the Hopper product's tiles reach shared memory.
#pragma once

#include "ops/gemm/hopper_scales.cuh"

namespace opforge::sm90 {

template <class Tile>
OPFORGE_DEVICE void load_weights(const HopperParams& p, typename Tile::Stage& stage,
                                 uint64_t* barrier, const Work& work, int k) {
  const int group = p.weight.group_stride ? work.tile.group : 0;
  const uint64_t hint = work.tile.rows <= p.lone_rows ? kReadOnce : kNoCacheHint;
  k /= Tile::kPacking;
#pragma unroll
  for (auto& to : stage.weights) {
    if constexpr (Tile::kTransposed) {
      for (int row = 0; row < Tile::kWeightRows; row += 64) {
        cute::SM90_TMA_LOAD_3D::copy(&p.weight_map, barrier, hint, to.chunks[row],
                                     work.column + row, k, group);
      }
    } else if (p.gated) {
      cute::SM90_TMA_LOAD_5D::copy(&p.weight_map, barrier, hint, &to, k, 0, 0,
                                   work.column / Tile::kGateRun, group);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&p.weight_map, barrier, hint, &to, k, work.column, group);
    }
    k += kSlabDepth;
  }
}

/// One thread loads everything. Each block of a cluster loads its share of the tokens for all.
template <class Tile>
OPFORGE_DEVICE void produce(const HopperParams& p, typename Tile::Shared& shared) {
  const int share = blockIdx.x % p.cluster * (p.tile_rows / p.cluster);
  const Span span(p);
  Cursor<Tile::kStages> at;
  Work work;
  for (Schedule<Tile> schedule(p); schedule.next(work);) {
    const int row = work.tile.begin + share;
    const int group = p.x.group_stride ? work.tile.group : 0;
    for (int k = span.begin; k < span.end; k += Tile::kDepth, at.advance()) {
      auto& stage = shared.stages[at.stage];
      shared.pipeline.await_empty(at);
      uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
      load_weights<Tile>(p, stage, barrier, work, k);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        void* to = stage.tokens[slab].chunks[share];
        const int from = k + slab * kSlabDepth;
        if (p.cluster > 1) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p.x_map, barrier, (1 << p.cluster) - 1,
                                                 kNoCacheHint, to, from, row, group);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(&p.x_map, barrier, kNoCacheHint, to, from, row, group);
        }
      }
    }
  }
}

/// The thread that gathers each (row, chunk of 16 bytes).
using GatherThreads =
    cute::Layout<cute::Shape<cute::_16, cute::_8>, cute::Stride<cute::_8, cute::_1>>;

/// The whole warpgroup gathers tokens, or their scales, or both. Rows past the tile's end keep what
/// they held, which only reaches sums that are never stored. One warp per scheduler issues slowly,
/// so each copy has its address ready but for one addition.
template <class Tile>
OPFORGE_DEVICE void produce_gathering(const HopperParams& p, typename Tile::Shared& shared) {
  constexpr int kRowsAtOnce = cute::size<0>(GatherThreads{}),
                kChunks = cute::size<1>(GatherThreads{});
  constexpr int kCopies = Tile::kTokens / kRowsAtOnce;
  const bool gathers = !Tile::kFp8 || p.gathers;
  [[maybe_unused]] const bool is_scaling = simt::shuffle(threadIdx.x, 0) < kScalingThreads;
  const Span span(p);
  const int chunk = threadIdx.x % kChunks;
  const int first_row = threadIdx.x / kChunks;
  Cursor<Tile::kStages> at;
  Work work;
  for (Schedule<Tile> schedule(p); schedule.next(work);) {
    const auto slot_of = [&](int r) -> uint32_t {
      const int row = work.tile.begin + least(r, work.tile.rows - 1);
      return p.gather ? p.gather[row] : row;
    };
    uint32_t rows[kCopies];  // In units of 16 bytes.
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows[i] = slot_of(first_row + i * kRowsAtOnce);
    std::conditional_t<Tile::kFp8, ScaleLoader<Tile>, NoScales> scales(
        p, work, span, [&](int r) -> uint32_t { return p.slots_per_row.divide(slot_of(r)); });
#pragma unroll
    for (uint32_t& row : rows) row = p.slots_per_row.divide(row) * p.row_chunks + chunk;
    const int copies = ceil_div(work.tile.rows - first_row, kRowsAtOnce);

    const auto load_stage = [&](int k) {
      auto& stage = shared.stages[at.stage];
      shared.pipeline.await_empty(at);
      if (threadIdx.x == kScalingThreads) {
        uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
        load_weights<Tile>(p, stage, barrier, work, k);
        if (!gathers) {
          cute::SM90_TMA_LOAD_3D::copy(&p.x_map, barrier, kNoCacheHint, &stage.tokens, k,
                                       work.tile.begin, 0);
        }
      }
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs && gathers; ++slab) {
        const uint4* x = static_cast<const uint4*>(p.x.data) + k / 8 + slab * 8;
        const uint32_t to = sm80::shared_address(stage.tokens[slab].at(first_row, chunk));
        const bool inside = k + slab * kSlabDepth + chunk * 8 < p.length;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          sm80::copy_async_if(i < copies, to + i * kRowsAtOnce * 128, x, rows[i], inside);
        }
      }
      if (gathers) shared.pipeline.arrive_after_copies(at);
    };

    for (int k = span.begin; k < span.end;) {
      if constexpr (Tile::kFp8) {
        if (is_scaling) scales.refill(k);
      }
#pragma unroll
      for (int i = 0; i < (Tile::kFp8 ? 4 : 1) && k < span.end;
           ++i, k += Tile::kDepth, at.advance()) {
        load_stage(k);
        if constexpr (Tile::kFp8) {
          __syncwarp();  // A lane that never arrives must not fall a lap behind.
          if (!is_scaling) continue;
          scales.write(shared.scales[at.stage], i);
          shared.pipeline.arrive(at);
        }
      }
    }
  }
  sm80::await_all_copies();
}

}  // namespace opforge::sm90
