// gated_deltanet for one token per sequence, in one launch: convolution, gates, the step of
// recurrence.cuh and the gated norm. The CTAs that share a key head form a cluster: they all read
// its convolution state before one of them replaces it, and those of a value head share their
// results for its norm through distributed shared memory. All has the separate kernels' bits.
//
//   Tile      Per CTA of 128 threads, 128 x 32 of one head's state; clusters of up to 16
//   Pipeline  The state is prefetched into the L2 before the PDL wait
#include "arch/sm80/mma.cuh"
#include "arch/sm90/cluster.cuh"
#include "arch/sm90/pipeline.cuh"
#include "ops/gdn/gating.h"
#include "ops/gdn/recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kTiles = kStepHeadDim / kRecurrenceColumns;

/// The results of a value head, in each of its CTAs.
class HeadResults {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  /// By every thread of the cluster.
  OPFORGE_DEVICE void init() {
    if (threadIdx.x == 0) {
      Barrier::init(&arrived_, 1);
      Barrier::arrive_and_expect_tx(&arrived_, sizeof(values_));
      cutlass::arch::fence_barrier_init();
    }
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  /// By the first warp, whose every column has a lane for each CTA.
  OPFORGE_DEVICE void send(const Vector<float, 4>& results, int column, int tile) {
    const uint32_t rank = cute::block_rank_in_cluster() / kTiles * kTiles + tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cute::store_shared_remote(__float_as_uint(results[i]),
                                sm80::shared_address(&values_[column + i]),
                                sm80::shared_address(&arrived_), rank);
    }
  }

  /// In the order of norm_simt, where eight lanes each take two vectors.
  OPFORGE_DEVICE float sum_of_squares() {
    Barrier::wait(&arrived_, 0);
    float sum = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (const float value : load<8>(values_ + 64 * half + threadIdx.x % 8 * 8).values)
        sum += value * value;
    }
    return warp_reduce(sum, Plus{}, 8);
  }

 private:
  alignas(16) float values_[kStepHeadDim];
  uint64_t arrived_;
};

/// One channel of the convolution. Its addresses are worked out before the wait.
template <class T>
class Channel {
 public:
  OPFORGE_DEVICE Channel(const ConvParams& p, const T* row, int index)
      : p_(p),
        input_(row + index),
        weights_(static_cast<const T*>(p.weight.data) + index * kMaxTaps),
        history_(static_cast<T*>(p.state) + index * p.channel_stride) {}

  OPFORGE_DEVICE void prefetch(int64_t slot) const {
    prefetch_line(weights_);
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      prefetch_line(history_ + slot * p_.slot_stride + i * p_.tap_stride);
  }

  OPFORGE_DEVICE void read(int64_t slot) {
    taps_ = load<kMaxTaps>(weights_);
    window_[kHistory] = *input_;
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      window_[i] = history_[slot * p_.slot_stride + i * p_.tap_stride];
  }

  OPFORGE_DEVICE T convolve(bool has_state) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      if (tap < kHistory && !has_state) window_[tap] = T{};
      sum += as_float(window_[tap]) * as_float(taps_[tap]);
    }
    return round_to<T>(activate<Activation::silu, Math>(sum));
  }

  OPFORGE_DEVICE void save(int64_t slot) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      history_[slot * p_.slot_stride + i * p_.tap_stride] = window_[i + 1];
  }

 private:
  const ConvParams& p_;
  const T *input_, *weights_;
  T* history_;
  Vector<T, kMaxTaps> taps_;
  T window_[kMaxTaps];
};

