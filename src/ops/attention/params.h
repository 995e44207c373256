// Logits are kept as powers of two throughout, since that is the exponential that hardware has.
#pragma once

#include <cmath>

#include "core/kernel.h"
#include "core/online_softmax.h"
#include "core/scales.h"
#include "core/views.h"
#include "ops/elementwise/activation.h"

namespace opforge {

inline constexpr int kMaxNarrowHeadDim = 256, kMaxHeadDim = 512, kMaxLatentDim = 576;
inline constexpr float kLn2 = 0.693147181f;

/// Where a key lies in the cache. A negative block is nowhere, and reads as zeros.
struct KeyPlace {
  int block, row;
};

/// Keys or values. Packed ones are a cache of one block.
struct Cache {
  const char* data;
  int64_t block_bytes, row_bytes, head_bytes;
  HeadScales scales;

  OPFORGE_INLINE const void* at(KeyPlace place, int head) const {
    if (place.block < 0) return nullptr;
    return data + place.block * block_bytes + place.row * row_bytes + head * head_bytes;
  }
};

struct Sequence {
  int index;
  int q_begin, q_len;
  int kv_base, kv_start, kv_len;  ///< kv_base is the row of key 0 among packed keys.

  OPFORGE_INLINE int position(int query) const { return kv_len - q_len + query; }

  OPFORGE_INLINE bool operator==(const Sequence& other) const {
    return index == other.index && q_begin == other.q_begin && q_len == other.q_len &&
           kv_base == other.kv_base && kv_start == other.kv_start && kv_len == other.kv_len;
  }
};

struct KeyRange {
  int begin, end;

  OPFORGE_INLINE bool has(int key) const { return key >= begin && key < end; }
  OPFORGE_INLINE bool has_all(int first, int count) const {
    return first >= begin && first + count <= end;
  }
};

/// The queries of one sequence and KV head form a matrix, whose row query * gqa_ratio + g is that
/// KV head's query head g (GQA packing). This is some of its rows.
struct RowBlock {
  Sequence seq;
  int kv_head, first_row, rows;
};

struct AttentionParams {
  DType dtype;
  bool is_fp8;   ///< The cache.
  bool aligned;  ///< Every row can be moved in runs of 8 elements.
  int num_seqs, num_tokens, num_kv_heads, head_dim;
  Divisor gqa_ratio;  ///< Query heads per KV head.
  Heads out, lse, q;
  Cache keys, values;
  int num_blocks, max_kv_len;
  Divisor block_size;
  Indices block_table, seq_lens;  ///< Absent for packed keys.
  Indices cu_seqlens_q, cu_seqlens_k, kv_starts;

  float scale;
  float softcap;  ///< 0 for none.
  bool causal;
  int window;  ///< kMaxLength for none.
  Coefficients alibi_slopes, sinks;
  int short_rows;  ///< See is_short().
  /// Then every query goes through all its keys in one order, in steps from key 0.
  bool batch_invariant;
  int value_dim;
  bool is_latent;   ///< A value is the beginning of its key.
  Heads gate = {};  ///< For sigmoid_gate() of the rounded results. Only some kernels take it.

  /// No decode kernel takes such heads.
  OPFORGE_INLINE bool is_wide() const {
    return head_dim > kMaxNarrowHeadDim || value_dim != head_dim;
  }
  /// Whether short sequences go to the same kernel as long ones.
  OPFORGE_INLINE bool has_one_kernel() const { return batch_invariant || is_wide(); }

  /// Lengths are clamped, so that no value on the device leads outside a tensor.
  OPFORGE_INLINE Sequence sequence(int index) const {
    const auto clamped = [](int64_t value, int low, int high) {
      return static_cast<int>(least<int64_t>(greatest<int64_t>(value, low), high));
    };
    const Indices& keys = seq_lens.present ? seq_lens : cu_seqlens_k;
    const Indices::Pending q_begin = cu_seqlens_q.fetch(index),
                           q_end = cu_seqlens_q.fetch(index + 1), kv = keys.fetch(index),
                           kv_end = cu_seqlens_k.fetch(index + 1),
                           kv_start = kv_starts.fetch(index);
    Sequence s{index, index, 1, 0, 0, clamped(kv.value(), 0, max_kv_len)};
    if (cu_seqlens_q.present) {
      s.q_begin = clamped(q_begin.value(), 0, num_tokens);
      s.q_len = clamped(q_end.value(), s.q_begin, num_tokens) - s.q_begin;
    }
    if (!seq_lens.present) {
      s.kv_base = s.kv_len;
      s.kv_len = clamped(kv_end.value(), s.kv_base, max_kv_len) - s.kv_base;
    }
    s.kv_start = clamped(kv_start.value(), 0, s.kv_len);
    return s;
  }

