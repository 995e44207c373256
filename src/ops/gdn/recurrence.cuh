// The recurrence, one token at a time.
//
// Columns of the state are independent, so a CTA keeps 32 of them in registers. A token needs one
// exchange among its threads, because the output follows from the state before the update:
//   u = beta (v - decay S^T k),   out = decay S^T q + (k . q) u.
// Every kernel that goes token by token gives the same bits, which batch invariance rests on. A sum
// over the rows has 16 *strands*: strand s takes rows 4s to 4s + 3 of every 64, in order, and the
// strands are then added in a binary tree, neighbours first.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/gdn/params.h"

namespace opforge::simt {

// A thread holds *patches* of 4 x 4, so that either orientation of the state loads in vectors.
inline constexpr int kRecurrenceThreads = 128;
inline constexpr int kAcross = 8;                  ///< Threads side by side.
inline constexpr int kDown = kWarpSize / kAcross;  ///< Lanes of a warp below each other.
inline constexpr int kRecurrenceColumns = 4 * kAcross;
inline constexpr int kPatchRows =
    4 * kRecurrenceThreads / kAcross;  ///< Between a thread's patches.

/// Four elements of a row that has `count` left. The others read as zeros.
template <bool kAligned, class T>
OPFORGE_DEVICE Vector<T, 4> load_four(const T* from, int count) {
  Vector<T, 4> vec{};
  if (kAligned && count > 0) vec = load<4>(from);
#pragma unroll
  for (int i = 0; i < 4 && !kAligned; ++i) {
    if (i < count) vec[i] = from[i];
  }
  return vec;
}

template <bool kAligned, class T>
OPFORGE_DEVICE void store_four(T* to, const Vector<T, 4>& vec, int count) {
  if (kAligned && count > 0) store(to, vec);
#pragma unroll
  for (int i = 0; i < 4 && !kAligned; ++i) {
    if (i < count) to[i] = vec[i];
  }
}

/// A coefficient on its way from memory. Converting it at once would wait for it.
template <class T>
struct Pending {
  uint32_t bits;
  bool is_float;

  Pending() = default;
  OPFORGE_DEVICE Pending(const Coefficients& from, int64_t index)
      : is_float(sizeof(T) > 2 || from.is_float) {
    bits = is_float ? static_cast<const uint32_t*>(from.data)[index]
                    : static_cast<const uint16_t*>(from.data)[index];
  }

  OPFORGE_DEVICE float value() const {
    if constexpr (sizeof(T) == 2) {
      if (!is_float) return as_float(T{static_cast<uint16_t>(bits)});
    }
    return bit_cast<float>(bits);
  }
};

/// An error in a weak decay would add up over the tokens that it lets through.
OPFORGE_DEVICE float decay_of(float g) { return g > -0.5f ? 1 + expm1f(g) : expf(g); }

/// A token's scalars, from the dot products of its q and k.
struct alignas(16) Factors {
  float decay, read, query, own, write;

  Factors() = default;
  OPFORGE_DEVICE Factors(const DeltaParams& p, float qq, float kk, float kq, float decay,
                         float beta)
      : decay(decay) {
    const float q_scale = p.scale * (p.normalizes ? rsqrtf(qq + kNormEpsilon) : 1);
    const float k_scale = p.normalizes ? rsqrtf(kk + kNormEpsilon) : 1;
    write = beta * k_scale, read = -decay * k_scale * write;
    query = decay * q_scale, own = kq * q_scale;
  }

  /// From write * v and S^T k. It holds the norm of k once more, so that k needs none.
  OPFORGE_DEVICE float update(float written, float state_k) const {
    return fmaf(read, state_k, written);
  }
  OPFORGE_DEVICE float result(float u, float state_q) const {
    return fmaf(own, u, query * state_q);
  }
};

template <class T, int kPatches, bool kAligned>
class Recurrence {
 public:
  struct Token {
    Vector<T, 4> q[kPatches], k[kPatches], v;
    float g, beta;
  };

  /// Neighbouring lanes hold neighbours in memory.
  OPFORGE_DEVICE Recurrence(const DeltaParams& p, int head, int tile) : p_(p), head_(head) {
    const int lane = threadIdx.x % kWarpSize;
    across_ = is_transposed() ? lane / kDown : lane % kAcross;
    row_ =
        4 * (threadIdx.x / kWarpSize * kDown + (is_transposed() ? lane % kDown : lane / kAcross));
    column_ = tile * kRecurrenceColumns + 4 * across_;
  }

