// gated_deltanet with a replay buffer, for decode and drafts, in one launch. A CTA loads a head's
// state, replays the updates that wait, and takes the new tokens. It stores the state only when the
// buffer is full, so most steps move half as many bytes. Eight lanes hold four whole columns, and a
// token needs shuffles but no barrier.
//
//   Tile      Per CTA of 256 threads, one head's 128 x 128, in registers
//   Pipeline  All else comes by cp.async beside the state, for a guessed slot and position. The
//             first CTAs prefetch before the PDL wait, and each prefetches for one that starts
//             later
#include "arch/sm80/mma.cuh"
#include "ops/gdn/gating.h"
#include "ops/gdn/recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;

using Four = Vector<float, 4>;

constexpr int kDim = kStepHeadDim, kWarps = 8, kThreads = 32 * kWarps, kCtasPerSm = 2;
static_assert(kDim == 4 * 32 && kMostRevocable <= kWarps, "a warp holds a row of a token");
enum Part { kQuery, kKey, kValue, kParts };

struct ReplayParams : StepParams {
  Divisor heads;
  Heads qkv, a, b, gate;
  int resident_ctas;
  bool triggers_first;
};

/// Keys and queries are normalised. The results replace the values.
struct Token {
  Four rows[kParts][32];
  alignas(16) float decay;
  float beta;
};

/// This lane's 16 rows of four columns of the state.
class Columns {
  static constexpr int kAcross = 4, kDown = 8, kRuns = kDim / (4 * kDown);

 public:
  static OPFORGE_DEVICE int quad() { return threadIdx.x / 32 * kAcross + threadIdx.x % kAcross; }
  static OPFORGE_DEVICE int down() { return threadIdx.x / kAcross % kDown; }

  /// Calls f(values, address) for each row.
  template <class F>
  OPFORGE_DEVICE void for_each_row(float* state, F f) {
    state += 4 * (down() * kDim + quad());
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i)
      f(values_[i / 4][i % 4], state + (i / 4 * 4 * kDown + i % 4) * kDim);
  }

  OPFORGE_DEVICE void update(const Four* key, const Four u, float decay) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Four k = key[run * kDown + down()];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& value = values_[run][i / 4][i % 4];
        value = fmaf(k[i / 4], u[i % 4], decay * value);
      }
    }
  }

  /// As in recurrence.cuh, from the state before the token's update. Returns its u.
  OPFORGE_DEVICE Four read(const Token& token, Four& out) const {
    Four u = token.rows[kValue][quad()], by_key{}, by_query{};
    float overlap = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Four q = token.rows[kQuery][run * kDown + down()],
                 k = token.rows[kKey][run * kDown + down()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        overlap += k[i] * q[i];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          by_key[j] += values_[run][i][j] * k[i];
          by_query[j] += values_[run][i][j] * q[i];
        }
      }
    }
    overlap = sum_down(overlap);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      u[j] = fmaf(-token.decay, sum_down(by_key[j]), u[j]) * token.beta;
      out[j] = fmaf(overlap, u[j], token.decay * sum_down(by_query[j]));
    }
    return u;
  }

 private:
  static OPFORGE_DEVICE float sum_down(float value) {
#pragma unroll
    for (int d = kAcross; d < kAcross * kDown; d *= 2) value += shuffle_xor(value, d);
    return value;
  }

  Four values_[kRuns][4];
};

OPFORGE_DEVICE float sum_of_squares(const Four& x) {
  return warp_reduce(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3], Plus{});
}

/// The convolution of one head's query, key and value.
template <class T>
class Convolution {
  static constexpr int kChunks = kDim / 8, kRowChunks = kParts * kChunks;
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;

 public:
  struct Shared {
    alignas(16) Vector<T, 4> window[kHistory + kMostRevocable][kParts][32];
    Vector<T, 4 * kMaxTaps> taps[kParts][32];
  };

  OPFORGE_DEVICE Convolution(const ReplayParams& p, int head, int first_token)
      : p_(p), head_(head), k_head_(p.rule.gva_ratio.divide(head)) {
    const int chunk = threadIdx.x % kRowChunks, tap_chunk = threadIdx.x % (kMaxTaps * kRowChunks);
    channel_ = first_channel(chunk / kChunks) + chunk % kChunks * 8;
    x_ = p.qkv.at<T>(first_token, 0) + channel_;
    taps_ = static_cast<const T*>(p.conv.weight.data) +
            first_channel(tap_chunk / (kMaxTaps * kChunks)) * kMaxTaps +
            tap_chunk % (kMaxTaps * kChunks) * 8;
  }

  OPFORGE_DEVICE void prefetch(const Run& run) const {
    if (threadIdx.x % 4 != 0) return;
    prefetch_line(taps_);
    if (const int t = first_row() - kHistory; t < 0) prefetch_line(input(run, t));
  }

