// Attention on the CPU: the online softmax of FlashAttention (Dao et al., 2022), in steps of keys
// that are staged side by side, wherever they lie. With many rows a vector spans rows, so the
// softmax never crosses lanes. With few, it spans keys, and a task takes several KV heads, so that
// it reads longer runs of memory.
#include <vector>

#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "arch/cpu/words.h"
#include "core/dispatch.h"
#include "ops/attention/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr int kKeys = 64, kFewKeys = 32;          ///< In a step, for many rows and for few.
constexpr int kVectors = kMaxLatentDim / kLanes;  ///< In the longest head.
constexpr int kFewRows = kLanes / 2;
constexpr int kStripe = kRegisters / 4;  ///< Keys, or channels, of the micro-kernel.
constexpr int kPanels = 3;               ///< Vectors of rows of the micro-kernel.
constexpr int kBandRows = kPanels * kLanes;
constexpr int kMostHeads = 8;  ///< Of a task with few rows.
constexpr int kBands = 4;      ///< That share each staging.

OPFORGE_INLINE Vec origin_of(Vec max) { return max == -kInfinity ? Vec{} : max; }

/// The same rows of neighbouring KV heads, whose keys lie side by side in memory.
struct Task : RowBlock {
  int heads;

  RowBlock of_head(int i) const { return {seq, kv_head + i, first_row, rows}; }
};

/// Prefetches a step's rows of one cache in the order of their addresses, a row at each call.
template <class Stored>
class Prefetcher {
 public:
  Prefetcher(const Cache& cache, int head_dim, const Task& task, const KeyPlace* places)
      : cache_(cache), task_(task), place_(places), bytes_(head_dim * sizeof(Stored)) {}

  OPFORGE_INLINE void operator()() {
    const auto* row = static_cast<const char*>(cache_.at(*place_, task_.kv_head + head_));
    for (size_t byte = 0; row && byte < bytes_; byte += kLineBytes)
      __builtin_prefetch(row + byte, 0, 2);
    if (++head_ == task_.heads) head_ = 0, ++place_;
  }

 private:
  const Cache& cache_;
  const Task& task_;
  const KeyPlace* place_;
  size_t bytes_;
  int head_ = 0;
};

/// Where its keys lie, with the prefetchers of the next step.
template <class Stored>
struct Step {
  int first_key;
  const KeyPlace* places;
  Prefetcher<Stored> next_keys, next_values;
};

/// A step's keys or values as words, zero where there is nothing to see.
template <class W>
struct Staged {
  using Stored = typename W::Element;
  int vectors = 0;  ///< Per row, rounded up so that loops over channels have no tail.
  Vec words[kKeys * kVectors];

  static int vectors_of(int size) { return round_up(ceil_div(size, W::kValues), 4); }
  Vec* row(int key) { return words + key * vectors; }

  void read(const Cache& cache, int head, int head_dim, const KeyPlace* places,
            Prefetcher<Stored>& prefetch, int keys = kKeys) {
    const int count = vectors_of(head_dim);
    vectors = count;
    for (int key = 0; key < keys; ++key) {
      const auto* from = static_cast<const Stored*>(cache.at(places[key], head));
      prefetch();
      Vec* to = words + int64_t{key} * count;
      int v = 0;
      for (; from && (v + 4) * W::kValues <= head_dim; v += 4) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) to[v + i] = W::whole(from + int64_t{v + i} * W::kValues);
      }
      for (; v < count; ++v)
        to[v] = from && v * W::kValues < head_dim ? W::read(from, v, head_dim) : Vec{};
    }
  }
};