  OPFORGE_DEVICE int row(int patch) const { return row_ + patch * kPatchRows; }
  OPFORGE_DEVICE int column() const { return column_; }

  OPFORGE_DEVICE void clear_results(const Run& run) const {
    for (int token = run.begin + row_ / 4; token < run.end();
         token += kRecurrenceThreads / kAcross) {
      store_four<kAligned>(p_.out.at<T>(token, head_) + column_, Vector<T, 4>{}, columns_left());
    }
  }

  /// Lanes do not share a prefetch as they do a load, so one in each 32 bytes asks.
  OPFORGE_DEVICE void prefetch(int64_t slot) const {
    if ((is_transposed() ? row_ : column_) % 8 != 0) return;
    for_each_line(slot, [](int, int, const float* line, int count) {
      if (count > 0) prefetch_line(line);
    });
  }

  /// In the order of memory, until orient().
  OPFORGE_DEVICE void load(const Run& run) {
    for_each_line(run.slot, [&](int patch, int i, const float* line, int count) {
      state_[patch][i] = load_four<kAligned>(line, run.has_state ? count : 0);
    });
  }

  OPFORGE_DEVICE void save(const Run& run) const {
    for_each_line(run.slot, [&](int patch, int i, float* line, int count) {
      store_four<kAligned>(line, state_[patch][i], count);
    });
  }

  /// Between the order of memory and state_[patch][row][column].
  OPFORGE_DEVICE void orient() {
    if (!is_transposed()) return;
#pragma unroll
    for (auto& patch : state_) {
      const Vector<float, 4> lines[4] = {patch[0], patch[1], patch[2], patch[3]};
#pragma unroll
      for (int i = 0; i < 4; ++i) patch[i] = {{lines[0][i], lines[1][i], lines[2][i], lines[3][i]}};
    }
  }

  OPFORGE_DEVICE Token read(int t) const {
    const int k_head = p_.gva_ratio.divide(head_);
    Token token;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      token.q[patch] = load_four<kAligned>(p_.q.at<T>(t, k_head) + row(patch), rows_left(patch));
      token.k[patch] = load_four<kAligned>(p_.k.at<T>(t, k_head) + row(patch), rows_left(patch));
    }
    token.v = load_four<kAligned>(p_.v.at<T>(t, head_) + column_, columns_left());
    token.g = p_.g.at<T>(t * p_.g.row_stride + head_);
    token.beta = p_.beta.at<T>(t * p_.beta.row_stride + head_);
    return token;
  }