  OPFORGE_DEVICE void copy(Shared& shared, const Run& run) const {
    if (threadIdx.x < kMaxTaps * kRowChunks)
      sm80::copy_async(reinterpret_cast<uint4*>(shared.taps) + threadIdx.x, taps_, true);
    if (first_row() == kRowsAtOnce) return;
    auto* to = reinterpret_cast<uint4*>(shared.window) + threadIdx.x;
#pragma unroll 1
    for (int t = first_row() - kHistory; t < run.length;
         t += kRowsAtOnce, to += kRowsAtOnce * kRowChunks)
      sm80::copy_async(to, input(run, t), t >= -run.position);
  }

  /// By one warp.
  OPFORGE_DEVICE Four apply(const Shared& shared, const Run& run, int t, int part) const {
    const int lane = threadIdx.x % 32;
    // The ring has room for this beside the history that the key's other heads may yet read.
    if (part == kValue || head_ == k_head_ * p_.rule.gva_ratio) {
      store(p_.conv.history<T>(run.slot, run.position + t, first_channel(part) + 4 * lane),
            shared.window[kHistory + t][part][lane]);
    }
    const Vector<T, 4 * kMaxTaps> taps = shared.taps[part][lane];
    Four x{};
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      const Four input = as_float(load<4>(shared.window[t + tap][part][lane].values));
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] += input[i] * as_float(taps[i * kMaxTaps + tap]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = activate<Activation::silu, Math>(x[i]);
    return as_float(round_to<T>(x));
  }

 private:
  static OPFORGE_DEVICE int first_row() { return threadIdx.x / kRowChunks; }
  OPFORGE_DEVICE int first_channel(int part) const {
    return (part * p_.rule.num_k_heads + (part == kValue ? head_ : k_head_)) * kDim;
  }
  OPFORGE_DEVICE const T* input(const Run& run, int t) const {
    return t < 0 ? p_.conv.history<T>(run.slot, run.position + t, channel_)
                 : x_ + t * p_.qkv.token_stride;
  }

  const ReplayParams& p_;
  int head_, k_head_, channel_;
  const T *x_, *taps_;
};

/// From indices that may be stale.
OPFORGE_DEVICE Run guess_run(const Batch& batch, int index) {
  return batch.even_run(index, batch.slots.present ? peek(batch.slots, index) : index,
                        peek(batch.seq_lens, index));
}

/// By one warp.
OPFORGE_DEVICE void prefetch_head(const DeltaParams& rule, int64_t slot, int head) {
  constexpr int kPieces = 16, kPiece = kDim * kDim / kPieces;
  const int lane = threadIdx.x % 32;
  if (slot < 0 || lane > kPieces) return;
  prefetch_early(
      lane < kPieces ? rule.state(slot, head) + lane * kPiece : rule.replay.of(slot, head),
      sizeof(float) * (lane < kPieces ? kPiece : rule.replay.size()));
}

