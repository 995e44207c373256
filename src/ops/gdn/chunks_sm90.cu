// Chunked Gated DeltaNet, second step: the inter-chunk recurrence of chunk_recurrence.cuh on
// Hopper.
//
//   Tile      Per consumer warpgroup, 128 x 64 of the state and 64 tokens; wgmma from registers
//   Pipeline  Three TMA stages. One warp moves chunks in and results out, for one or two consumers
#include "ops/gdn/chunk_wgmma.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace sm90;

template <int kTiles>
struct Shared {
  ChunkStage<kTiles> stages[kChunkStages];
  Pipeline<kChunkStages> pipeline;
};

template <class T, int kTiles>
__global__ __launch_bounds__((1 + kTiles) * kWarpgroup,
                             1) void chunks_kernel(const __grid_constant__ TmaChunkParams p) {
  auto& [stages, pipeline] = pinned_shared<Shared<kTiles>>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x == 0) pipeline.init(1, kTiles * kWarpgroup);
  clear_triangles(stages);
  __syncthreads();
  forget_cached_lines();
  const ChunkTask task(p, kTiles * kChunk);
  const int count = shuffle(task.num_chunks(), 0);
  if (count == 0) return pdl_wait_and_launch();

  if (warpgroup == 0) {
    if (kTiles > 1) shrink_registers<40>();
    if (warp_index() > 0) return;
    ChunkProducer<kTiles> producer(p, task);
    Cursor<kChunkStages> at;
#pragma unroll 1
    for (int index = 0; index < count + kChunkStages; ++index, at.advance()) {
      if (index == count) pdl_wait_and_launch();
      if (index < count) producer.await_wy(index);
      if (index >= kChunkStages) {
        pipeline.await_empty(at);
        producer.store(stages[at.stage], index - kChunkStages);
      }
      if (index < count) producer.load(stages[at.stage], pipeline, at, index);
    }
    cute::tma_store_wait<0>();
  } else {
    if (kTiles > 1) grow_registers<232>();
    recur<T>(p, task, warpgroup - 1, count, stages, pipeline,
             [&own = pipeline](auto at) { own.release_own(at.stage); });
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
          launch, TmaChunkParams(p));
    });
  });
}

}  // namespace opforge
