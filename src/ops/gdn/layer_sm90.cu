// gated_deltanet on prompts: the inter-chunk recurrence of chunk_recurrence.cuh, and the gated
// RMSNorm of its results. The recurrence is bound by latency, so the norm fits into its gaps.
//
//   Tile      Per CTA, 128 x 64 of the state and 64 tokens; wgmma from registers. A cluster of two
//             has a whole head, and adds up its squares through distributed shared memory
//   Pipeline  Three TMA stages. One warp moves chunks in, one warpgroup is the consumer, and two
//             *writers* take turns to norm a stage's results and move them out
#include "arch/simt/math.cuh"
#include "arch/sm90/cluster.cuh"
#include "ops/elementwise/activation.h"
#include "ops/gdn/chunk_patches.cuh"
#include "ops/gdn/chunk_wgmma.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace sm90;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kWriters = 2, kCluster = kStepHeadDim / kChunk;
/// Two for each writer: it may still be reading one when the next sums come.
constexpr unsigned kMailboxes = 2 * kWriters;
constexpr int kLanesPerRow = kChunk / kPatchChannels;

/// The other CTA's sums of squares of one warp's 16 rows, each twice.
struct Mailbox {
  float sums[32];
  uint64_t barrier;
};

struct Shared {
  ChunkStage<1> stages[kChunkStages];
  Pipeline<kChunkStages> pipeline;
  Pipeline<kChunkStages> results;  ///< Only its full barriers: the writers release `pipeline`.
  Mailbox mailboxes[kMailboxes][kChunkWarps];
};

using Floats = Vector<float, kPatchChannels>;

/// A row's results, but for the factor that normalises them.
template <class T>
OPFORGE_DEVICE Floats gated(uint2 results, uint2 z, const Floats& weight) {
  Floats values = floats_in<T>(results);
#pragma unroll
  for (int j = 0; j < kPatchChannels; ++j)
    values[j] *= weight[j] * activate<Activation::silu, Math>(floats_in<T>(z)[j]);
  return values;
}

template <class T>
OPFORGE_DEVICE float sum_of_squares(uint2 results) {
  const Floats values = floats_in<T>(results);
  float sum = 0;
#pragma unroll
  for (const float value : values.values) sum += value * value;
  return sum;
}

template <class T>
OPFORGE_DEVICE uint2 scaled(Floats values, float scale) {
#pragma unroll
  for (float& value : values.values) value *= scale;
  return bit_cast<uint2>(round_to<T>(values));
}

template <class T>
class Writer {
 public:
  OPFORGE_DEVICE Writer(const ChunkParams& p, const ChunkTask& task, Shared& shared)
      : p_(p),
        task_(task),
        shared_(shared),
        channel_(task.head * kStepHeadDim + task.first_column + column()),
        weight_(load_floats<kPatchChannels, T>(p.ends.norm_weight, task.first_column + column())) {}

  /// The gates hide the latency of the exchange.
  OPFORGE_DEVICE void write(unsigned index) {
    const Chunk chunk = chunk_of(task_.run, index);
    const PatchRows<T> z(p_.ends.z, chunk, channel_);
    Patch gates;
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i) gates[i] = z.load(first_row() + i);
    const Patch results = take_results(index);

    const float own = add_up_squares(results);
    Mailbox& mailbox = shared_.mailboxes[index % kMailboxes][chunk_warp()];
    if (lane() == 0) Barrier::arrive_and_expect_tx(&mailbox.barrier, sizeof(mailbox.sums));
    send(&mailbox.sums[lane()], cute::block_rank_in_cluster() ^ 1, own, &mailbox.barrier);
    Floats values[kPatchTokens];
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i) {
      values[i] = gated<T>(results[i], gates[i], weight_);
      pin(values[i].values);
    }
    Barrier::wait(&mailbox.barrier, index / kMailboxes % 2);

    const float of_own_row = rsqrtf((own + mailbox.sums[lane()]) / kStepHeadDim + p_.ends.eps);
    float scales[kPatchTokens];
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i)
      scales[i] = shuffle(of_own_row, (lane() & kLanesPerRow) + 2 * i);
    const PatchRows<T> out(p_.out.data, p_.out.token_stride, chunk, channel_);
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i)
      out.store(first_row() + i, scaled<T>(values[i], scales[i]));
  }

 private:
  static OPFORGE_DEVICE unsigned lane() { return threadIdx.x % 32; }
  static OPFORGE_DEVICE int column() { return lane() % kLanesPerRow * kPatchChannels; }
  static OPFORGE_DEVICE int first_row() {
    return threadIdx.x % kWarpgroup / kLanesPerRow * kPatchTokens;
  }

  OPFORGE_DEVICE Patch take_results(unsigned index) {
    const Cursor<kChunkStages> at{static_cast<int>(index % kChunkStages), index / kChunkStages % 2};
    shared_.results.await_full(at);
    Patch results;
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i)
      results[i] = in_patch(shared_.stages[at.stage].values[0], first_row(), column(), i);
    shared_.pipeline.release_own(at.stage);
    __syncwarp();
    return results;
  }

  /// Of this CTA's half of row lane / 2 of the warp. In each round, a lane gives away half of the
  /// rows that it still has.
  static OPFORGE_DEVICE float add_up_squares(const Patch& results) {
    float sums[kPatchTokens];
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i) sums[i] = sum_of_squares<T>(results[i]);
#pragma unroll
    for (int rows = kPatchTokens / 2; rows > 0; rows /= 2) {
      const bool keeps_later = lane() & 2 * rows;
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        const float kept = keeps_later ? sums[rows + i] : sums[i];
        sums[i] = kept + shuffle_xor(keeps_later ? sums[i] : sums[rows + i], 2 * rows);
      }
    }
    return sums[0] + shuffle_xor(sums[0], 1);
  }

  const ChunkParams& p_;
  const ChunkTask& task_;
  Shared& shared_;
  int channel_;  ///< Among all value heads'.
  Floats weight_;
};

