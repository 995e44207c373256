// The recurrence of recurrence.cuh with its bits, for long sequences. Eight lanes hold two whole
// columns of the state, and each lane two strands of them, so a token needs shuffles but no
// barrier.
//
//   Tile      Per CTA, 128 x 32 of one head's state, in the registers of 128 threads
//   Pipeline  Tokens are staged 16 at a time into two stages, while the next 16 load. 128 more
//             threads do that, and write the results
#include "ops/gdn/recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kLanes = 8, kTokens = kRecurrenceThreads / kLanes;
static_assert(kTokens > kMostRevocable, "a whole stage is never recorded");
constexpr int kRuns = kNarrowKeyDim / (4 * kLanes);  ///< Of four rows, for each lane.

using Strands = Vector<Vector<float, 4>, kRuns>;

/// Runs alternate between the lane's two strands.
OPFORGE_DEVICE int first_row(int run, int lane) {
  return run / 2 * kPatchRows + 4 * (2 * lane + run % 2);
}

/// This lane's part of a dot product.
OPFORGE_DEVICE float dot(const Strands& a, const Strands& b) {
  float strands[2] = {};
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i)
    strands[i / 4 % 2] = fmaf(a[i / 4][i % 4], b[i / 4][i % 4], strands[i / 4 % 2]);
  return strands[0] + strands[1];
}

/// Over lanes that are `spacing` threads apart, from the given level of the tree.
OPFORGE_DEVICE float sum_over_lanes(float value, int spacing, int from = 1) {
#pragma unroll
  for (int distance = from; distance < kLanes; distance *= 2)
    value += shuffle_xor(value, distance * spacing);
  return value;
}

struct Staged {
  Vector<float, 4> q[kRuns][kLanes], k[kRuns][kLanes];
  alignas(16) float written[kRecurrenceColumns];  ///< v times its factor.
  Factors factors;
};

/// Eight lanes bring in one token of every 16, and write its results.
template <class T>
class Stager {
 public:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % kLanes; }
  static OPFORGE_DEVICE int token() { return threadIdx.x / kLanes % kTokens; }

  OPFORGE_DEVICE Stager(const DeltaParams& p, int head, int first_column)
      : p_(p), head_(head), column_(first_column + 4 * lane()) {}

  /// Nothing here may look at what it loads, which would wait for it.
  OPFORGE_DEVICE void read(int t) {
    const int k_head = p_.gva_ratio.divide(head_);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = least(first_row(run, lane()), p_.key_dim - 4);
      q_[run] = *reinterpret_cast<const Four*>(p_.q.at<T>(t, k_head) + row);
      k_[run] = *reinterpret_cast<const Four*>(p_.k.at<T>(t, k_head) + row);
    }
    v_ = *reinterpret_cast<const Four*>(p_.v.at<T>(t, head_) + least(column_, p_.value_dim - 4));
    g_ = {p_.g, t * p_.g.row_stride + head_};
    beta_ = {p_.beta, t * p_.beta.row_stride + head_};
  }

  OPFORGE_DEVICE void stage(Staged& to) const {
    Strands q, k;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const bool is_inside = first_row(run, lane()) < p_.key_dim;
      store(to.q[run][lane()].values, q[run] = floats(is_inside ? q_[run] : Four{}));
      store(to.k[run][lane()].values, k[run] = floats(is_inside ? k_[run] : Four{}));
    }
    const Factors factors(p_, sum_over_lanes(dot(q, q), 1), sum_over_lanes(dot(k, k), 1),
                          sum_over_lanes(dot(k, q), 1), decay_of(g_.value()), beta_.value());
    Vector<float, 4> v = floats(v_);
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] *= factors.write;
    store(to.written + 4 * lane(), v);
    if (lane() == 0) to.factors = factors;
  }

  /// All of the token's update but u.
  OPFORGE_DEVICE void record(float* buffer, int position, const Staged& token) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = first_row(run, lane());
      store_four<true>(buffer + p_.replay.key(position) + row, token.k[run][lane()],
                       p_.key_dim - row);
    }
    if (lane() == 0) buffer[p_.replay.decay(position)] = token.factors.decay;
  }

  OPFORGE_DEVICE void write(int t, const Vector<float, 4>& results) const {
    if (column_ < p_.value_dim) store_floats(p_.out.at<T>(t, head_) + column_, results);
  }

 private:
  using Four = Word<4 * sizeof(T)>;

  static OPFORGE_DEVICE Vector<float, 4> floats(Four four) {
    return as_float(bit_cast<Vector<T, 4>>(four));
  }

  const DeltaParams& p_;
  int head_, column_;
  Four q_[kRuns], k_[kRuns], v_;
  Pending<T> g_, beta_;
};

