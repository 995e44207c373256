// The gated delta rule token by token, for long sequences and for batch invariance. Eight lanes
// hold two whole columns of the state, so a token needs shuffles but no barrier. Its arithmetic is
// spelled out, so that every unrolled copy of it gives the same bits.
//
//   Tile      Per CTA of 128 threads, 128 x 32 of one head's state, in registers
//   Pipeline  Tokens are normalised 16 at a time into two stages, while the next 16 load
#include "ops/gdn/recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kLanes = 8, kTokens = kRecurrenceThreads / kLanes;
constexpr int kRuns = kNarrowKeyDim / (4 * kLanes);  ///< Of four rows, for each lane.

OPFORGE_DEVICE int lane() { return threadIdx.x % kLanes; }
/// Eight lanes stage this token of a block, and hold this pair of columns.
OPFORGE_DEVICE int team() { return threadIdx.x / kLanes; }
OPFORGE_DEVICE int first_row(int run) { return 4 * (run * kLanes + lane()); }

struct Staged {
  Vector<float, 4> q[kRuns][kLanes], k[kRuns][kLanes];
  alignas(16) float v[kRecurrenceColumns];
  float decay, beta;
};

/// This lane's part of a token, as it was loaded.
template <class T>
class Token {
 public:
  OPFORGE_DEVICE Token(const DeltaParams& p, int head, int first_column)
      : head_(head),
        q_at_(p.q.at<T>(0, p.gva_ratio.divide(head))),
        k_at_(p.k.at<T>(0, p.gva_ratio.divide(head))),
        v_at_(p.v.at<T>(0, head) + least(first_column + 4 * lane(), p.value_dim - 4)) {}

  OPFORGE_DEVICE void read(const DeltaParams& p, int t) {
    const T* q = q_at_ + t * p.q.token_stride + first_row(0);
    const T* k = k_at_ + t * p.k.token_stride + first_row(0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_row(run) >= p.key_dim) continue;
      q_[run] = load<4>(q + 4 * kLanes * run);
      k_[run] = load<4>(k + 4 * kLanes * run);
    }
    v_ = load<4>(v_at_ + t * p.v.token_stride);
    g_ = {p.g, t * p.g.row_stride + head_};
    beta_ = {p.beta, t * p.beta.row_stride + head_};
  }

  OPFORGE_DEVICE void stage(const DeltaParams& p, Staged& to) const {
    normalize(to.q, q_, p.scale, p.normalizes);
    normalize(to.k, k_, 1, p.normalizes);
    store(to.v + 4 * lane(), as_float(v_));
    if (lane() == 0) to.decay = decay_of(g_.value()), to.beta = beta_.value();
  }

 private:
  static OPFORGE_DEVICE void normalize(Vector<float, 4> (&to)[kRuns][kLanes],
                                       const Vector<T, 4> (&from)[kRuns], float scale,
                                       bool normalizes) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const float value = as_float(from[i / 4])[i % 4];
      squares = fmaf(value, value, squares);
    }
    if (normalizes) scale *= rsqrtf(warp_reduce(squares, Plus{}, kLanes) + kNormEpsilon);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Vector<float, 4> values = as_float(from[run]);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] *= scale;
      to[run][lane()] = values;
    }
  }

  int head_;
  const T *q_at_, *k_at_, *v_at_;
  Vector<T, 4> q_[kRuns] = {}, k_[kRuns] = {}, v_;
  Pending<T> g_, beta_;
};

/// This lane's rows of two columns of the state.
class Columns {
 public:
  /// Copies between the registers and `state`, which points to the first of the columns.
  template <bool kLoads>
  OPFORGE_DEVICE void move(const DeltaParams& p, float* state) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_row(run) >= p.key_dim) continue;
      float* at = state + first_row(run) * p.key_stride;
      if (p.value_stride == 1) {
#pragma unroll
        for (int i = 0; i < 4; ++i, at += p.key_stride) {
          float &left = values_[0][run][i], &right = values_[1][run][i];
          if (!kLoads) store(at, Vector<float, 2>{{left, right}});
          const auto pair = kLoads ? load<2>(at) : Vector<float, 2>{{left, right}};
          left = pair[0], right = pair[1];
        }
      } else {
#pragma unroll
        for (int j = 0; j < 2; ++j, at += p.value_stride)
          kLoads ? void(values_[j][run] = load<4>(at)) : store(at, values_[j][run]);
      }
    }
  }

  /// Makes an update that step() has recorded.
  OPFORGE_DEVICE void replay(const ReplayBuffer& rows, const float* buffer, int position,
                             int column) {
    Vector<float, 4> k[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      k[run] = load_four<true>(buffer + rows.key(position) + first_row(run),
                               rows.key_dim - first_row(run));
#pragma unroll
    for (int j = 0; j < 2; ++j)
      update(j, k, buffer[rows.update(position) + column + j], buffer[rows.decay(position)]);
  }

  /// Takes a token, and returns this lane's parts of its results. `updates` gets its u, unless
  /// null.
  OPFORGE_DEVICE Vector<float, 2> step(const Staged& token, float* updates) {
    Vector<float, 4> k[kRuns], q[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      k[run] = token.k[run][lane()], q[run] = token.q[run][lane()];
    const auto v = load<2>(token.v + 2 * team());
    const float decay = token.decay;
    Vector<float, 2> out;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float u = fmaf(-decay, warp_reduce(dot(j, k), Plus{}, kLanes), v[j]) * token.beta;
      update(j, k, u, decay);
      if (updates && lane() == 0) updates[j] = u;
      out[j] = dot(j, q);
    }
    return out;
  }

  /// Even lanes get the first column's result, and odd ones the second's.
  static OPFORGE_DEVICE float sum_of(Vector<float, 2> out) {
    const bool is_odd = lane() % 2;
    float sum = (is_odd ? out[1] : out[0]) + shuffle_xor(is_odd ? out[0] : out[1], 1);
#pragma unroll
    for (int distance = 2; distance < kLanes; distance *= 2) sum += shuffle_xor(sum, distance);
    return sum;
  }

 private:
  OPFORGE_DEVICE void update(int j, const Vector<float, 4> (&k)[kRuns], float u, float decay) {
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      float& value = values_[j][i / 4][i % 4];
      value = fmaf(k[i / 4][i % 4], u, decay * value);
    }
  }

  OPFORGE_DEVICE float dot(int j, const Vector<float, 4> (&other)[kRuns]) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i)
      sums[i % 2] = fmaf(values_[j][i / 4][i % 4], other[i / 4][i % 4], sums[i % 2]);
    return sums[0] + sums[1];
  }

  Vector<float, 4> values_[2][kRuns] = {};
};

