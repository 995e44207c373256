// qk_norm_rope_attention for a small decode: QK-norm, RoPE, the cache write, split-KV attention,
// its merge and the output gate in one launch. The CTAs of a cluster take a sequence's tiles of
// keys in turn, and merge through distributed shared memory, in a fixed order. Where sequences may
// be too long for one cluster, clusters are dealt out by length, and a second launch merges theirs.
//
//   Tile      8 GQA-packed rows by 128 keys, 16 to a warp; swap-AB mma.sync. Clusters of up to 16
//   Pipeline  In registers. The first step is prefetched into the L2 before the PDL wait
#include "arch/sm90/cluster.cuh"
#include "arch/sm90/pipeline.cuh"
#include "ops/attention/fused/prologue.cuh"
#include "ops/attention/partial.cuh"
#include "ops/attention/tiles.cuh"
#include "ops/elementwise/activation.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace fused_decode;

/// Which of a head group's clusters a sequence has: one, and a share of the rest by its length.
struct Deal {
  int begin, end;  ///< Of the sequence with this lane's number.

  OPFORGE_DEVICE Deal(const Params& p, KeyRange live) {
    const int lane = threadIdx.x % 32;
    const int steps = warp_scan(lane < p.num_seqs ? (live.end - live.begin) / p.kStepKeys + 1 : 0);
    const float share = __fdividef(steps, shuffle(steps, 31));
    end = least(lane + 1 + __float2int_rn((p.clusters - p.num_seqs) * share), p.clusters);
    const int before = shuffle_up(end, 1);
    begin = lane > 0 ? before : 0;
  }
};

OPFORGE_DEVICE RowBlock rows_of(const Params& p, int index, int head_group) {
  const int first = p.groups_per_kv_head.remainder(head_group) * kRows;
  return {{index, index, 1},
          p.groups_per_kv_head.divide(head_group),
          first,
          least(kRows, p.gqa_ratio - first)};
}

OPFORGE_DEVICE KeyRange live_keys(const Params& p, int64_t seq_len) {
  const auto length = static_cast<int>(least<int64_t>(greatest<int64_t>(seq_len, 0), p.max_kv_len));
  return {greatest(length - p.window, 0), length};
}

/// What a lane must know for find_work().
OPFORGE_DEVICE Guess lane_length(const Params& p) {
  return Guess(p.seq_lens, p.is_dealt() ? least<int>(threadIdx.x % 32, p.num_seqs - 1)
                                        : p.head_groups.divide(blockIdx.x >> p.cluster_shift));
}

OPFORGE_DEVICE Work find_work(const Params& p, int64_t length) {
  const int cluster = blockIdx.x >> p.cluster_shift, nth = p.head_groups.divide(cluster);
  int index = nth, rank = blockIdx.x - (cluster << p.cluster_shift), ctas = 1 << p.cluster_shift;
  if (p.is_dealt()) {
    const Deal deal(p, live_keys(p, length));
    index = count_lanes(ballot(deal.end <= nth));
    length = shuffle(length, index);
    rank += (nth - shuffle(deal.begin, index)) * ctas;
    ctas *= shuffle(deal.end - deal.begin, index);
  }
  return {rows_of(p, index, p.head_groups.remainder(cluster)), live_keys(p, length), rank, ctas};
}

/// Partial results on their way to the CTA that merges them. Each CTA of the cluster has an equal
/// run of every row's channels, in *quads* of four.
template <int kDim>
class Inbox {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr int kTeams = kWarps / kTeamWarps<kDim>, kEntries = kTeams * kDim / 4;

 public:
  /// By every thread of the cluster, and so is send().
  OPFORGE_DEVICE void init(const Params& p, int rows) {
    if (threadIdx.x == 0) {
      Barrier::init(&arrived_, 1);
      const int states = kTeams << p.cluster_shift;
      Barrier::arrive_and_expect_tx(&arrived_,
                                    rows * (sizeof(quads_[0]) + states * sizeof(float2)));
      cutlass::arch::fence_barrier_init();
    }
    cute::cluster_arrive_relaxed();
  }

  static OPFORGE_DEVICE int quads_shift(const Params& p) {
    return (kDim == 64 ? 4 : kDim == 128 ? 5 : 6) - p.cluster_shift;
  }