/// This lane's rows of two columns of the state.
class Columns {
 public:
  /// Neighbouring threads have the same rows, which halves the time of a shared memory load.
  static OPFORGE_DEVICE int lane() { return threadIdx.x / kNeighbours % kLanes; }
  static OPFORGE_DEVICE int first() {
    return 2 * (threadIdx.x / (kNeighbours * kLanes) * kNeighbours + threadIdx.x % kNeighbours);
  }

  static OPFORGE_DEVICE Strands rows_of(const Vector<float, 4> (&staged)[kRuns][kLanes]) {
    Strands rows;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) rows[run] = staged[run][lane()];
    return rows;
  }

  /// Copies between the registers and `state`, which points to the first of the columns.
  template <bool kLoads>
  OPFORGE_DEVICE void move(const DeltaParams& p, float* state) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (first_row(run, lane()) >= p.key_dim) continue;
      float* at = state + first_row(run, lane()) * p.key_stride;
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
    Strands k;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = first_row(run, lane());
      k[run] = load_four<true>(buffer + rows.key(position) + row, rows.key_dim - row);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j)
      update(j, k, buffer[rows.update(position) + column + j], buffer[rows.decay(position)]);
  }

  /// Takes a token, of which `k` has been loaded already. `updates` gets its u, unless null.
  OPFORGE_DEVICE void step(const Staged& token, const Strands& k, float* results, float* updates) {
    const Strands q = rows_of(token.q);
    const Factors factors = token.factors;
    Vector<float, 2> u = load<2>(token.written + first());
#pragma unroll
    for (int j = 0; j < 2; ++j)
      u[j] = factors.update(u[j], sum_over_lanes(dot(values_[j], k), kNeighbours));
    // One exchange leaves even lanes with the first column, and odd ones with the second.
    const bool is_second = lane() % 2;
    const float left = dot(values_[0], q), right = dot(values_[1], q);
    const float pair =
        (is_second ? right : left) + shuffle_xor(is_second ? left : right, kNeighbours);
    const float own = is_second ? u[1] : u[0];
    const float result = factors.result(own, sum_over_lanes(pair, kNeighbours, 2));
#pragma unroll
    for (int j = 0; j < 2; ++j) update(j, k, u[j], factors.decay);
    if (lane() < 2) results[first() + lane()] = result;
    if (updates && lane() < 2) updates[lane()] = own;
  }

 private:
  static constexpr int kNeighbours = 4;

  OPFORGE_DEVICE void update(int j, const Strands& k, float u, float decay) {
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      float& value = values_[j][i / 4][i % 4];
      value = fmaf(k[i / 4][i % 4], u, decay * value);
    }
  }

  Strands values_[2] = {};
};

struct Shared {
  Staged stages[2][kTokens];
  Vector<float, 4> results[2][kTokens][kLanes];
};