template <class T>
__global__ __launch_bounds__((2 + kWriters) * kWarpgroup,
                             1) void layer_kernel(const __grid_constant__ TmaChunkParams p) {
  auto& shared = pinned_shared<Shared>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x == 0) {
    for (auto& of_warps : shared.mailboxes) {
      for (Mailbox& mailbox : of_warps) Barrier::init(&mailbox.barrier, 1);
    }
    shared.pipeline.init(1, kWarpgroup);
    shared.results.init(kWarpgroup, 1);
  }
  clear_triangles(shared.stages);
  cute::cluster_sync();
  forget_cached_lines();
  const ChunkTask task(p, kChunk);
  const int count = shuffle(task.num_chunks(), 0);
  if (count == 0) return pdl_wait_and_launch();

  if (warpgroup == 0) {
    shrink_registers<40>();
    if (warp_index() > 0) return;
    ChunkProducer<1> producer(p, task);
    Cursor<kChunkStages> at;
#pragma unroll 1
    for (int index = 0; index < count; ++index, at.advance()) {
      producer.await_wy(index);
      shared.pipeline.await_empty(at);
      producer.load(shared.stages[at.stage], shared.pipeline, at, index);
    }
    pdl_wait_and_launch();
  } else if (warpgroup <= kWriters) {
    shrink_registers<112>();
    Writer<T> writer(p, task, shared);
#pragma unroll 1
    for (int index = warpgroup - 1; index < count; index += kWriters) writer.write(index);
  } else {
    grow_registers<240>();
    recur<T>(p, task, 0, count, shared.stages, shared.pipeline,
             [&](auto at) { shared.results.arrive(at); });
  }
}

/// The gated norm of the runs that went token by token, with a warp for each run and head.
template <class T>
__global__ void short_norm_kernel(const __grid_constant__ ChunkParams p) {
  const int pair = blockIdx.x * blockDim.y + threadIdx.y, column = threadIdx.x * kPatchChannels;
  const int channel = pair % p.num_v_heads * kStepHeadDim + column;
  pdl_wait_and_launch();
  if (pair >= p.batch.num_runs() * p.num_v_heads) return;
  const Run run = p.batch.run(pair / p.num_v_heads);
  if (run.slot < 0 || run.length == 0 || p.is_chunked(run)) return;
  const auto weight = load_floats<kPatchChannels, T>(p.ends.norm_weight, column);
  const Chunk tokens = chunk_of(run, 0);
  const PatchRows<T> out(p.out.data, p.out.token_stride, tokens, channel),
      z(p.ends.z, tokens, channel);
  for (int row = 0; row < tokens.length; ++row) {
    const uint2 results = out.load(row), gates = z.load(row);
    const float squares = warp_reduce(sum_of_squares<T>(results), Plus{});
    out.store(row, scaled<T>(gated<T>(results, gates, weight),
                             rsqrtf(squares / kStepHeadDim + p.ends.eps)));
  }
}

}  // namespace

void deltanet_short_norm_sm90(const ChunkParams& p, const Launch& launch) {
  constexpr int kWarps = 8;
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(short_norm_kernel<type_of<decltype(type)>>,
                {ceil_div(int64_t{p.batch.num_runs()} * p.num_v_heads, kWarps), dim3(32, kWarps)},
                launch, p);
  });
}

void deltanet_chunks_sm90(const ChunkParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(
        layer_kernel<type_of<decltype(type)>>,
        {ChunkTask::count(p, kChunk), (2 + kWriters) * kWarpgroup, sizeof(Shared), kCluster},
        launch, TmaChunkParams(p));
  });
}

}  // namespace opforge