  template <class T>
  OPFORGE_DEVICE void send(const Params& p, const Mainloop<T, kDim>& from, int rows) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int part = cute::block_rank_in_cluster() * kTeams + warp / kTeamWarps<kDim>;
    const int member = warp % kTeamWarps<kDim>, shift = quads_shift(p);
    cute::cluster_wait();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int quad = 16 * member + 2 * g + half, owner = quad >> shift;
      const int entry = quad + ((part - owner) << shift);
      const float4 a = from.acc[2 * half], b = from.acc[2 * half + 1];
      if (2 * t < rows)
        sm90::send(&quads_[2 * t][entry], owner, float4{a.x, a.z, b.x, b.z}, &arrived_);
      if (2 * t + 1 < rows)
        sm90::send(&quads_[2 * t + 1][entry], owner, float4{a.y, a.w, b.y, b.w}, &arrived_);
    }
#pragma unroll 1
    for (int owner = 4 * member + t; owner < 1 << p.cluster_shift && g < rows;
         owner += 4 * kTeamWarps<kDim>)
      sm90::send(&states_[g][part], owner, float2{from.state.max, from.state.sum}, &arrived_);
  }

  /// A warp to a row. Its first lanes get the CTA's quads.
  OPFORGE_DEVICE Partial merge(const Params& p) {
    const int row = threadIdx.x / 32;
    Barrier::wait(&arrived_, 0);
    Partial parts[kEntries / 32];
#pragma unroll
    for (int i = 0; i < kEntries / 32; ++i) {
      const int entry = 32 * i + threadIdx.x % 32;
      const float2 state = states_[row][entry >> quads_shift(p)];
      parts[i] = {{state.x, state.y}, load<4>(&quads_[row][entry].x)};
    }
    return Partial::sum_of(parts, 1 << quads_shift(p));
  }

 private:
  float4 quads_[kRows][kEntries];  ///< By sender, and then by quad.
  float2 states_[kRows][16 * kTeams];
  uint64_t arrived_;
};

/// Four channels of the result. Their gate loads before they are known.
template <class T>
class Output {
 public:
  OPFORGE_DEVICE Output(const Params& p, const RowBlock& block, int row, int column)
      : token_(block.seq.index), head_(p.head_of(block, row)), column_(column) {
    if (p.gate.data) gate_ = load<4>(p.gate.at<T>(token_, head_) + column);
  }

  OPFORGE_DEVICE void write(const Params& p, Partial total) const {
    const float factor = p.finish<T>(token_, head_, total.state, false);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      total.acc[i] *= factor;
      if (p.gate.data) total.acc[i] = sigmoid<Math>(as_float(gate_[i]), total.acc[i]);
    }
    store_floats(p.out.at<T>(token_, head_) + column_, total.acc);
  }

 private:
  int token_, head_, column_;
  Vector<T, 4> gate_;
};

OPFORGE_DEVICE void prefetch_index(const Indices& from, int row, int column = 0) {
  prefetch_line(static_cast<const int32_t*>(from.data) +
                (row * from.row_stride + column * from.column_stride) * (from.is_wide ? 2 : 1));
}

/// What would otherwise come from memory one after the other, with a warp for each.
template <class T, int kDim>
OPFORGE_DEVICE void prefetch_indices(const Params& p) {
  const PrologueParams& prologue = p.prologue;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int index = least(p.head_groups.divide(blockIdx.x >> p.cluster_shift), p.num_seqs - 1);
  if (warp == 7) {
    prefetch_index(p.block_table, index, least(8 * lane, p.block_size.divide(p.max_kv_len - 1)));
  } else if (warp == 6) {
    const int position = peek(prologue.rotary.positions, 0, index);
    if (in_range(position, prologue.rotary.max_position) &&
        8 * lane < 2 * prologue.rotary.num_frequencies)
      prefetch_line(
          prologue.rotary.table.address<T>(position * prologue.rotary.table.row_stride + 8 * lane));
  } else if (warp == 5) {
    prefetch_index(prologue.cache.slots, index);
    const Coefficients& weight = prologue.sides[lane % 2].weight;
    if (weight.data) prefetch_line(weight.address<T>(lane / 2 * (kDim / 16)));
  }
}