  /// From the first key that position `from` sees to the last that position `to` sees.
  OPFORGE_INLINE KeyRange keys_between(const Sequence& s, int from, int to) const {
    const int begin = greatest(s.kv_start, from - window + 1);
    return {begin, greatest(begin, least(s.kv_len, to + (causal ? 1 : window)))};
  }

  /// What some query of the sequence sees. Nothing else may be read: it can be stale.
  OPFORGE_INLINE KeyRange live_keys(const Sequence& s) const {
    return keys_between(s, s.position(0), s.position(s.q_len - 1));
  }

  // Of row r of a block; past its end, of its last row.
  OPFORGE_INLINE int query_of(const RowBlock& b, int r) const {
    return gqa_ratio.divide(b.first_row + least(r, b.rows - 1));
  }
  OPFORGE_INLINE int head_of(const RowBlock& b, int r) const {
    return b.kv_head * gqa_ratio + gqa_ratio.remainder(b.first_row + least(r, b.rows - 1));
  }
  OPFORGE_INLINE int token_of(const RowBlock& b, int r) const {
    return b.seq.q_begin + query_of(b, r);
  }
  OPFORGE_INLINE int position_of(const RowBlock& b, int r) const {
    return b.seq.position(query_of(b, r));
  }
  template <class T>
  OPFORGE_INLINE T* row_of(const Heads& heads, const RowBlock& b, int r) const {
    return heads.at<T>(token_of(b, r), head_of(b, r));
  }

  OPFORGE_INLINE KeyRange seen_by_any(const RowBlock& b) const {
    return keys_between(b.seq, position_of(b, 0), position_of(b, b.rows - 1));
  }
  OPFORGE_INLINE KeyRange seen_by_all(const RowBlock& b) const {
    return keys_between(b.seq, position_of(b, b.rows - 1), position_of(b, 0));
  }

  OPFORGE_INLINE KeyPlace place(const Sequence& s, KeyRange live, int key) const {
    if (!live.has(key)) return {-1, 0};
    if (!block_table.present) return {0, s.kv_base + key};
    const int entry = block_size.divide(key);
    const int64_t block = block_table(s.index, entry);
    return {in_range(block, num_blocks) ? static_cast<int>(block) : -1, key - entry * block_size};
  }

  /// Whether logits are more than a multiple of q.k.
  OPFORGE_INLINE bool bends_logits() const { return softcap > 0 || alibi_slopes.data; }

  template <class T>
  OPFORGE_INLINE float slope(int head) const {
    return alibi_slopes.data ? alibi_slopes.at<T>(head * alibi_slopes.row_stride) : 0;
  }

  /// The logit for a scaled product `s` at `distance` from the query, in natural units.
  OPFORGE_EITHER_SIDE
  template <class Math, class Float>
  OPFORGE_INLINE Float bend(Float s, Float slope, Float distance) const {
    if (softcap > 0) s = capped<Math>(s, softcap);
    return s - slope * Math::abs(distance);
  }

  /// Ends a row whose weights 2^(logit - state.max) add up to state.sum: adds the sink, stores the
  /// LSE if asked to, and returns what the weighted sum of values is to be multiplied by.
  template <class T>
  OPFORGE_INLINE float finish(int token, int head, OnlineSoftmax state, bool stores_lse) const {
    const float sink = sinks.data ? sinks.at<T>(head * sinks.row_stride) * kLog2E : -kInfinity;
    OnlineSoftmax all{greatest(state.max, sink)};
    const float own = exp2f(state.max - all.origin());
    all.sum = state.sum * own + exp2f(sink - all.origin());
    if (stores_lse && lse.data)
      *lse.at<float>(token, head) = (all.origin() + log2f(all.sum)) * kLn2;
    return own * all.normalizer() * values.scales(gqa_ratio.divide(head));
  }
};

inline constexpr int kPortableHeads = 4, kPortableKeys = 128;  ///< Of a CTA's step.

struct PortableParams : AttentionParams {
  /// For split-KV on a GPU: the CTAs that take a row's steps in turn, and their results.
  int parts = 1;
  OnlineSoftmax* states = nullptr;  ///< [tokens, heads, parts]
  float* acc = nullptr;             ///< [tokens, heads, parts, value_dim]