/// By the team that staged the token: all of its update but u.
OPFORGE_DEVICE void record(const ReplayBuffer& rows, float* buffer, int position,
                           const Staged& token) {
#pragma unroll
  for (int run = 0; run < kRuns; ++run)
    store_four<true>(buffer + rows.key(position) + first_row(run), token.k[run][lane()],
                     rows.key_dim - first_row(run));
  if (lane() == 0) buffer[rows.decay(position)] = token.decay;
}

template <class T, bool kReplays>
__global__ __launch_bounds__(kRecurrenceThreads,
                             4) void scan_kernel(const OPFORGE_GRID_CONSTANT DeltaParams p) {
  __shared__ Staged stages[2][kTokens];
  __shared__ float results[2][kTokens][kRecurrenceColumns];
  const int tiles = ceil_div(p.value_dim, kRecurrenceColumns);
  const int head = blockIdx.x / tiles % p.num_v_heads;
  const int first_column = blockIdx.x % tiles * kRecurrenceColumns;
  const int column = first_column + 2 * team();
  const bool has_columns = column < p.value_dim;
  pdl_wait_and_launch();
  const Run run = p.batch.run(blockIdx.x / tiles / p.num_v_heads);
  if (run.length == 0) return;
  const auto write = [&](int first, Vector<float, 4> values) {
    if (const int own = first_column + 4 * lane(); own < p.value_dim && first + team() < run.end())
      store_floats(p.out.at<T>(first + team(), head) + own, values);
  };
  if (run.slot < 0) {
    for (int first = run.begin; first < run.end(); first += kTokens) write(first, {});
    return;
  }

  Columns state;
  float* const stored = p.state(run.slot, head) + column * p.value_stride;
  if (has_columns && run.has_state) state.move<true>(p, stored);
  float* const buffer = kReplays ? p.replay.of(run.slot, head) : nullptr;
  const ReplayPlan plan = kReplays ? take_plan(p.replay, buffer, run, first_column) : ReplayPlan{};
  for (int i = 0; i < plan.pending && has_columns; ++i)
    state.replay(p.replay, buffer, plan.first + i, column);
  if (has_columns && plan.folds) state.move<false>(p, stored);
  const auto updates = [&](int i) {
    return plan.records && has_columns ? buffer + p.replay.update(run.position + i) + column
                                       : nullptr;
  };
  Token<T> next(p, head, first_column);
  const auto read = [&](int first) { next.read(p, least(first + team(), run.end() - 1)); };
  read(run.begin);
  for (int first = run.begin, turn = 0;; first += kTokens, turn ^= 1) {
    if (first < run.end()) next.stage(p, stages[turn][team()]);
    __syncthreads();
    if (first > run.begin) write(first - kTokens, load<4>(&results[turn ^ 1][team()][4 * lane()]));
    if (first >= run.end()) break;
    if (first + kTokens < run.end()) read(first + kTokens);
    // A token's results are summed over the lanes beside the next one's work.
    const int count = least(run.end() - first, kTokens);
    if (plan.records && first_column == 0 && team() < count)
      record(p.replay, buffer, run.position + team(), stages[turn][team()]);
    const auto keep = [&](int i, Vector<float, 2> parts) {
      const float sum = Columns::sum_of(parts);
      if (lane() < 2) results[turn][i][2 * team() + lane()] = sum;
    };
    Vector<float, 2> parts = state.step(stages[turn][0], updates(0));
#pragma unroll 3
    for (int i = 1; i < count; ++i) {
      const Vector<float, 2> later = state.step(stages[turn][i], updates(i));
      keep(i - 1, parts);
      parts = later;
    }
    keep(count - 1, parts);
  }
  if (has_columns && !plan.records) state.move<false>(p, stored);
}

}  // namespace

void delta_scan_simt(const DeltaParams& p, const Launch& launch) {
  const int64_t heads = int64_t{p.batch.num_runs()} * p.num_v_heads;
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    launch_grid(p.replay.data ? scan_kernel<T, true> : scan_kernel<T, false>,
                {heads * ceil_div(p.value_dim, kRecurrenceColumns), kRecurrenceThreads}, launch, p);
  });
}

}  // namespace opforge
