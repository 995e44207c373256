// Split-KV in one launch, for small batches with a few thousand keys. The CTAs of a cluster
// take the steps of short-KV attention in turn. Each then sends every other one a share of its
// channels through distributed shared memory, and merges the share that it gets, in a fixed order.
//
//   Tile      16 GQA-packed rows by 64 keys; a warp for each 32 channels; mma.sync. Clusters of up
//             to 16
//   Pipeline  cp.async, one K and one V buffer. The first step is prefetched into the L2 before
//             the PDL wait
#include "arch/sm90/cluster.cuh"
#include "arch/sm90/pipeline.cuh"
#include "ops/attention/partial.cuh"
#include "ops/attention/short_kv.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

/// Partial results on their way to the CTA that merges them. Run r of eight channels goes to CTA
/// r % parts, and lies there at r - r % parts + the sender.
template <int kDim>
class Inbox {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr int kRuns = kDim / 8;

 public:
  /// By every thread of the cluster.
  OPFORGE_DEVICE void init() {
    if (threadIdx.x == 0) {
      Barrier::init(&arrived_, 1);
      cutlass::arch::fence_barrier_init();
    }
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  template <class T, int N>
  OPFORGE_DEVICE void send(const WarpSoftmax<T>& softmax, const float (&acc)[N], int rows,
                           int parts) {
    const int own = cute::block_rank_in_cluster(), t = threadIdx.x % 4;
    if (threadIdx.x == 0) Barrier::arrive_and_expect_tx(&arrived_, rows * kRuns * sizeof(Run));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const OnlineSoftmax state = softmax.state(h);
      const int row = threadIdx.x % 32 / 4 + 8 * h;
      if (row >= rows) continue;
#pragma unroll
      for (int j = 0; j < N / 4; ++j) {
        const int run = threadIdx.x / 32 * (N / 4) + j, owner = run & (parts - 1);
        Run& to = runs_[row][run - owner + own];
        sm90::send(&to.pairs[t], owner, {acc[4 * j + 2 * h], acc[4 * j + 2 * h + 1]}, &arrived_);
        if (j == t) sm90::send(&to.state, owner, {state.max, state.sum}, &arrived_);
      }
    }
  }

  /// The lanes of a warp that are 32 / parts apart have the parts of the same four channels.
  template <class T>
  OPFORGE_DEVICE void merge(const ShortKvParams& p, const RowBlock& block) {
    const int own = cute::block_rank_in_cluster(), lane = threadIdx.x % 32;
    const int spacing = 32 >> p.parts_shift, part = lane / spacing;
    const int per_row = 2 * kRuns >> p.parts_shift, count = block.rows * per_row;
    Barrier::wait(&arrived_, 0);
#pragma unroll 1
    for (int first = threadIdx.x / 32 * spacing; first < count;
         first += blockDim.x / 32 * spacing) {
      const int index = first + (lane & (spacing - 1)),
                row = least(index / per_row, block.rows - 1);
      const int run = (index & (per_row - 1)) / 2 << p.parts_shift, half = index % 2;
      const Run& from = runs_[row][run + part];
      const float2 low = from.pairs[2 * half], high = from.pairs[2 * half + 1];
      const Partial parts[1] = {{{from.state.x, from.state.y}, {{low.x, low.y, high.x, high.y}}}};
      const Partial total = Partial::sum_of(parts, spacing);
      const int column = 8 * (run + own) + 4 * half;
      if (part == 0 && index < count && column < p.head_dim)
        Target<T>(p, block, row, column).write(p, total);
    }
  }

 private:
  struct Run {
    float2 pairs[4], state;
  };

  Run runs_[kShortKvRows][kRuns + 1];
  uint64_t arrived_;
};

template <int kDim>
struct Shared {
  ShortKvShared<kDim> mainloop;
  Inbox<kDim> inbox;
};

template <class T, int kDim>
__global__ __maxnreg__(128) void cluster_kernel(const __grid_constant__ ShortKvParams p) {
  Inbox<kDim>& inbox = aligned_shared<Shared<kDim>>()->inbox;
  inbox.init();
  ShortKv<T, kDim, true> short_kv(p);
  short_kv.start();
  short_kv.attend([&](const WarpSoftmax<T>& softmax, const auto& acc) {
    inbox.send(softmax, acc, short_kv.block().rows, 1 << p.parts_shift);
    inbox.template merge<T>(p, short_kv.block());
  });
  clear_padding<T, kDim / kWarpChannels>(p);
  await_all_copies();
}

}  // namespace

void attention_cluster_sm90(const ShortKvParams& given, const Launch& launch) {
  dispatch_heads(given, [&](auto type, auto dim) {
    const auto kernel = cluster_kernel<type_of<decltype(type)>, dim>;
    ShortKvParams p = given;
    const auto grid = [&] {
      return Grid{p.num_row_blocks << p.parts_shift, 32 * dim / kWarpChannels, sizeof(Shared<dim>),
                  1 << p.parts_shift};
    };
    int device = 0;
    check(cudaGetDevice(&device), "reading the current device");
    if (!sm90::holds_cluster(kernel, grid(), device)) --p.parts_shift;
    launch_grid(kernel, grid(), launch, p);
  });
}

}  // namespace opforge