template <class T>
__global__ __launch_bounds__(kThreads, kCtasPerSm) void replay_kernel(
    const __grid_constant__ ReplayParams p) {
  __shared__ typename Convolution<T>::Shared inputs;
  __shared__ Token tokens[kMostRevocable];
  Four* const staged = dynamic_shared<Four>();
  const DeltaParams& rule = p.rule;
  const Batch& batch = rule.batch;
  const ReplayBuffer& replay = rule.replay;
  const int index = p.heads.divide(blockIdx.x), head = p.heads.remainder(blockIdx.x);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (p.triggers_first) pdl_launch_dependents();

  Run run = guess_run(batch, index);
  const Convolution<T> convolution(p, head, run.begin);
  // The last warp gates a token in each lane, and in the end each warp norms one.
  const int gated = run.begin + least(lane, run.length - 1), own = least(warp, run.length - 1);
  const T *a_at = p.a.at<T>(gated, head), *b_at = p.b.at<T>(gated, head);
  const T* z_at = p.gate.at<T>(run.begin + own, head) + 4 * lane;
  T* const out = rule.out.at<T>(run.begin + own, head) + 4 * lane;
  if (blockIdx.x < p.resident_ctas && run.slot >= 0) {
    convolution.prefetch(run);
    if (warp == 0) prefetch_head(rule, run.slot, head);
    if (warp == 1) {
      prefetch_line(p.gating.a_log.data), prefetch_line(p.gating.dt_bias.data);
      prefetch_line(static_cast<const char*>(p.norm_weight.data) +
                    lane * (p.norm_weight.is_float ? 16 : 8));
    }
  }
  pdl_wait_and_launch();

  const Indices::Pending slot = batch.slots.fetch(index), seq_len = batch.seq_lens.fetch(index);
  const T a = *a_at, b = *b_at;
  const Pending<T> a_log(p.gating.a_log, head), dt_bias(p.gating.dt_bias, head);
  const Vector<T, 4> z = load<4>(z_at);
  Columns state;
  for (;; sm80::await_all_copies()) {
    if (run.slot >= 0) {
      convolution.copy(inputs, run);
#pragma unroll 1
      for (int i = threadIdx.x; i < replay.size() / 4; i += kThreads)
        sm80::copy_async(staged + i, replay.of(run.slot, head) + 4 * i, true);
      state.for_each_row(rule.state(run.slot, head), [](Four& x, float* at) { x = load<4>(at); });
    }
    const Run guess = run;
    run = batch.even_run(index, batch.slots.present ? slot.value() : index, seq_len.value());
    if (run.slot == guess.slot && run.position == guess.position) break;
  }
  if (run.slot < 0) return store(out, Vector<T, 4>{});
  if (const unsigned later = blockIdx.x + p.resident_ctas; warp == kWarps - 2 && later < gridDim.x)
    prefetch_head(rule, guess_run(batch, p.heads.divide(later)).slot, p.heads.remainder(later));
  if (warp == kWarps - 1 && lane < run.length) {
    tokens[lane].decay = decay_of(log_decay<Math>(a_log.value(), as_float(a) + dt_bias.value()));
    tokens[lane].beta = sigmoid<Math>(as_float(b));
  }
  sm80::await_all_copies();
  __syncthreads();

  float* const buffer = replay.of(run.slot, head);
#pragma unroll 1
  for (unsigned i = warp; i < kParts * run.length; i += kWarps) {
    const int t = i / kParts, part = i % kParts;
    Four x = convolution.apply(inputs, run, t, part);
    const float norm = rsqrtf(sum_of_squares(x) + kNormEpsilon);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      x[j] *= part == kQuery ? rule.scale * norm : part == kKey ? norm : 1;
    tokens[t].rows[part][lane] = x;
    if (part == kKey) store(buffer + replay.key(run.position + t) + 4 * lane, x);
  }
  const float* const rows = staged->values;
  const ReplayPlan plan = replay.plan(run, rows[replay.mark(0)]);
  if (warp == kWarps - 1) {
    if (lane < kDim / ReplayBuffer::kMarkedColumns)
      buffer[replay.mark(0) + lane] = bit_cast<float>(plan.mark);
    if (lane < run.length) buffer[replay.decay(run.position + lane)] = tokens[lane].decay;
  }
  if (!run.has_state) state = {};
#pragma unroll 1
  for (int position = plan.first; position < run.position; ++position) {
    const unsigned key = replay.key(position);
    state.update(staged + key / 4, staged[(key + kDim) / 4 + Columns::quad()],
                 rows[key + 2 * kDim]);
  }
  if (plan.folds)
    state.for_each_row(rule.state(run.slot, head), [](Four& x, float* at) { store(at, x); });
  const Four weight = load_floats<4, T>(p.norm_weight, 4 * lane);
  __syncthreads();

#pragma unroll 1
  for (int t = 0;; ++t) {
    Four result;
    const Four u = state.read(tokens[t], result);
    __syncwarp();
    if (Columns::down() == 0) {
      tokens[t].rows[kValue][Columns::quad()] = result;
      store(buffer + replay.update(run.position + t) + 4 * Columns::quad(), u);
    }
    if (t + 1 == run.length) break;
    state.update(tokens[t].rows[kKey], u, tokens[t].decay);
  }
  __syncthreads();
  if (warp >= run.length) return;

  Four x = as_float(round_to<T>(tokens[warp].rows[kValue][lane]));
  const float scale = rsqrtf(sum_of_squares(x) / kDim + p.eps);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    x[i] = x[i] * scale * weight[i] * activate<Activation::silu, Math>(as_float(z[i]));
  store_floats(out, x);
}

/// Of a matrix. Their addresses take far fewer instructions.
Heads in_heads(const Rows& rows, int head_dim) {
  Heads heads;
  heads.data = rows.data, heads.token_stride = rows.offsets(1), heads.head_stride = head_dim;
  return heads;
}

}  // namespace

void deltanet_replay_sm80(const StepParams& p, const Launch& launch) {
  const DeltaParams& rule = p.rule;
  const Grid grid{int64_t{rule.batch.num_seqs} * rule.num_v_heads, kThreads,
                  sizeof(float) * rule.replay.size()};
  const ReplayParams params{p,
                            Divisor(rule.num_v_heads),
                            in_heads(p.conv.x, kDim),
                            in_heads(p.gating.a, 1),
                            in_heads(p.gating.b, 1),
                            in_heads(p.z, kDim),
                            kCtasPerSm * launch.device.num_units,
                            launch.constant_weights};
  dispatch_16_bit(rule.dtype, [&](auto type) {
    launch_grid(replay_kernel<type_of<decltype(type)>>, grid, launch, params);
  });
}

}  // namespace opforge