  int64_t num_row_blocks() const {
    return int64_t{num_tokens} * num_kv_heads * ceil_div(int{gqa_ratio}, kPortableHeads);
  }
};

inline constexpr int kShortKvRows = 16, kShortKvKeys = 64;

/// For a whole batch, with a CTA for every row block that it may have.
struct ShortKvParams : AttentionParams {
  int64_t num_row_blocks;
  Divisor all_heads;  ///< Sequences times KV heads.
  /// For the kernel whose clusters split the keys: the log of their size.
  int parts_shift = 0;
};

/// The most rows in one row block of the split-KV kernel.
inline constexpr int kSplitKvRows = 16;

/// Sequences with few rows are bound by memory, and have their keys split among CTAs.
OPFORGE_INLINE bool is_short(const AttentionParams& p, const Sequence& s) {
  return s.q_len <= 1 || s.q_len * p.gqa_ratio <= p.short_rows;
}

/// The head size that the tensor-core kernels pad to.
OPFORGE_INLINE int padded_head_dim(const AttentionParams& p) {
  return p.head_dim <= 64 ? 64 : p.head_dim <= 128 ? 128 : 256;
}

/// One CTA's share of merging rows that were cut into `parts`, of the CTAs from `first_cta`.
struct Merging {
  RowBlock block;
  int first_cta, parts;
  int rank, sharers;  ///< No sharers for no such rows.
};

/// Results over a part of their rows' keys, on their way to being merged.
struct Partials {
  int num_ctas;
  /// With two, [0] is for rows that an earlier CTA began, and [1] for rows that this one did.
  int per_cta;
  int max_rows;           ///< Of any row block.
  Merging* mergings;      ///< [num_ctas]
  OnlineSoftmax* states;  ///< [num_ctas, per_cta, max_rows]
  float* acc;             ///< [num_ctas, per_cta, max_rows, value_dim]

  OPFORGE_INLINE int row(int cta, bool began, int r) const {
    return (cta * per_cta + (began ? per_cta - 1 : 0)) * max_rows + r;
  }
};

struct MergePartialsParams : AttentionParams {
  Partials partials;
  int spread_shift;  ///< The log of the CTAs that take one Merging.
};

/// For the short sequences.
struct SplitKvParams : AttentionParams {
  Partials partials;
  bool follows_prefill;  ///< Which has other rows, and so need not finish first.
};

/// A row block with all its keys, or with one of several equal parts of them.
struct PrefillTile : RowBlock {
  int part = 0, parts = 1;
  int first_cta = 0;       ///< Among the partial results of its KV head.
  bool is_staged = false;  ///< Then seq.kv_base is among the staged keys.
};

inline constexpr int kStagedSlab = 64;      ///< The keys that are handed out together.
inline constexpr int kLeastStagedUses = 4;  ///< Row blocks of a sequence.

/// An e4m3 cache's keys and values in 16 bits, for sequences whose row blocks would each dequantise
/// them again. They lie packed, and give the same bits; so it does not matter which sequences find
/// room.
struct Staging {
  int slabs = 0;
  int* first_slabs = nullptr;  ///< [num_seqs], negative for those that are not staged.
  Cache keys = {}, values = {};
};

/// In decode, CTAs with wide heads can split the keys of so many row blocks without a list.
inline constexpr int kMostUnlistedBlocks = 96;

struct TileQueue {
  int count, taken;
};

inline constexpr int kLeastPartKeys = 128;

/// For the other sequences, as a list of tiles, longest first, that stands for every KV head.
struct PrefillParams : AttentionParams {
  int tile_rows, max_tiles;
  int heads_at_once = 0;  ///< That go through the list together.
  // Null for one sequence whose row blocks all run at once, and where CTAs split keys by
  // themselves.
  PrefillTile* tiles = nullptr;
  TileQueue* queue = nullptr;
  /// For split-KV: the SMs of one KV head, which the row blocks share in proportion to their keys.
  int ctas_per_head = 0, least_part_keys = kLeastPartKeys;
  Partials partials = {};
  Staging staging = {};

  /// A lone sequence is prefilled even if it turns out short, which saves the other launches.
  OPFORGE_INLINE bool takes_all() const { return num_seqs == 1 || has_one_kernel(); }

  OPFORGE_INLINE int num_tiles() const {
    return queue ? queue->count : ceil_div(sequence(0).q_len * gqa_ratio, tile_rows);
  }

