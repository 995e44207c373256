// What Hopper's two kernels for the inter-chunk recurrence share. Neither waits for the preparing
// kernel to end, only for each chunk's WY representation. All of that kernel's CTAs have started by
// then, and they wait for nothing.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "ops/gdn/chunk_recurrence.cuh"

namespace opforge::sm90 {

using sm80::ChunkTask;
using sm80::Operand;

inline constexpr int kChunkStages = 3;

template <class T>
struct WarpgroupMma {
  template <Operand kOperand, int kSize, int kSteps, class Tile>
  static OPFORGE_DEVICE void start(float (&acc)[kSize], const uint4 (&a)[kSteps], Tile& tile,
                                   bool accumulate) {
    constexpr bool kColumns = kOperand == Operand::columns;
    const uint64_t first = descriptor(tile.atoms[0]);
    if (accumulate) pin(acc);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b =
          first + (kColumns ? step * kNext16Rows
                            : step / 4 * (kChunk / 16) * kNext16Rows + step % 4 * kNext16Columns);
      wgmma_from_registers<T, kColumns>(acc, a[step], b, accumulate || step > 0);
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

/// By a whole warp: waits for the WY representation of chunk `index`, and returns how many of the
/// task's chunks are known to have theirs.
OPFORGE_DEVICE int await_wy(const ChunkParams& p, const ChunkTask& task, int index) {
  const int chunk = task.first_chunk + least<int>(index + threadIdx.x % 32, task.num_chunks() - 1);
  const int* done = p.pairs_done + int64_t{chunk} * p.num_k_heads + p.gva_ratio.divide(task.head);
  uint32_t missing;
  while ((missing = __ballot_sync(~0u, sm80::acquired_count(done) < p.pairs_per_key())) & 1) {
    __nanosleep(64);
  }
  __syncwarp();
  return index + __clz(__brev(missing));
}

/// By the consumer warpgroup that has 64 columns of the state, from the task's `tile`. It calls
/// hand_over(cursor) once a stage has its results.
template <class T, class Stage, class F>
OPFORGE_DEVICE void recur(const ChunkParams& p, const ChunkTask& task, int tile, int count,
                          Stage* stages, Pipeline<kChunkStages>& pipeline, F hand_over) {
  sm80::ChunkState<T, WarpgroupMma<T>> state(p, task, tile);
  Cursor<kChunkStages> at;
#pragma unroll 1
  for (int index = 0; index < count; ++index, at.advance()) {
    pipeline.await_full(at);
    state.advance(stages[at.stage]);
    hand_over(at);
  }
  state.save();
}

}  // namespace opforge::sm90
