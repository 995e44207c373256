// Chunked Gated DeltaNet, second step: the inter-chunk recurrence of chunk_recurrence.cuh.
//
//   Tile      Per CTA of four warps, 64 columns of the state and 64 tokens; mma.sync
//   Pipeline  One or two cp.async stages, which the same warps fill
#include "ops/gdn/chunk_recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

template <class T>
struct WarpMma {
  template <bool kTransposed = false, int kSize, int kSteps, class Tile>
  static OPFORGE_DEVICE void start(float (&acc)[kSize], const uint4 (&a)[kSteps], Tile& tile,
                                   bool accumulate) {
#pragma unroll
    for (float& sum : acc) sum = accumulate ? sum : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int n = std::is_same_v<Tile, TriangleTile> ? step : 0; n < kSize / 8; ++n) {
        uint4 b;
        if constexpr (kTransposed) {
          b = load_transposed(down_first(tile, step, n));
        } else {
          b = load_right(tile, n, step);
        }
        mma<T>(acc + 8 * n, a[step], b.x, b.y);
        mma<T>(acc + 8 * n + 4, a[step], b.z, b.w);
      }
    }
  }

  template <int kPending, int kSize>
  static OPFORGE_DEVICE void finish(float (&)[kSize]) {}

  static OPFORGE_DEVICE void store_transposed(uint4* row, uint4 matrices) {
    const auto words = bit_cast<Vector<uint32_t, 4>>(transpose_matrices(matrices));
    const int lane = threadIdx.x % 32;
    const auto offset = static_cast<int>(row - aligned_shared<uint4>());
    __syncwarp();
#pragma unroll
    for (int m = 0; m < 4; ++m)
      aligned_shared<uint32_t>()[4 * shuffle(offset, 8 * m + lane / 4) + lane % 4] = words[m];
  }
};

/// By a warp.
OPFORGE_DEVICE void load_column(TriangleTile& tile, const ChunkWy::Triangle& matrix, int column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < tile.kSide; ++row) {
    const auto* block = reinterpret_cast<const uint4*>(matrix.blocks[matrix.index(row, column)]);
    if (row >= column) copy_async(&tile.blocks[column][row][lane], block + lane, true);
  }
}

/// Starts the copies for a chunk.
template <class T, class Stage>
OPFORGE_DEVICE void load_stage(const ChunkParams& p, const ChunkTask& task, Stage& stage,
                               int index) {
  const Chunk chunk = chunk_of(task.run, index);
  const int k_head = p.gva_ratio.divide(task.head);
  load_chunk<T>(stage.keys, p.keys, chunk, k_head, 0, p.key_dim);
  load_chunk<T>(stage.queries, p.q, chunk, k_head, 0, p.key_dim);
  load_chunk<T>(stage.values[0], p.v, chunk, task.head, task.first_column, p.value_dim);
  const ChunkWy& wy = task.wy(p, index);
  load_column(stage.solve, wy.solve, chunk_warp());
  load_column(stage.scores, wy.scores, kChunkWarps - 1 - chunk_warp());
  if (threadIdx.x < sizeof(wy.factors) / 16) {
    copy_async(reinterpret_cast<uint4*>(&stage.factors) + threadIdx.x,
               reinterpret_cast<const uint4*>(&wy.factors) + threadIdx.x, true);
  }
}

/// A thread stores the very slots that it loads.
template <class T>
OPFORGE_DEVICE void store_results(const ChunkParams& p, const ChunkTask& task, ValueTile& results,
                                  int index) {
  for_each_in_chunk<T>(results, p.out, chunk_of(task.run, index), task.head, task.first_column,
                       p.value_dim, [](const uint4* slot, T* to, bool exists) {
                         if (exists) *reinterpret_cast<uint4*>(to) = *slot;
                       });
}

template <class T, int kKeyDim, int kStages>
__global__ __launch_bounds__(32 * kChunkWarps) void chunks_kernel(
    const __grid_constant__ ChunkParams p) {
  pdl_wait_and_launch();
  const ChunkTask task(p, kChunk);
  const int count = task.num_chunks();
  if (count == 0) return;
  auto* stages = aligned_shared<ChunkStage<1, kKeyDim>>();
  for (int index = 0; index < kStages; ++index) {
    if (index < count) load_stage<T>(p, task, stages[index], index);
    commit_copies();
  }
  ChunkState<T, WarpMma<T>, kKeyDim> state(p, task, 0);
  for (int index = 0; index < count; ++index) {
    auto& stage = stages[index % kStages];
    await_copies<kStages - 1>();
    __syncthreads();
    state.fetch(stage);
    state.advance(stage, [] {});
    __syncthreads();
    store_results<T>(p, task, stage.values[0], index);
    if (index + kStages < count) load_stage<T>(p, task, stage, index + kStages);
    commit_copies();
  }
  state.save();
}

}  // namespace

void delta_chunks_sm80(const ChunkParams& p, const Launch& launch) {
  const int64_t ctas = ChunkTask::count(p, kChunk);
  dispatch_keys(p, [&](auto type, auto dim) {
    using T = type_of<decltype(type)>;
    constexpr size_t kBytes = sizeof(ChunkStage<1, dim>);
    // With CTAs to spare, those that share an SM cover each other's loads.
    const bool overlaps =
        ctas <= launch.device.num_units && 2 * kBytes <= launch.device.shared_bytes;
    launch_grid(overlaps ? chunks_kernel<T, dim, 2> : chunks_kernel<T, dim, 1>,
                {ctas, 32 * kChunkWarps, (overlaps ? 2 : 1) * kBytes}, launch, p);
  });
}

}  // namespace opforge