  /// Makes an update that step() has recorded.
  OPFORGE_DEVICE void replay(const float* buffer, int position) {
    Vector<float, 4> keys[kPatches];
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch)
      keys[patch] =
          load_four<true>(buffer + p_.replay.key(position) + row(patch), rows_left(patch));
    update(keys, load_four<true>(buffer + p_.replay.update(position) + column_, columns_left()),
           buffer[p_.replay.decay(position)]);
  }

  /// Takes token number `t`, and returns its results for this thread's columns. With a `buffer`, it
  /// records its update there.
  OPFORGE_DEVICE Vector<T, 4> step(const Token& token, int t, float* buffer = nullptr,
                                   int position = 0) {
    Sums sums{};
    Vector<float, 4> keys[kPatches];
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const Vector<float, 4> q = as_float(token.q[patch]);
      const Vector<float, 4> k = keys[patch] = as_float(token.k[patch]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[kKK] = fmaf(k[i], k[i], sums[kKK]);
        sums[kQQ] = fmaf(q[i], q[i], sums[kQQ]);
        sums[kKQ] = fmaf(k[i], q[i], sums[kKQ]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sums[kStateK + j] = fmaf(state_[patch][i][j], k[i], sums[kStateK + j]);
          sums[kStateQ + j] = fmaf(state_[patch][i][j], q[i], sums[kStateQ + j]);
        }
      }
    }
    const float decay = decay_of(token.g);
    sums = sum_over_rows(sums, t);
    const Factors factors(p_, sums[kQQ], sums[kKK], sums[kKQ], decay, token.beta);

    Vector<float, 4> u = as_float(token.v), out;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      u[j] = factors.update(factors.write * u[j], sums[kStateK + j]);
      out[j] = factors.result(u[j], sums[kStateQ + j]);
    }
    update(keys, u, decay);
    if (buffer) {
#pragma unroll
      for (int patch = 0; patch < kPatches && column_ == 0; ++patch)
        store_four<true>(buffer + p_.replay.key(position) + row(patch), keys[patch],
                         rows_left(patch));
      if (row_ == 0)
        store_four<true>(buffer + p_.replay.update(position) + column_, u, columns_left());
      if (row_ + column_ == 0) buffer[p_.replay.decay(position)] = decay;
    }
    return round_to<T>(out);
  }

  OPFORGE_DEVICE void write_result(const Vector<T, 4>& result, int t) const {
    if (row_ == 0) store_four<kAligned>(p_.out.at<T>(t, head_) + column_, result, columns_left());
  }

 private:
  // What is summed over the rows: S^T k and S^T q for four columns, and three dot products.
  enum { kStateK = 0, kStateQ = 4, kKK = 8, kQQ, kKQ, kSums };
  using Sums = Vector<float, 12>;

  OPFORGE_DEVICE int columns_left() const { return p_.value_dim - column_; }
  OPFORGE_DEVICE int rows_left(int patch) const { return p_.key_dim - row(patch); }
  OPFORGE_DEVICE bool is_transposed() const { return p_.value_stride != 1; }

  OPFORGE_DEVICE void update(const Vector<float, 4> (&keys)[kPatches], const Vector<float, 4>& u,
                             float decay) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& value = state_[patch][i / 4][i % 4];
        value = fmaf(keys[patch][i / 4], u[i % 4], decay * value);
      }
    }
  }

  /// Calls f(patch, i, address, count) for each line of four values that are adjacent in memory.
  template <class F>
  OPFORGE_DEVICE void for_each_line(int64_t slot, F f) const {
    float* corner = p_.state(slot, head_) + row_ * p_.key_stride + column_ * p_.value_stride;
    const int64_t stride = is_transposed() ? p_.value_stride : p_.key_stride;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int lines = is_transposed() ? columns_left() : rows_left(patch);
      const int count = is_transposed() ? rows_left(patch) : columns_left();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        f(patch, i, corner + patch * kPatchRows * p_.key_stride + i * stride,
          (kAligned ? 0 : i) < lines ? count : 0);
      }
    }
  }

  /// Consecutive tokens use different halves of the exchange, so that one barrier is enough.
  OPFORGE_DEVICE Sums sum_over_rows(Sums sums, int t) const {
    constexpr int kWarps = kRecurrenceThreads / kWarpSize;
    __shared__ Sums partials[2][kWarps][kAcross];
#pragma unroll
    for (int down = 1; down < kDown; down *= 2) {
      const int distance = is_transposed() ? down : down * kAcross;
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += shuffle_xor(sums[i], distance);
    }
    if (row_ % (4 * kDown) == 0) partials[t % 2][threadIdx.x / kWarpSize][across_] = sums;
    __syncthreads();
    Sums parts[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) parts[warp] = partials[t % 2][warp][across_];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      sums[i] = parts[0][i] + parts[1][i];
      if constexpr (kWarps == 4) sums[i] += parts[2][i] + parts[3][i];
    }
    return sums;
  }

  const DeltaParams& p_;
  int head_, across_, row_, column_;
  Vector<float, 4> state_[kPatches][4];
};

/// By a CTA whose first column is `column`: reads its mark in a head's buffer, and leaves the next.
OPFORGE_DEVICE ReplayPlan take_plan(const ReplayBuffer& replay, float* buffer, const Run& run,
                                    int column) {
  static_assert(kRecurrenceColumns == ReplayBuffer::kMarkedColumns);
  const ReplayPlan plan = replay.plan(run, buffer[replay.mark(column)]);
  __syncthreads();
  if (threadIdx.x == 0) buffer[replay.mark(column)] = bit_cast<float>(plan.mark);
  return plan;
}

/// Before pdl_wait_and_launch(): the likely slot of a sequence whose state is worth prefetching, or
/// -1. It is for the first blocks of decode, which would otherwise wait idly.
OPFORGE_DEVICE int64_t guess_slot(const DeltaParams& p, int index) {
  constexpr int kMostCtas = 512;
  if (p.batch.cu_seqlens.present || gridDim.x > kMostCtas) return -1;
  const int64_t slot = p.batch.slots.present ? peek(p.batch.slots, index) : index;
  return in_range(slot, p.batch.num_slots) ? slot : -1;
}

}  // namespace opforge::simt
