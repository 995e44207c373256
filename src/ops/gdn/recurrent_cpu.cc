// The recurrence token by token. A task is one head of one sequence. Its state is held in *strips*
// of a few vectors' width, each of which stays in the L1 for a block of tokens.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/gdn/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr int kVectors = 2;
constexpr int kStrip = kVectors * kLanes;
constexpr int kColumns = 128;  ///< Of the state, at a time.
constexpr int kTokens = 32;
constexpr int kStep = 8 * kLanes;  ///< The columns that a single token updates at a time.

template <class T>
class Recurrence {
 public:
  Recurrence(const DeltaParams& p, int head, int first_column)
      : p_(p),
        head_(head),
        first_column_(first_column),
        columns_(least(p.value_dim - first_column, kColumns)) {}

  /// A compiler may fuse other multiply-adds in step_in_place() than in a strip.
  void advance(const Run& run, bool batch_invariant) {
    float* state = p_.state(run.slot, head_) + first_column_ * p_.value_stride;
    if (run.length == 1 && run.has_state && p_.value_stride == 1 && columns_ % kStep == 0 &&
        !batch_invariant && !p_.replay.data)
      return step_in_place(state, run.begin);
    if (!run.has_state || columns_ % kStrip != 0)
      memset(state_, 0, sizeof(Vec) * kVectors * p_.key_dim * ceil_div(columns_, kStrip));
    if (run.has_state) move_state</*kLoads=*/true>(state);
    const ReplayPlan plan = p_.replay.data ? replay(run) : ReplayPlan{};
    if (plan.folds) move_state</*kLoads=*/false>(state);
    for (int first = run.begin; first < run.end(); first += kTokens) {
      const int count = least(run.end() - first, kTokens);
      for (int i = 0; i < count; ++i) read(tokens_[i], first + i);
      for (int i = 0; i < count && plan.records; ++i) record(tokens_[i], run, run.position + i);
      for (int column = 0; column < columns_; column += kStrip) advance_strip(column, first, count);
    }
    if (!plan.records) move_state</*kLoads=*/false>(state);
  }

 private:
  struct Token {
    float q[kMaxKeyDim], k[kMaxKeyDim];
    float decay, beta;
    float* update;  ///< Its u in the replay buffer, from this task's first column; or null.
  };
  static constexpr int kReplayed = -1;  ///< For the number of a token whose u is known.
  static_assert(kTokens >= kMostReplayRows);

  /// Through advance_strip(), and so with the bits that the tokens gave when they came.
  ReplayPlan replay(const Run& run) {
    const ReplayBuffer& rows = p_.replay;
    float* buffer = rows.of(run.slot, head_);
    const ReplayPlan plan = rows.plan(run, buffer[rows.mark(first_column_)]);
    for (int column = 0; column < columns_; column += ReplayBuffer::kMarkedColumns)
      buffer[rows.mark(first_column_ + column)] = bit_cast<float>(plan.mark);
    for (int i = 0; i < plan.pending; ++i) {
      Token& token = tokens_[i];
      for (float* to : {token.q, token.k})
        memcpy(to, buffer + rows.key(plan.first + i), p_.key_dim * sizeof(float));
      token.decay = buffer[rows.decay(plan.first + i)];
      token.update = buffer + rows.update(plan.first + i) + first_column_;
    }
    for (int column = 0; column < columns_ && plan.pending > 0; column += kStrip)
      advance_strip(column, kReplayed, plan.pending);
    return plan;
  }

  void record(Token& token, const Run& run, int position) const {
    float* buffer = p_.replay.of(run.slot, head_);
    memcpy(buffer + p_.replay.key(position), token.k, p_.key_dim * sizeof(float));
    buffer[p_.replay.decay(position)] = token.decay;
    token.update = buffer + p_.replay.update(position) + first_column_;
  }

  Vec& at(int row, int column) {
    return state_[(column / kStrip * p_.key_dim + row) * kVectors + column / kLanes % kVectors];
  }

  template <bool kLoads>
  void move_state(float* state) {
    const auto move = [](Vec& ours, float* theirs, auto n) {
      kLoads ? void(ours = load_streaming(theirs, n)) : store(theirs, ours, n);
    };
    if (p_.value_stride == 1) {
      for (int row = 0; row < p_.key_dim; ++row) {
        sweep(0, columns_, [&](int column, auto n) {
          move(at(row, column), state + row * p_.key_stride + column, n);
        });
      }
      return;
    }
    sweep(0, columns_, [&](int column, int width) {
      sweep(0, p_.key_dim, [&](int row, auto height) {
        Vec square[kLanes] = {};
        for (int i = 0; i < height && !kLoads; ++i) square[i] = at(row + i, column);
        if (!kLoads) transpose(square);
        for (int i = 0; i < width; ++i)
          move(square[i], state + (column + i) * p_.value_stride + row, height);
        if (kLoads) transpose(square);
        for (int i = 0; i < height && kLoads; ++i) at(row + i, column) = square[i];
      });
    });
  }

  void normalize(float* to, const T* from, float scale) const {
    if (p_.normalizes) scale /= __builtin_sqrtf(sum_squares(from, p_.key_dim) + kNormEpsilon);
    transform(to, 0, p_.key_dim, [&](int64_t i, auto n) { return load(from + i, n) * scale; });
  }

  void read(Token& token, int t) const {
    normalize(token.q, p_.q.at<T>(t, head_ / p_.gva_ratio), p_.scale);
    normalize(token.k, p_.k.at<T>(t, head_ / p_.gva_ratio), 1);
    const float g = p_.g.at<T>(t * p_.g.row_stride + head_);
    token.decay = g < -87 ? 0 : Math::exp(g);  // A subnormal would be slow.
    token.update = nullptr;
    token.beta = p_.beta.at<T>(t * p_.beta.row_stride + head_);
    for (int i = 0; i < columns_; i += kLineBytes / sizeof(T))
      __builtin_prefetch(p_.v.at<T>(t, head_) + first_column_ + i);
  }

