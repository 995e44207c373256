// Hopper's consumer for the inter-chunk recurrence.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "ops/gdn/chunk_tma.cuh"

namespace opforge::sm90 {

template <class T>
struct WarpgroupMma {
  /// Of the part of a tile that 16 columns of `a` meet.
  template <bool kTransposed>
  static OPFORGE_DEVICE uint64_t part(const sm80::KeyTile<kNarrowKeyDim>& tile, int step) {
    return moved(descriptor(tile.atoms[0]),
                 kTransposed ? step * kNext16Rows
                             : step / 4 * (kChunk / 16) * kNext16Rows + step % 4 * kNext16Columns);
  }

  template <bool kTransposed>
  static OPFORGE_DEVICE uint64_t part(const sm80::TriangleTile& tile, int step) {
    return moved(unswizzled_descriptor(tile.blocks[0][0], 16, 8),
                 step * sizeof(tile.blocks[0]) / 16);
  }

  template <bool kTransposed = false, int kSize, int kSteps, class Tile>
  static OPFORGE_DEVICE void start(float (&acc)[kSize], const uint4 (&a)[kSteps], Tile& tile,
                                   bool accumulate) {
    if (accumulate) pin(acc);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma_from_registers<T, kTransposed>(acc, a[step], part<kTransposed>(tile, step),
                                           accumulate || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  template <int kPending, int kSize>
  static OPFORGE_DEVICE void finish(float (&acc)[kSize]) {
    cute::warpgroup_wait<kPending>();
    pin(acc);
  }

  static OPFORGE_DEVICE void store_transposed(uint4* row, uint4 m) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     sm80::shared_address(row)),
                 "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                 : "memory");
  }
};

/// By the consumer warpgroup that has 64 columns of the state, from the task's `tile`. It calls
/// hand_over(cursor) once a stage has its results.
template <class T, class Stage, class F>
OPFORGE_DEVICE void recur(const ChunkParams& p, const ChunkTask& task, int tile, int count,
                          Stage* stages, Pipeline<kChunkStages>& pipeline, F hand_over) {
  sm80::ChunkState<T, WarpgroupMma<T>> state(p, task, tile);
  Cursor<kChunkStages> next;
  const auto fetch = [&] {
    pipeline.await_full(next);
    state.fetch(stages[next.stage]);
  };
  fetch();
#pragma unroll 1
  for (int left = count - 1; left >= 0; --left) {
    const Cursor<kChunkStages> at = next;
    if (left > 0) next.advance();
    state.advance(stages[at.stage], fetch);
    hand_over(at);
  }
  state.save();
}

}  // namespace opforge::sm90