  OPFORGE_INLINE PrefillTile tile(int index) const {
    if (tiles) return tiles[index];
    const Sequence only = sequence(0);
    return {
        {only, 0, index * tile_rows, least(tile_rows, only.q_len * gqa_ratio - index * tile_rows)}};
  }

  /// Without rows past the end.
  OPFORGE_INLINE PrefillTile work(int count, int index) const {
    if (index >= count * num_kv_heads) return {};
    const int first_head = index / (count * heads_at_once) * heads_at_once;
    const int heads = least(heads_at_once, num_kv_heads - first_head);
    index -= first_head * count;
    PrefillTile found = tile(index / heads);
    found.kv_head = first_head + index % heads;
    return found;
  }

  /// Of a row block that sees `keys` of all that the row blocks of its KV head do.
  OPFORGE_INLINE int parts_of(int keys, int64_t all_keys) const {
    if (ctas_per_head == 0 || keys < 2 * least_part_keys) return 1;
    const int64_t share = quotient(int64_t{keys} * ctas_per_head, all_keys);
    return least(greatest(static_cast<int>(share), 1), keys / least_part_keys);
  }

  /// Where the partial results of a tile start.
  OPFORGE_INLINE int partial_row(const PrefillTile& t) const {
    return partials.row(t.kv_head * ctas_per_head + t.first_cta + t.part, false, 0);
  }
};

/// How attention_wide_sm80 holds a call's heads.
struct WideHeads {
  static constexpr int kKeys = 32, kLeastRows = 16, kMostRows = 32;
  static constexpr int kScoreBytes = 8 * 1024;  ///< For each 16 rows.
  static constexpr int kExpandedKeyDim = 192, kExpandedValueDim = 128;

  int key_dim = kMaxHeadDim, value_dim = kMaxHeadDim;  ///< Padded. A latent's values take no room.

  explicit WideHeads(const AttentionParams& p) {
    if (p.is_latent) {
      key_dim = kMaxLatentDim, value_dim = 0;
    } else if (p.head_dim <= kExpandedKeyDim && p.value_dim <= kExpandedValueDim) {
      key_dim = kExpandedKeyDim, value_dim = kExpandedValueDim;
    }
  }

  /// With two stages.
  int least_shared_bytes() const {
    return 2 * kKeys * 2 * (key_dim + value_dim) + kMostRows / 16 * kScoreBytes;
  }
};

inline constexpr int kSm80PrefillRows = 64;
inline constexpr int kSm90PrefillRows = 128, kSm90LatentRows = 64, kSm90LatentKeys = 64;
inline constexpr int kSplitKvSharedBytes = 97 * 1024;

struct MergeParams {
  DType dtype;
  int64_t num_rows, head_dim;
  Rows out, out_a, out_b;
  Rows lse, lse_a, lse_b;

  struct Shares {
    float a, b, lse;
  };

  OPFORGE_INLINE Shares shares(int64_t row) const {
    float a = *lse_a.row<float>(row), b = *lse_b.row<float>(row);
    // FlashAttention-2 marks an empty part with +inf.
    if (a == kInfinity) a = -kInfinity;
    if (b == kInfinity) b = -kInfinity;
    OnlineSoftmax both{greatest(a, b)};
    const float weight_a = expf(a - both.origin());
    const float weight_b = expf(b - both.origin());
    both.sum = weight_a + weight_b;
    return {weight_a * both.normalizer(), weight_b * both.normalizer(),
            both.origin() + logf(both.sum)};
  }
};

OPFORGE_DECLARE_PORTABLE(attention, PortableParams);
OPFORGE_DECLARE_PORTABLE(merge_states, MergeParams);
void attention_short_kv_sm80(const ShortKvParams&, const Launch&);
void attention_cluster_sm90(const ShortKvParams&, const Launch&);
void attention_split_kv_sm80(const SplitKvParams&, const Launch&);
void merge_partials_sm80(const MergePartialsParams&, const Launch&);
void list_query_tiles_sm80(const PrefillParams&, const Launch&);
void stage_keys_sm90(const PrefillParams&, const Launch&);
void attention_prefill_sm80(const PrefillParams&, const Launch&);
void attention_wide_sm80(const PrefillParams&, const Launch&);
void attention_latent_sm90(const PrefillParams&, const Launch&);
void attention_prefill_sm90(const PrefillParams&, const Launch&);

}  // namespace opforge