/// Calls f(Step&) along the keys that any row of `task` sees, kCount at a time.
template <class Stored, int kCount, class F>
void for_each_step(const AttentionParams& p, const Task& task, F f) {
  const KeyRange seen = p.seen_by_any(task);
  KeyPlace places[2 * kCount], *next = places + kCount;
  const int begin = seen.begin / kCount * kCount;
  for (int first = begin - kCount; first < seen.end; first += kCount) {
    for (int key = 0; key < kCount; ++key)
      next[key] = p.place(task.seq, seen, first + kCount + key);
    Step<Stored> step{
        first, places, {p.keys, p.head_dim, task, next}, {p.values, p.value_dim, task, next}};
    if (first >= begin) {
      f(step);
    } else {
      for (int row = 0; row < kCount * task.heads; ++row) {
        step.next_keys();
        if (!p.is_latent) step.next_values();
      }
    }
    memcpy(places, next, sizeof(places) / 2);
  }
}

/// Up to kFewRows rows, with a key in each lane.
template <class T, class Stored>
class FewRows {
 public:
  using Stage = Staged<Words<Stored, false>>;

  void start(const AttentionParams& p, const RowBlock& block) {
    block_ = block;
    for (int r = 0; r < block.rows; ++r) {
      memset(q_[r], 0, sizeof(Vec) * Stage::vectors_of(p.head_dim));
      memset(acc_[r], 0, sizeof(Vec) * Stage::vectors_of(p.value_dim));
      const T* row = p.row_of<T>(p.q, block, r);
      sweep(0, p.head_dim, [&](int64_t d, auto n) { q_[r][d / kLanes] = load(row + d, n); });
    }
  }

  void attend(const AttentionParams& p, Step<Stored>& step, Stage& staged) {
    alignas(Vec) float weights[kFewRows][kFewKeys];
    float corrections[kFewRows];
    const int keys = round_up(least(p.seen_by_any(block_).end - step.first_key, kFewKeys), kLanes);
    staged.read(p.keys, block_.kv_head, p.head_dim, step.places, step.next_keys, keys);
    for (int r = 0; r < block_.rows; ++r) {
      score(p, r, staged, step.first_key, keys, weights[r]);
      corrections[r] = weigh(states_[r], weights[r], keys);
    }
    if (!p.is_latent)
      staged.read(p.values, block_.kv_head, p.value_dim, step.places, step.next_values, keys);
    for (int r = 0; r < block_.rows; ++r) {
      for (int v = 0, vectors = Stage::vectors_of(p.value_dim); v < vectors; v += 4) {
        Vec sums[2][4] = {};
        for (int key = 0; key < keys; key += 2) {
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i)
            sums[i / 4][i % 4] += staged.row(key + i / 4)[v + i % 4] * weights[r][key + i / 4];
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          acc_[r][v + i] = acc_[r][v + i] * corrections[r] + (sums[0][i] + sums[1][i]);
      }
    }
  }

  void write(const AttentionParams& p) const {
    for (int r = 0; r < block_.rows; ++r) {
      const float factor = p.finish<T>(p.token_of(block_, r), p.head_of(block_, r),
                                       {states_[r].max * kLog2E, states_[r].sum}, true);
      T* out = p.row_of<T>(p.out, block_, r);
      sweep(0, p.value_dim,
            [&](int64_t d, auto n) { store(out + d, acc_[r][d / kLanes] * factor, n); });
    }
  }

 private:
  void score(const AttentionParams& p, int r, Stage& staged, int first_key, int keys,
             float* scores) const {
    const float scale = p.scale * p.keys.scales(block_.kv_head);
    const Vec lanes = __builtin_convertvector(bit_cast<Ints>(lane_numbers()), Vec);
    const int position = p.position_of(block_, r);
    const KeyRange seen = p.keys_between(block_.seq, position, position);
    for (int key = 0; key < keys; key += kLanes) {
      Vec dots[kLanes] = {};
      for (int v = 0; v < staged.vectors; ++v) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) dots[i] += staged.row(key + i)[v] * q_[r][v];
      }
      const auto offset = [&](int from) { return static_cast<float>(from - first_key - key); };
      const Vec logits =
          p.bend<Math>(sum_each(dots) * scale, broadcast(p.slope<T>(p.head_of(block_, r))),
                       offset(position) - lanes);
      const auto visible = (lanes >= offset(seen.begin)) & (lanes < offset(seen.end));
      store(scores + key, visible ? logits : broadcast(-kInfinity));
    }
  }

  /// Turns scores into weights, and returns the correction of the earlier accumulators.
  static float weigh(OnlineSoftmax& state, float* s, int keys) {
    const float before = state.max;
    state.max = greatest(
        before, reduce_row(s, keys, -kInfinity, [](Vec a, Vec b) { return larger(a, b); }));
    const float correction = Math::exp(before - state.origin());
    transform(s, 0, keys,
              [&](int64_t i, auto n) { return Math::exp(load(s + i, n) - state.origin()); });
    state.sum = state.sum * correction + reduce_row(s, keys, 0, [](Vec a, Vec b) { return a + b; });
    return correction;
  }

  RowBlock block_;
  OnlineSoftmax states_[kFewRows];
  Vec q_[kFewRows][kVectors], acc_[kFewRows][kVectors];
};