template <class T, bool kReplays>
__global__ __launch_bounds__(2 * kRecurrenceThreads,
                             2) void scan_kernel(const OPFORGE_GRID_CONSTANT DeltaParams p) {
  auto& stages = dynamic_shared<Shared>()->stages;
  auto& results = dynamic_shared<Shared>()->results;
  const int tiles = ceil_div(p.value_dim, kRecurrenceColumns);
  const int head = blockIdx.x / tiles % p.num_v_heads;
  const int first_column = blockIdx.x % tiles * kRecurrenceColumns;
  const bool is_stager = threadIdx.x >= kRecurrenceThreads;
  Stager<T> stager(p, head, first_column);
  const int own = stager.token();
  pdl_wait_and_launch();
  const Run run = p.batch.run(blockIdx.x / tiles / p.num_v_heads);
  if (run.length == 0) return;
  if (run.slot < 0) {
    for (int t = run.begin + own; t < run.end() && is_stager; t += kTokens) stager.write(t, {});
    return;
  }
  float* const buffer = kReplays ? p.replay.of(run.slot, head) : nullptr;
  const ReplayPlan plan = kReplays ? take_plan(p.replay, buffer, run, first_column) : ReplayPlan{};

  // Both halves meet at a barrier when a stage is full, and after the last has been used.
  if (is_stager) {
    const auto read = [&](int first) { stager.read(least(first + own, run.end() - 1)); };
    read(run.begin);
    for (int first = run.begin, turn = 0;; first += kTokens, turn ^= 1) {
      if (first < run.end()) stager.stage(stages[turn][own]);
      if (first + kTokens < run.end()) read(first + kTokens);
      meet_at_barrier();
      if (const int t = first - kTokens + own; t >= run.begin && t < run.end())
        stager.write(t, results[turn ^ 1][own][stager.lane()]);
      if (first >= run.end()) return;
      if (plan.records && first_column == 0 && own < run.length)
        stager.record(buffer, run.position + own, stages[turn][own]);
    }
  }

  Columns state;
  const int column = first_column + Columns::first();
  const bool has_columns = column < p.value_dim;
  float* const stored = p.state(run.slot, head) + column * p.value_stride;
  if (has_columns && run.has_state) state.move<true>(p, stored);
  for (int i = 0; i < plan.pending && has_columns; ++i)
    state.replay(p.replay, buffer, plan.first + i, column);
  if (has_columns && plan.folds) state.move<false>(p, stored);
  for (int left = run.length, turn = 0; left > 0; left -= kTokens, turn ^= 1) {
    meet_at_barrier();
    Strands k = Columns::rows_of(stages[turn][0].k);
    const auto step = [&](int i, float* updates) {
      const Strands next = Columns::rows_of(stages[turn][(i + 1) % kTokens].k);
      state.step(stages[turn][i], k, results[turn][i]->values, updates);
      k = next;
    };
    if (left >= kTokens) {
#pragma unroll 8
      for (int i = 0; i < kTokens; ++i) step(i, nullptr);
    } else {
      const bool records = plan.records && has_columns;
#pragma unroll 1
      for (int i = 0; i < left; ++i)
        step(i, records ? buffer + p.replay.update(run.position + i) + column : nullptr);
    }
  }
  meet_at_barrier();
  if (has_columns && !plan.records) state.move<false>(p, stored);
}

}  // namespace

void delta_scan_simt(const DeltaParams& p, const Launch& launch) {
  const int64_t heads = int64_t{p.batch.num_runs()} * p.num_v_heads;
  // Two CTAs of a long sequence on one SM would take twice as long, while other SMs may be idle. So
  // each asks for over half of the shared memory, where a launch may.
  constexpr int kLongRun = 32;
  const bool is_long = p.batch.num_tokens >= int64_t{kLongRun} * p.batch.num_seqs;
  const size_t over_half = kIsNvidia ? launch.device.shared_bytes / 2 + 1024 : 0;
  const Grid grid{heads * ceil_div(p.value_dim, kRecurrenceColumns), 2 * kRecurrenceThreads,
                  is_long ? greatest(over_half, sizeof(Shared)) : sizeof(Shared)};
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    launch_grid(p.replay.data ? scan_kernel<T, true> : scan_kernel<T, false>, grid, launch, p);
  });
}

}  // namespace opforge