template <class T>
__global__ __launch_bounds__(kRecurrenceThreads, 4) void step_kernel(
    const __grid_constant__ WithTrigger<StepParams> p) {
  using State = Recurrence<T, 2, true>;
  static_assert(kStepHeadDim == kRecurrenceThreads && kDown == kTiles);
  __shared__ Vector<T, 4> convolved[3][kStepHeadDim / 4];
  __shared__ HeadResults results;

  const DeltaParams& rule = p.rule;
  const int index = blockIdx.x / kTiles / rule.num_v_heads,
            head = blockIdx.x / kTiles % rule.num_v_heads;
  const int tile = blockIdx.x % kTiles, thread = threadIdx.x;
  const int k_head = rule.gva_ratio.divide(head);
  const T* row = p.conv.x.row<T>(index);
  Channel<T> channels[3] = {{p.conv, row, k_head * kStepHeadDim + thread},
                            {p.conv, row, (rule.num_k_heads + k_head) * kStepHeadDim + thread},
                            {p.conv, row,
                             (2 * rule.num_k_heads + head) * kStepHeadDim +
                                 tile * kRecurrenceColumns + thread % kRecurrenceColumns}};
  State state(rule, head, tile);
  const T* a_at = p.gating.a.row<T>(index) + head;
  const T* b_at = p.gating.b.row<T>(index) + head;
  const T* z_at = p.z.row<T>(index) + head * kStepHeadDim + state.column();
  if (p.triggers_first) pdl_launch_dependents();
  int64_t slot = guess_slot(rule, index);
  if (slot >= 0) {
    state.prefetch(slot);
    if (thread % 4 == 0) {
#pragma unroll
      for (const auto& channel : channels) channel.prefetch(slot);
    }
    if (thread == 0) {
      prefetch_line(p.gating.a_log.data), prefetch_line(p.gating.dt_bias.data);
      prefetch_line(static_cast<const char*>(p.norm_weight.data) +
                    state.column() * (p.norm_weight.is_float ? 4 : 2));
    }
  }
  results.init();
  pdl_wait_and_launch();

  const T a = *a_at, b = *b_at;
  const Vector<T, 4> z = load<4>(z_at);
  const Pending<T> a_log(p.gating.a_log, head), dt_bias(p.gating.dt_bias, head);
  Pending<T> weight[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) weight[i] = {p.norm_weight, state.column() + i};
  // The states of the guessed slot load beside the real slot, and are nearly always the right ones.
  const auto read_states = [&] {
#pragma unroll
    for (auto& channel : channels) channel.read(slot);
    state.load({index, 1, slot, true, 0});
  };
  if (slot >= 0) read_states();
  const Run run = rule.batch.run(index);
  if (run.slot < 0) return state.clear_results(run);
  if (run.slot != slot) slot = run.slot, read_states();
  if (!run.has_state) state.load(run);
#pragma unroll
  for (int i = 0; i < 3; ++i)
    convolved[i][thread / 4][thread % 4] = channels[i].convolve(run.has_state);
  typename State::Token token;
  token.g = log_decay<Math>(a_log.value(), as_float(a) + dt_bias.value());
  token.beta = sigmoid<Math>(as_float(b));
  __syncthreads();
  cute::cluster_arrive_relaxed();  // The old convolution state has been read.
#pragma unroll
  for (int patch = 0; patch < 2; ++patch) {
    token.q[patch] = convolved[0][state.row(patch) / 4];
    token.k[patch] = convolved[1][state.row(patch) / 4];
  }
  token.v = convolved[2][state.column() % kRecurrenceColumns / 4];
  state.orient();
  Vector<float, 4> out = as_float(state.step(token, 0));

  if (thread < 32) results.send(out, state.column(), state.row(0) / 4);
  state.orient();
  state.save(run);
  cute::cluster_wait();
  if (cute::block_rank_in_cluster() == 0) channels[0].save(slot), channels[1].save(slot);
  if (thread < kRecurrenceColumns) channels[2].save(slot);
  if (thread >= 32) return;

  const float scale = rsqrtf(results.sum_of_squares() / kStepHeadDim + p.eps);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out[i] = out[i] * scale * weight[i].value() * activate<Activation::silu, Math>(as_float(z[i]));
  state.write_result(round_to<T>(out), index);
}

Grid grid_of(const StepParams& p) {
  return {int64_t{p.rule.batch.num_seqs} * p.rule.num_v_heads * kTiles, kRecurrenceThreads, 0,
          p.rule.gva_ratio * kTiles};
}

}  // namespace

bool holds_deltanet_step_sm90(const StepParams& p, int index) {
  bool holds = false;
  dispatch_16_bit(p.rule.dtype, [&](auto type) {
    holds = sm90::holds_cluster(step_kernel<type_of<decltype(type)>>, grid_of(p), index);
  });
  return holds;
}

void deltanet_step_sm90(const StepParams& p, const Launch& launch) {
  dispatch_16_bit(p.rule.dtype, [&](auto type) {
    launch_grid(step_kernel<type_of<decltype(type)>>, grid_of(p), launch, with_trigger(p, launch));
  });
}

}  // namespace opforge
