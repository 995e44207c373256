// Attention on the CPU: the online softmax of FlashAttention (Dao et al., 2022), in steps of 64
// keys that are staged side by side, wherever they lie. With many rows a vector spans rows, so the
// softmax never crosses lanes. With few, it spans keys.
#include <vector>

#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "arch/cpu/words.h"
#include "core/dispatch.h"
#include "ops/attention/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr int kKeys = 64;
constexpr int kVectors = kMaxLatentDim / kLanes;  ///< In the longest head.
constexpr int kFewRows = kLanes / 2;
constexpr int kStripe = kRegisters / 4;  ///< Keys, or channels, of the micro-kernel.
constexpr int kPanels = 3;               ///< Vectors of rows of the micro-kernel.
constexpr int kBandRows = kPanels * kLanes;
constexpr int kBands = 4;  ///< That share each staging.

OPFORGE_INLINE Vec origin_of(Vec max) { return max == -kInfinity ? Vec{} : max; }

template <class Stored>
OPFORGE_INLINE void prefetch_row(const Cache& cache, int head, int head_dim, KeyPlace place) {
  const auto* row = static_cast<const char*>(cache.at(place, head));
  for (size_t byte = 0; row && byte < head_dim * sizeof(Stored); byte += kLineBytes)
    __builtin_prefetch(row + byte, 0, 2);
}

/// kKeys rows of keys or values as words, zero where there is nothing to see.
template <class W>
struct Staged {
  int vectors = 0;  ///< Per row, rounded up so that loops over channels have no tail.
  Vec words[kKeys * kVectors];

  static int vectors_of(int size) { return round_up(ceil_div(size, W::kValues), 4); }
  Vec* row(int key) { return words + key * vectors; }

  /// `places` goes on into the next step, whose rows are prefetched.
  void read(const Cache& cache, int head, int head_dim, const KeyPlace* places, int keys = kKeys) {
    using Stored = typename W::Element;
    vectors = vectors_of(head_dim);
    for (int key = 0; key < keys; ++key) {
      const auto* from = static_cast<const Stored*>(cache.at(places[key], head));
      prefetch_row<Stored>(cache, head, head_dim, places[key + kKeys]);
      Vec* to = row(key);
      for (int v = 0, count = vectors; v < count; ++v) {
        to[v] = from && v * W::kValues < head_dim ? W::read(from, v, head_dim) : Vec{};
      }
    }
  }
};

/// Calls step(first_key, places) along the keys that any row of `block` sees.
template <class Stored, class F>
void for_each_step(const AttentionParams& p, const RowBlock& block, F step) {
  const KeyRange seen = p.seen_by_any(block);
  KeyPlace places[2 * kKeys];
  const int begin = seen.begin / kKeys * kKeys;
  for (int first = begin - kKeys; first < seen.end; first += kKeys) {
    for (int key = 0; key < kKeys; ++key)
      places[kKeys + key] = p.place(block.seq, seen, first + kKeys + key);
    if (first >= begin) {
      step(first, places);
    } else {
      for (int key = kKeys; key < 2 * kKeys; ++key) {
        prefetch_row<Stored>(p.keys, block.kv_head, p.head_dim, places[key]);
        if (!p.is_latent) prefetch_row<Stored>(p.values, block.kv_head, p.value_dim, places[key]);
      }
    }
    memcpy(places, places + kKeys, sizeof(places) / 2);
  }
}