template <class T, class Stored>
void attend_few(const AttentionParams& p, const Task& task) {
  FewRows<T, Stored> heads[kMostHeads];
  typename FewRows<T, Stored>::Stage staged;
  for (int i = 0; i < task.heads; ++i) heads[i].start(p, task.of_head(i));
  for_each_step<Stored, kFewKeys>(p, task, [&](Step<Stored>& step) {
    for (int i = 0; i < task.heads; ++i) heads[i].attend(p, step, staged);
  });
  for (int i = 0; i < task.heads; ++i) heads[i].write(p);
}

/// kBandRows rows, each in one lane.
template <class T, bool kPairs>
class Band {
  using W = Words<T, kPairs>;
  using Panels = Vec[kPanels];

 public:
  void start(const AttentionParams& p, const RowBlock& block) {
    block_ = block;
    panels_ = ceil_div(block.rows, kLanes);
    for (int i = 0; i < panels_; ++i) {
      const T* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int r = i * kLanes + lane;
        const int position = p.position_of(block, r);
        const KeyRange seen = p.keys_between(block.seq, position, position);
        rows[lane] = p.row_of<T>(p.q, block, r);
        positions_[i][lane] = position;
        begins_[i][lane] = seen.begin;
        ends_[i][lane] = seen.end;
        slopes_[i][lane] = p.slope<T>(p.head_of(block, r));
      }
      for (int v = 0; v < ceil_div(p.head_dim, W::kValues); ++v) {
        Vec square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = W::read(rows[lane], v, p.head_dim);
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane) q_[v * kLanes + lane][i] = square[lane];
      }
      max_[i] = broadcast(-kInfinity);
      sum_[i] = Vec{};
    }
    memset(acc_, 0, sizeof(Panels) * round_up(p.value_dim, 16));
  }

  /// `keys` is [key][word]. `values` is [key][channel], or with kPairs [pair of keys][channel].
  void attend(const AttentionParams& p, int first_key, const float* keys, int key_stride,
              const float* values, int value_stride) {
    const KeyRange seen = p.seen_by_any(block_);
    if (seen.end <= first_key || seen.begin >= first_key + kKeys) return;
    const int count = round_up(least(seen.end - first_key, kKeys), kStripe);
    Panels weights[kKeys];
    Panels corrections;
    for (int key = 0; key < count; key += kStripe) {
      multiply(weights + key, nullptr, keys + key * key_stride, key_stride, 1, q_,
               ceil_div(p.head_dim, kPairs ? 2 : 1));
    }
    for (int i = 0; i < panels_; ++i) corrections[i] = weigh(p, weights, i, first_key, count);
    for (int d = 0; d < p.value_dim; d += kStripe) {
      multiply(acc_ + d, corrections, values + d, 1, value_stride, weights,
               kPairs ? count / 2 : count);
    }
  }

  void write(const AttentionParams& p) const {
    for (int i = 0; i < panels_; ++i) {
      const int rows = least(kLanes, block_.rows - i * kLanes);
      T* outs[kLanes];
      Vec factors{};
      for (int lane = 0; lane < rows; ++lane) {
        const int token = p.token_of(block_, i * kLanes + lane);
        const int head = p.head_of(block_, i * kLanes + lane);
        outs[lane] = p.out.at<T>(token, head);
        factors[lane] = p.finish<T>(token, head, {max_[i][lane] * kLog2E, sum_[i][lane]}, true);
      }
      sweep(0, p.value_dim, [&](int64_t d, auto n) {
        Vec square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = acc_[d + lane][i] * factors;
        transpose(square);
        for (int lane = 0; lane < rows; ++lane) store(outs[lane] + d, square[lane], n);
      });
    }
  }

 private:
  /// out[j] = out[j] * keep + the sum over w of a[j * a_row + w * a_step] * b[w], for one stripe.
  void multiply(Panels* out, const Vec* keep, const float* a, int64_t a_row, int64_t a_step,
                const Panels* b, int depth) const {
    dispatch_value<1, 2, kPanels>(panels_, [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      Vec partial[kStripe][kCount] = {};
      for (int w = 0; w < depth; ++w) {
        W::outer_product(
            partial, [&](int j) { return a[j * a_row + w * a_step]; },
            [&](int i) { return b[w][i]; });
      }
#pragma GCC unroll 24
      for (int n = 0; n < kStripe * kCount; ++n) {
        const int j = n / kCount;
        const int i = n % kCount;
        out[j][i] = keep ? out[j][i] * keep[i] + partial[j][i] : partial[j][i];
      }
    });
  }

  /// Turns panel i's scores into weights, and returns the correction of its earlier accumulators.
  Vec weigh(const AttentionParams& p, Panels* s, int i, int first_key, int count) {
    float scale = p.scale * p.keys.scales(block_.kv_head);
    // Masking rounds the logits, which are otherwise scaled within a fused multiply-add.
    if (p.bends_logits() || !(scale > 0) || p.batch_invariant ||
        !p.seen_by_all(block_).has_all(first_key, count)) {
      for (int j = 0; j < count; ++j) {
        const int key = first_key + j;
        const Vec logits = p.bend<Math>(s[j][i] * scale, slopes_[i],
                                        __builtin_convertvector(positions_[i] - key, Vec));
        s[j][i] = ((begins_[i] <= key) & (ends_[i] > key)) ? logits : broadcast(-kInfinity);
      }
      scale = 1;
    }
    Vec max = broadcast(-kInfinity);
    for (int j = 0; j < count; j += 4) {
      max = larger(max, larger(larger(s[j][i], s[j + 1][i]), larger(s[j + 2][i], s[j + 3][i])));
    }
    max = larger(max_[i], max * scale);
    const Vec origin = origin_of(max);
    const Vec correction = Math::exp(max_[i] - origin);
    Vec state{};
    for (int j = 0; j < count; j += 4) {
      Vec w[4];
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) w[n] = Math::exp(s[j + n][i] * scale - origin);
      state += (w[0] + w[1]) + (w[2] + w[3]);
      if constexpr (kPairs) {
        s[j / 2][i] = round_to_pairs(w[0], w[1]);
        s[j / 2 + 1][i] = round_to_pairs(w[2], w[3]);
      } else {
#pragma GCC unroll 4
        for (int n = 0; n < 4; ++n) s[j + n][i] = w[n];
      }
    }
    max_[i] = max;
    sum_[i] = sum_[i] * correction + state;
    return correction;
  }

  RowBlock block_;
  int panels_;
  Panels q_[kMaxLatentDim], acc_[kMaxHeadDim];
  Panels max_, sum_, slopes_;
  Ints positions_[kPanels], begins_[kPanels], ends_[kPanels];
};

