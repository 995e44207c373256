// gated_deltanet for one token per sequence, in one launch. The blocks that share a key head form a
// cluster: they all read its convolution state before one of them replaces it, and those of a value
// head add up the squares for its norm.
#include <cooperative_groups.h>

#include "ops/gdn/gating.h"
#include "ops/gdn/recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;

/// One channel of the convolution.
template <class T>
class Channel {
 public:
  OPFORGE_DEVICE Channel(const ConvParams& p, int index) : p_(p), index_(index) {}

  OPFORGE_DEVICE void prefetch(int64_t slot) const {
    prefetch_line(weights());
#pragma unroll
    for (int age = 1; age < kMaxTaps; ++age) prefetch_line(p_.history<T>(slot, age, index_));
  }

  OPFORGE_DEVICE void read(const Run& run) {
    taps_ = load<kMaxTaps>(weights());
    inputs_[0] = p_.x.row<T>(run.begin)[index_];
#pragma unroll
    for (int age = 1; age < kMaxTaps; ++age)
      inputs_[age] = run.has_state ? *p_.history<T>(run.slot, age, index_) : T{};
  }

  OPFORGE_DEVICE T result() const {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap)
      sum += widen(inputs_[kMaxTaps - 1 - tap]) * widen(taps_[tap]);
    return narrow<T>(activate<Activation::silu, Math>(sum));
  }

  OPFORGE_DEVICE void save(const Run& run) const {
#pragma unroll
    for (int age = 1; age < kMaxTaps; ++age)
      *p_.history<T>(run.slot, age, index_) = inputs_[age - 1];
  }

 private:
  OPFORGE_DEVICE const T* weights() const {
    return static_cast<const T*>(p_.weight.data) + index_ * kMaxTaps;
  }

  const ConvParams& p_;
  int index_;
  Pack<T, kMaxTaps> taps_;
  T inputs_[kMaxTaps];  ///< By age.
};

template <class T>
__global__ __launch_bounds__(kRecurrenceThreads,
                             5) void step_kernel(const __grid_constant__ StepParams p) {
  using State = Recurrence<T, 2, true>;
  constexpr int kTiles = kStepHeadDim / kRecurrenceColumns;
  static_assert(kStepHeadDim == kRecurrenceThreads);
  __shared__ Pack<T, 4> convolved[3][kStepHeadDim / 4];
  __shared__ float squares[kTiles];

  const DeltaParams& rule = p.rule;
  const int index = blockIdx.x / kTiles / rule.num_v_heads,
            head = blockIdx.x / kTiles % rule.num_v_heads;
  const int tile = blockIdx.x % kTiles, thread = threadIdx.x;
  const int k_head = rule.group.divide(head);
  Channel<T> channels[3] = {{p.conv, k_head * kStepHeadDim + thread},
                            {p.conv, (rule.num_k_heads + k_head) * kStepHeadDim + thread},
                            {p.conv, (2 * rule.num_k_heads + head) * kStepHeadDim +
                                         tile * kRecurrenceColumns + thread % kRecurrenceColumns}};
  State state(rule, head, tile);
  if (const int64_t slot = guess_slot(rule, index); slot >= 0) {
    state.prefetch(slot);
#pragma unroll
    for (const auto& channel : channels) channel.prefetch(slot);
    prefetch_line(p.gating.a_log.data), prefetch_line(p.gating.dt_bias.data);
    prefetch_line(static_cast<const T*>(p.norm_weight.data) + state.column());
  }
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();  // A block's shared memory can be written once it has started.
  await_predecessor();

  const Run run = rule.batch.run(index);
  if (run.slot < 0) return state.clear_results(run);
#pragma unroll
  for (auto& channel : channels) channel.read(run);
  const T a = p.gating.a.row<T>(index)[head], b = p.gating.b.row<T>(index)[head];
  const Pack<T, 4> z = load<4>(p.z.row<T>(index) + head * kStepHeadDim + state.column());
  state.load(run);
  const float a_log = p.gating.a_log.at<T>(head), dt_bias = p.gating.dt_bias.at<T>(head);
  const Pack<float, 4> weight = load_floats<4, T>(p.norm_weight, state.column());
#pragma unroll
  for (int i = 0; i < 3; ++i) convolved[i][thread / 4][thread % 4] = channels[i].result();
  typename State::Token token;
  token.g = log_decay<Math>(a_log, widen(a) + dt_bias);
  token.beta = sigmoid<Math>(widen(b));
  __syncthreads();
#pragma unroll
  for (int patch = 0; patch < 2; ++patch) {
    token.q[patch] = convolved[0][state.row(patch) / 4];
    token.k[patch] = convolved[1][state.row(patch) / 4];
  }
  token.v = convolved[2][state.column() % kRecurrenceColumns / 4];
  state.orient();
  Pack<float, 4> out = widen(state.step(token, 0));

  if (thread < 32) {
    const float own = out[0] * out[0] + out[1] * out[1] + out[2] * out[2] + out[3] * out[3];
    const float sum = warp_reduce(state.row(0) == 0 ? own : 0, Plus{});
    if (thread < kTiles)
      *cluster.map_shared_rank(&squares[tile], cluster.block_rank() - tile + thread) = sum;
  }
  cluster.sync();
  const float scale =
      rsqrtf(((squares[0] + squares[1]) + (squares[2] + squares[3])) / kStepHeadDim + p.eps);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    out[i] = out[i] * scale * weight[i] * activate<Activation::silu, Math>(widen(z[i]));
  state.write_result(narrow<T>(out), index);
  state.orient();
  state.save(run);
  if (cluster.block_rank() == 0) channels[0].save(run), channels[1].save(run);
  if (thread < kRecurrenceColumns) channels[2].save(run);
}

}  // namespace

void deltanet_step_sm90(const StepParams& p, const Launch& launch) {
  constexpr int kTiles = kStepHeadDim / kRecurrenceColumns;
  const Grid grid{int64_t{p.rule.batch.num_seqs} * p.rule.num_v_heads * kTiles, kRecurrenceThreads,
                  0, p.rule.group * kTiles};
  dispatch_16_bit(p.rule.dtype, [&](auto type) {
    launch_grid(step_kernel<type_of<decltype(type)>>, grid, launch, p);
  });
}

}  // namespace opforge