template <class T, class Stored>
void attend_few(const AttentionParams& p, const RowBlock& block) {
  Staged<Words<Stored, false>> staged;
  const int vectors = staged.vectors_of(p.head_dim), value_vectors = staged.vectors_of(p.value_dim);
  const float scale = p.scale * p.keys.scales(block.kv_head);
  Vec q[kFewRows][kVectors], acc[kFewRows][kVectors];
  OnlineSoftmax states[kFewRows];
  const int end = p.seen_by_any(block).end;
  const Vec lanes = __builtin_convertvector(bit_cast<Ints>(lane_numbers()), Vec);
  for (int r = 0; r < block.rows; ++r) {
    memset(q[r], 0, sizeof(Vec) * vectors), memset(acc[r], 0, sizeof(Vec) * value_vectors);
    const T* row = p.row_of<T>(p.q, block, r);
    sweep(0, p.head_dim, [&](int64_t d, auto n) { q[r][d / kLanes] = load(row + d, n); });
  }

  for_each_step<Stored>(p, block, [&](int first_key, const KeyPlace* places) {
    alignas(Vec) float weights[kFewRows][kKeys];
    float corrections[kFewRows];
    const int keys = round_up(least(end - first_key, kKeys), kLanes);
    staged.read(p.keys, block.kv_head, p.head_dim, places, keys);
    for (int r = 0; r < block.rows; ++r) {
      const int position = p.position_of(block, r);
      const KeyRange seen = p.keys_between(block.seq, position, position);
      for (int key = 0; key < keys; key += kLanes) {
        Vec dots[kLanes] = {};
        for (int v = 0; v < vectors; ++v) {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) dots[i] += staged.row(key + i)[v] * q[r][v];
        }
        const auto offset = [&](int from) { return static_cast<float>(from - first_key - key); };
        const Vec logits =
            p.bend<Math>(sum_each(dots) * scale, broadcast(p.slope<T>(p.head_of(block, r))),
                         offset(position) - lanes);
        const auto visible = (lanes >= offset(seen.begin)) & (lanes < offset(seen.end));
        store(weights[r] + key, visible ? logits : broadcast(-kInfinity));
      }
      OnlineSoftmax& state = states[r];
      const float before = state.max;
      state.max = greatest(before, reduce_row(weights[r], keys, -kInfinity,
                                              [](Vec a, Vec b) { return larger(a, b); }));
      corrections[r] = Math::exp(before - state.origin());
      transform(weights[r], 0, keys, [&](int64_t i, auto n) {
        return Math::exp(load(weights[r] + i, n) - state.origin());
      });
      state.sum = state.sum * corrections[r] +
                  reduce_row(weights[r], keys, 0, [](Vec a, Vec b) { return a + b; });
    }
    if (!p.is_latent) staged.read(p.values, block.kv_head, p.value_dim, places, keys);
    for (int r = 0; r < block.rows; ++r) {
      for (int v = 0; v < value_vectors; v += 4) {
        Vec step[2][4] = {};
        for (int key = 0; key < keys; key += 2) {
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i)
            step[i / 4][i % 4] += staged.row(key + i / 4)[v + i % 4] * weights[r][key + i / 4];
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          acc[r][v + i] = acc[r][v + i] * corrections[r] + (step[0][i] + step[1][i]);
      }
    }
  });

  for (int r = 0; r < block.rows; ++r) {
    const float factor = p.finish<T>(p.token_of(block, r), p.head_of(block, r),
                                     {states[r].max * kLog2E, states[r].sum}, true);
    T* out = p.row_of<T>(p.out, block, r);
    sweep(0, p.value_dim,
          [&](int64_t d, auto n) { store(out + d, acc[r][d / kLanes] * factor, n); });
  }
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
void attend_many(const AttentionParams& p, const RowBlock& block) {
  Band<T, kPairs> bands[kBands];
  const int count = ceil_div(block.rows, kBandRows);
  for (int b = 0; b < count; ++b) {
    bands[b].start(p, {block.seq, block.kv_head, block.first_row + b * kBandRows,
                       least(kBandRows, block.rows - b * kBandRows)});
  }
  Staged<Words<Stored, kPairs>> keys;
  Staged<Words<Stored, false>> values;
  for_each_step<Stored>(p, block, [&](int first_key, const KeyPlace* places) {
    keys.read(p.keys, block.kv_head, p.head_dim, places);
    values.read(p.values, block.kv_head, p.value_dim, places);
    for (int pair = 0; kPairs && pair < kKeys / 2; ++pair) {
      for (int v = 0; v < values.vectors; ++v) {
        values.row(pair)[v] = round_to_pairs(values.row(2 * pair)[v], values.row(2 * pair + 1)[v]);
      }
    }
    for (int b = 0; b < count; ++b) {
      bands[b].attend(p, first_key, reinterpret_cast<const float*>(keys.words),
                      keys.vectors * kLanes, reinterpret_cast<const float*>(values.words),
                      values.vectors * kLanes);
    }
  });
  for (int b = 0; b < count; ++b) bands[b].write(p);
}

template <class T, class Stored>
void attend(const AttentionParams& p, const RowBlock& block, Isa isa) {
  // The sequence decides, not the block, so that no bit depends on how its rows were divided.
  if (block.seq.q_len * p.gqa_ratio <= kFewRows && !p.batch_invariant)
    return attend_few<T, Stored>(p, block);
  if constexpr (kMayHavePairDot && std::is_same_v<Stored, BFloat16>) {
    if (isa == Isa::avx512_bf16) return attend_many<T, Stored, true>(p, block);
  }
  attend_many<T, Stored, false>(p, block);
}

std::vector<RowBlock> list_blocks(const AttentionParams& p, int threads) {
  const int parts = ceil_div(threads, greatest(p.num_seqs, 1) * p.num_kv_heads);
  std::vector<RowBlock> blocks;
  for (int index = 0; index < p.num_seqs; ++index) {
    const Sequence seq = p.sequence(index);
    const int rows = seq.q_len * p.gqa_ratio;
    const int size = least(
        round_up(ceil_div(rows, parts), rows <= kFewRows && !p.batch_invariant ? 1 : kBandRows),
        kBands * kBandRows);
    for (int head = 0; head < p.num_kv_heads && rows > 0; ++head) {
      // Later rows see more keys, so they start first.
      for (int row = (rows - 1) / size * size; row >= 0; row -= size) {
        blocks.push_back({seq, head, row, least(size, rows - row)});
      }
    }
  }
  return blocks;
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
  const std::vector<RowBlock> blocks = list_blocks(p, launch.device.num_units);
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    using Narrower = std::conditional_t<sizeof(T) == 2, Fp8, T>;
    if (p.cu_seqlens_q.present) clear_padding<T>(p);
    parallel_tasks(launch, static_cast<int64_t>(blocks.size()), kGrain, [&](int64_t i) {
      (p.is_fp8 ? attend<T, Narrower> : attend<T, T>)(p, blocks[i], launch.device.isa);
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