template <class T, class Stored, bool kPairs>
void attend_many(const AttentionParams& p, const Task& task) {
  Band<T, kPairs> bands[kBands];
  const int count = ceil_div(task.rows, kBandRows);
  for (int b = 0; b < count; ++b) {
    bands[b].start(p, {task.seq, task.kv_head, task.first_row + b * kBandRows,
                       least(kBandRows, task.rows - b * kBandRows)});
  }
  Staged<Words<Stored, kPairs>> keys;
  Staged<Words<Stored, false>> values;
  for_each_step<Stored, kKeys>(p, task, [&](Step<Stored>& step) {
    keys.read(p.keys, task.kv_head, p.head_dim, step.places, step.next_keys);
    values.read(p.values, task.kv_head, p.value_dim, step.places, step.next_values);
    for (int pair = 0; kPairs && pair < kKeys / 2; ++pair) {
      for (int v = 0; v < values.vectors; ++v) {
        values.row(pair)[v] = round_to_pairs(values.row(2 * pair)[v], values.row(2 * pair + 1)[v]);
      }
    }
    for (int b = 0; b < count; ++b) {
      bands[b].attend(p, step.first_key, reinterpret_cast<const float*>(keys.words),
                      keys.vectors * kLanes, reinterpret_cast<const float*>(values.words),
                      values.vectors * kLanes);
    }
  });
  for (int b = 0; b < count; ++b) bands[b].write(p);
}