  /// For one token the state is read and then updated where it lies. The second pass finds it in
  /// the cache, and meanwhile fetches the next head's.
  void step_in_place(float* state, int t) {
    constexpr int kCount = kStep / kLanes;
    const Token& token = tokens_[0];
    read(tokens_[0], t);
    const int64_t stride = p_.key_stride, next_head = p_.head_stride * int64_t{sizeof(float)};
    const Vec decay = broadcast(token.decay);
    for (int column = 0; column < columns_; column += kStep) {
      Vec u[kCount] = {};
      Vec sums[kCount] = {};
      for (int row = 0; row < p_.key_dim; ++row) {
        const float* from = state + row * stride + column;
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j)
          u[j] += load_streaming(from + j * kLanes, Full{}) * token.k[row];
      }
      const T* v = p_.v.at<T>(t, head_) + first_column_ + column;
#pragma GCC unroll 8
      for (int j = 0; j < kCount; ++j) u[j] = (load(v + j * kLanes) - decay * u[j]) * token.beta;
      for (int row = 0; row < p_.key_dim; ++row) {
        const Vec k = broadcast(token.k[row]);
        const Vec q = broadcast(token.q[row]);
#pragma GCC unroll 8
        for (int j = 0; j < kCount; ++j) {
          float* at = state + row * stride + column + j * kLanes;
          prefetch_ahead(at, next_head);
          const Vec updated = load(at) * decay + k * u[j];
          store(at, updated);
          sums[j] += updated * q;
        }
      }
      T* out = p_.out.at<T>(t, head_) + first_column_ + column;
#pragma GCC unroll 8
      for (int j = 0; j < kCount; ++j) store(out + j * kLanes, sums[j]);
    }
  }

  /// One pass over the strip per token: it is updated, and read with q and with the next key.
  void advance_strip(int column, int first, int count) {
    Vec* strip = &at(0, column);
    const int rows = p_.key_dim;
    const int width = least(columns_ - column, kStrip);
    Vec recalled[kVectors] = {};
    for (int row = 0; row < rows; ++row) {
      for (int j = 0; j < kVectors; ++j)
        recalled[j] += strip[row * kVectors + j] * tokens_[0].k[row];
    }
    for (int i = 0; i < count; ++i) {
      const Token& token = tokens_[i];
      const float* next_key = tokens_[least(i + 1, count - 1)].k;
      const Vec decay = broadcast(token.decay);
      Vec values[kVectors] = {};
      if (first == kReplayed) {
        sweep(0, width,
              [&](int64_t j, auto n) { values[j / kLanes] = load(token.update + column + j, n); });
      } else {
        const T* v = p_.v.at<T>(first + i, head_) + first_column_ + column;
        sweep(0, width, [&](int64_t j, auto n) { values[j / kLanes] = load(v + j, n); });
        for (int j = 0; j < kVectors; ++j)
          values[j] = (values[j] - decay * recalled[j]) * token.beta;
        if (token.update)
          sweep(0, width, [&](int64_t j, auto n) {
            store(token.update + column + j, values[j / kLanes], n);
          });
      }
      Vec u[kVectors];
      Vec sums[kVectors] = {};
      for (int j = 0; j < kVectors; ++j) u[j] = values[j], recalled[j] = Vec{};
#pragma GCC unroll 4
      for (int row = 0; row < rows; ++row) {
        const Vec k = broadcast(token.k[row]);
        const Vec q = broadcast(token.q[row]);
        const Vec next = broadcast(next_key[row]);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) {
          const Vec updated = strip[row * kVectors + j] * decay + k * u[j];
          strip[row * kVectors + j] = updated;
          sums[j] += updated * q;
          recalled[j] += updated * next;
        }
      }
      if (first == kReplayed) continue;
      for (int j = 0; j < kVectors; ++j) values[j] = sums[j];
      T* out = p_.out.at<T>(first + i, head_) + first_column_ + column;
      sweep(0, width, [&](int64_t j, auto n) { store(out + j, values[j / kLanes], n); });
    }
  }

  const DeltaParams& p_;
  int head_, first_column_, columns_;
  Vec state_[kMaxKeyDim * kColumns / kLanes];
  Token tokens_[kTokens];
};

}  // namespace

void delta_recurrent_cpu(const DeltaParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    const int64_t tasks = int64_t{p.batch.num_runs()} * p.num_v_heads;
    const auto advance = [&](int64_t task) {
      const Run run = p.batch.run(static_cast<int>(task / p.num_v_heads));
      const auto head = static_cast<int>(task % p.num_v_heads);
      for (int token = run.begin; token < run.end() && run.slot < 0; ++token) {
        memset(p.out.at<T>(token, head), 0, p.value_dim * sizeof(T));
      }
      if (run.slot < 0 || run.length == 0) return;
      for (int column = 0; column < p.value_dim; column += kColumns)
        Recurrence<T>(p, head, column).advance(run, launch.device.batch_invariant);
    };
    // Single tokens cost the same, and a thread that takes consecutive heads can fetch ahead.
    const int64_t cost = int64_t{p.key_dim} * p.value_dim;
    p.batch.num_tokens <= p.batch.num_seqs ? parallel_for(launch, tasks, cost, advance)
                                           : parallel_tasks(launch, tasks, cost, advance);
  });
}

}  // namespace opforge::OPFORGE_ISA