template <class T, int kDim>
__global__ __launch_bounds__(kThreads, kDim > 128 ? 1 : 2) void decode_kernel(
    const __grid_constant__ WithTrigger<Params> p) {
  __shared__ __align__(16) MainloopShared<T, kDim> shared;
  __shared__ Inbox<kDim> inbox;
  const int rows = rows_of(p, 0, p.head_groups.remainder(blockIdx.x >> p.cluster_shift)).rows;
  prefetch_indices<T, kDim>(p);
  inbox.init(p, rows);
  // The way to the keys and angles is long, so it is taken while the preceding kernel runs. A warp
  // takes it again if the indices have changed since, or if the weights and angles may have.
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    Guess length = lane_length(p);
    const Work work = find_work(p, length.value());
    Mainloop<T, kDim> mainloop(p, work, shared);
    if (is_guess) mainloop.prefetch();
    Prologue<T, kDim> prologue(p, work);
    if (is_guess) {
      pdl_wait_and_launch(p.triggers_first);
      if (!p.triggers_first) continue;
    }
    prologue.start();
    length.reread(), mainloop.first_block.reread();
    __syncwarp();  // Keeps those loads ahead of the many,
    mainloop.start();
    __syncwarp();  // and all ahead of what waits for memory.
    prologue.finish(shared);
    if (is_guess &&
        !__all_sync(kAllLanes, length.holds() & prologue.holds() & mainloop.first_block.holds()))
      continue;
    prologue.write_cache();
    __syncthreads();
    mainloop.run(prologue.is_padding() ? -1 : work.live.end - 1);
    const int row = threadIdx.x / 32, quads = 1 << inbox.quads_shift(p), lane = threadIdx.x % 32;
    const int column = 4 * (cute::block_rank_in_cluster() * quads + (lane & (quads - 1)));
    inbox.send(p, mainloop, rows);
    if (row >= rows) return;
    const Output<T> output(p, work.block, row, column);
    const Partial total = inbox.merge(p);
    if (lane >= quads) return;
    if (!p.is_dealt()) return output.write(p, total);
    const int to = (blockIdx.x >> p.cluster_shift) * kRows + row;
    store(p.acc + to * kDim + column, total.acc);
    if (column == 0) p.states[to] = total.state;
    return;
  }
}

/// A warp merges 16 channels of one row, each lane every eighth of the sequence's clusters.
template <class T>
__global__ __launch_bounds__(kThreads) void merge_kernel(
    const __grid_constant__ WithTrigger<Params> p) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32;
  const int runs = p.head_dim / 16, column = blockIdx.x % runs * 16 + lane % 4 * 4;
  const int index = p.head_groups.divide(blockIdx.x / runs),
            head_group = p.head_groups.remainder(blockIdx.x / runs);
  const RowBlock block = rows_of(p, index, head_group);
  pdl_wait_and_launch(p.triggers_first);
  if (row >= block.rows) return;

  const Output<T> output(p, block, row, column);
  int begin = 0, end = p.clusters;
  if (p.num_seqs > 1) {
    const Deal deal(p, live_keys(p, p.seq_lens(least(lane, p.num_seqs - 1))));
    begin = shuffle(deal.begin, index), end = shuffle(deal.end, index);
  }
  Partial parts[Params::kMostDealtClusters / 8];
#pragma unroll
  for (int i = 0; i < Params::kMostDealtClusters / 8; ++i) {
    const int nth = begin + 8 * i + lane / 4,
              from = (nth * p.head_groups + head_group) * kRows + row;
    if (nth < end) parts[i] = {p.states[from], load<4>(p.acc + from * p.head_dim + column)};
  }
  const Partial total = Partial::sum_of(parts, 4);
  if (lane < 4) output.write(p, total);
}

}  // namespace

void fused_decode_sm90(const FusedDecodeParams& given, const Launch& launch) {
  dispatch_heads(given, [&](auto type, auto dim) {
    using T = type_of<decltype(type)>;
    WithTrigger<Params> p = with_trigger(given, launch);
    const auto grid = [&] {
      return Grid{int64_t{p.clusters} * p.head_groups << p.cluster_shift, kThreads, 0,
                  1 << p.cluster_shift};
    };
    int device = 0;
    check(cudaGetDevice(&device), "reading the current device");
    if (!sm90::holds_cluster(decode_kernel<T, dim>, grid(), device)) --p.cluster_shift;
    launch_grid(decode_kernel<T, dim>, grid(), launch, p);
    if (p.is_dealt())
      launch_grid(merge_kernel<T>, {int64_t{p.num_seqs} * p.head_groups * (dim / 16), kThreads},
                  launch, p);
  });
}

}  // namespace opforge