/// The sequence decides, not the task, so that no bit depends on how its rows were divided.
bool has_few_rows(const AttentionParams& p, const Sequence& seq) {
  return seq.q_len * p.gqa_ratio <= kFewRows && !p.batch_invariant;
}

template <class T, class Stored>
void attend(const AttentionParams& p, const Task& task, Isa isa) {
  if (has_few_rows(p, task.seq)) return attend_few<T, Stored>(p, task);
  if constexpr (kMayHavePairDot && std::is_same_v<Stored, BFloat16>) {
    if (isa == Isa::avx512_bf16) return attend_many<T, Stored, true>(p, task);
  }
  attend_many<T, Stored, false>(p, task);
}

std::vector<Task> list_tasks(const AttentionParams& p, int threads) {
  const int parts = ceil_div(threads, greatest(p.num_seqs, 1) * p.num_kv_heads);
  std::vector<Task> tasks;
  for (int index = 0; index < p.num_seqs; ++index) {
    const Sequence seq = p.sequence(index);
    const bool few = has_few_rows(p, seq);
    const int rows = seq.q_len * p.gqa_ratio;
    const int size =
        least(round_up(ceil_div(rows, parts), few ? 1 : kBandRows), kBands * kBandRows);
    const int heads = few ? least(greatest(p.num_kv_heads / threads, 1), kMostHeads) : 1;
    for (int head = 0; head < p.num_kv_heads && rows > 0; head += heads) {
      // Later rows see more keys, so they start first.
      for (int row = (rows - 1) / size * size; row >= 0; row -= size) {
        tasks.push_back(
            {{seq, head, row, least(size, rows - row)}, least(heads, p.num_kv_heads - head)});
      }
    }
  }
  return tasks;
}

/// Tokens before the first sequence and after the last are padding.
template <class T>
void clear_padding(const AttentionParams& p) {
  for (int token = 0; token < p.num_tokens; ++token) {
    if (token >= p.cu_seqlens_q(0) && token < p.cu_seqlens_q(p.num_seqs)) continue;
    for (int head = 0; head < p.num_kv_heads * p.gqa_ratio; ++head) {
      memset(p.out.at<T>(token, head), 0, p.value_dim * sizeof(T));
      if (p.lse.data) *p.lse.at<float>(token, head) = -kInfinity;
    }
  }
}

}  // namespace

void attention_cpu(const PortableParams& p, const Launch& launch) {
  const std::vector<Task> tasks = list_tasks(p, launch.device.num_units);
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    using Narrower = std::conditional_t<sizeof(T) == 2, Fp8, T>;
    if (p.cu_seqlens_q.present) clear_padding<T>(p);
    parallel_tasks(launch, static_cast<int64_t>(tasks.size()), kGrain, [&](int64_t i) {
      (p.is_fp8 ? attend<T, Narrower> : attend<T, T>)(p, tasks[i], launch.device.isa);
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
