// Chunked Gated DeltaNet, second step: the inter-chunk recurrence of chunk_recurrence.cuh on
// Hopper.
//
// It does not wait for the preparing kernel to end, only for each chunk's WY representation. All of
// that kernel's CTAs have started by now, and they wait for nothing.
//
//   Tile      Per consumer warpgroup, 128 x 64 of the state and 64 tokens; wgmma from registers
//   Pipeline  Three cp.async stages. One warpgroup moves chunks in and results out, for one or two
//             consumers
#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "ops/gdn/chunk_recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace sm90;

constexpr int kStages = 3;

template <int kTiles>
struct Shared {
  ChunkStage<kTiles> stages[kStages];
  Pipeline<kStages> pipeline;
};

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
                     shared_address(row)),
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
  while ((missing = __ballot_sync(~0u, acquired_count(done) < p.pairs_per_key())) & 1) {
    __nanosleep(64);
  }
  __syncwarp();
  return index + __clz(__brev(missing));
}

template <class T, int kTiles>
__global__ __launch_bounds__((1 + kTiles) * kWarpgroup,
                             1) void chunks_kernel(const __grid_constant__ ChunkParams p) {
  auto& [stages, pipeline] = *aligned_shared<Shared<kTiles>>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x == 0) pipeline.init(kWarpgroup, kTiles * kWarpgroup);
  __syncthreads();
  forget_cached_lines();
  const ChunkTask task(p, kTiles * kChunk);
  const int count = shuffle(task.num_chunks(), 0);
  if (count == 0) return pdl_wait_and_launch();

  Cursor<kStages> at;
  if (warpgroup == 0) {
    if (kTiles > 1) shrink_registers<56>();
    const ChunkMover<T, kTiles> mover(p, task);
    int prepared = 0;
#pragma unroll 1
    for (int index = 0; index < count + kStages; ++index, at.advance()) {
      if (index == count) pdl_wait_and_launch();
      if (index == prepared && index < count) prepared = await_wy(p, task, index);
      if (index >= kStages) {
        pipeline.await_empty(at);
        mover.store(stages[at.stage], index - kStages);
      }
      if (index < count) {
        mover.load(stages[at.stage], index, index < kStages);
        pipeline.arrive_after_copies(at);
      }
    }
  } else {
    if (kTiles > 1) grow_registers<224>();
    ChunkState<T, WarpgroupMma<T>> state(p, task, warpgroup - 1);
#pragma unroll 1
    for (int index = 0; index < count; ++index, at.advance()) {
      pipeline.await_full(at);
      state.advance(stages[at.stage]);
      pipeline.release_own(at.stage);
    }
    state.save();
  }
}

}  // namespace

void delta_chunks_sm90(const ChunkParams& p, const Launch& launch) {
  // Two tiles in a CTA share their loads, and one has the tensor cores to itself.
  const bool pairs = p.value_dim > kChunk && ChunkTask::count(p, kChunk) > launch.device.num_units;
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2>(pairs ? 2 : 1, [&](auto tiles) {
      launch_grid(
          chunks_kernel<type_of<decltype(type)>, tiles>,
          {ChunkTask::count(p, tiles * kChunk), (1 + tiles) * kWarpgroup, sizeof(Shared<tiles>)},
          launch, p);
    });
  });
}

}  // namespace opforge
