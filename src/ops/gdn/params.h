#pragma once

#include "core/kernel.h"
#include "ops/gdn/replay.h"

namespace opforge {

inline constexpr int kMaxTaps = 4;
inline constexpr int kHistory = kMaxTaps - 1;

/// Up to here a sequence costs little more token by token than moving its state does.
inline constexpr int kLongestRecurrent = 8;

struct ConvParams {
  DType dtype;
  Batch batch;
  int64_t channels;
  int taps;
  bool activates;
  Rows out, x;
  Coefficients weight, bias;
  void* state;
  int64_t slot_stride, tap_stride, channel_stride;
  int state_vector;  ///< 0 unless its channels are adjacent.

  /// With the sequences' lengths the state is a ring by position. Without, every run is at 0.
  Divisor state_rows;
  /// Only what the chunk kernels leave: each run's first kHistory tokens, and the short runs.
  bool only_starts = false;

  /// Whether there is an input `age` tokens before the run's first.
  OPFORGE_INLINE bool remembers(const Run& run, int age) const {
    return batch.seq_lens.present ? age <= run.position : run.has_state;
  }

  /// Of a position from -state_rows on.
  template <class T>
  OPFORGE_INLINE T* history(int64_t slot, int position, int64_t channel) const {
    return static_cast<T*>(state) + slot * slot_stride +
           state_rows.remainder(position + state_rows) * tap_stride + channel * channel_stride;
  }

  /// The position after the run, and how many inputs before that it leaves in the state.
  OPFORGE_INLINE int end_of(const Run& run) const {
    return batch.seq_lens.present ? run.position + run.length : 0;
  }
  OPFORGE_INLINE int kept_of(const Run& run) const {
    return batch.seq_lens.present ? least<int>(run.length, state_rows) : state_rows;
  }
};

struct GatingParams {
  DType dtype;
  int64_t num_rows, num_heads;
  Rows g, beta, a, b;
  Coefficients a_log, dt_bias;
};

inline constexpr int kMaxKeyDim = 256;

struct DeltaParams {
  DType dtype;
  Batch batch;
  int num_k_heads, num_v_heads, key_dim, value_dim;
  Divisor gva_ratio;  ///< Value heads per key head.
  Heads out, q, k, v;
  int vector;  ///< The longest that divides both head sizes and suits these four.
  Coefficients g, beta;
  float* states;
  int64_t slot_stride, head_stride, key_stride, value_stride;  ///< One of the last two is 1.
  int state_vector;
  float scale;
  bool normalizes;
  int longest_recurrent = kMaxLength;  ///< Longer sequences are left to the chunk kernels.
  ReplayBuffer replay;

  OPFORGE_INLINE float* state(int64_t slot, int head) const {
    return states + slot * slot_stride + head * head_stride;
  }
  OPFORGE_INLINE bool is_chunked(const Run& run) const {
    return run.slot >= 0 && run.length > longest_recurrent;
  }
};

/// Added to the sum of squares of a query or key.
inline constexpr float kNormEpsilon = 1e-6f;

inline constexpr int kChunk = 64;
inline constexpr int kNarrowKeyDim = 128;

/// The size that the chunk kernels pad keys to, with zeros.
OPFORGE_INLINE int padded_key_dim(const DeltaParams& p) {
  return p.key_dim <= kNarrowKeyDim ? kNarrowKeyDim : kMaxKeyDim;
}

/// The WY representation of one chunk of one value head, which is all that it needs beside q, k, v
/// and the state; see chunk_recurrence.cuh.
struct alignas(128) ChunkWy {
  /// A lower triangular matrix, column by column in blocks of 16 x 16. A block is four matrices
  /// of 8 x 8, across first, as wgmma reads them without a swizzle.
  struct Triangle {
    static constexpr int kSide = kChunk / 16;
    uint32_t blocks[kSide * (kSide + 1) / 2][4][32];

    static OPFORGE_INLINE int index(int row, int column) {
      return column * (2 * kSide - 1 - column) / 2 + row;
    }
  };

  struct Factors {
    float read[kChunk], write[kChunk], query[kChunk], lost[kChunk];
    alignas(16) float decay;
  };

  Triangle solve, scores;
  Factors factors;
};

struct ChunkedRun {
  Run run;
  int first_chunk;
};

struct Chunk {
  int begin, length;
  bool is_first;  ///< Of its run.
};

/// What gated_deltanet has before and after its delta rule, for chunk kernels that take it in.
struct LayerEnds {
  ConvParams conv;
  Rows z;
  Coefficients norm_weight;
  float eps;
};

struct ChunkParams : DeltaParams {
  int max_runs, max_chunks;
  ChunkedRun* runs;  ///< Spare entries here and in `chunks` have length 0.
  Chunk* chunks;
  ChunkWy* wy;      ///< [max_chunks, num_v_heads]
  int* pairs_done;  ///< [max_chunks, num_k_heads]: pairs of value heads whose WY is written.
  /// Either k, or room for a copy with each row scaled by a power of two to a length near 1. That
  /// keeps what is divided by the length inside the range of float16.
  Heads keys;
  int preparing_sms;  ///< The SMs that make the WY representations.
  bool has_ends;
  LayerEnds ends;

  OPFORGE_INLINE int pairs_per_key() const { return ceil_div(int{gva_ratio}, 2); }
};

inline constexpr int kStepHeadDim = 128;
inline constexpr int kMostStepGvaRatio = 4;

/// gated_deltanet in one launch. What would pass between its parts is left out of theirs.
struct StepParams {
  ConvParams conv;
  GatingParams gating;
  DeltaParams rule;
  Rows z;
  Coefficients norm_weight;
  float eps;
};

OPFORGE_DECLARE_PORTABLE(conv, ConvParams);
OPFORGE_DECLARE_PORTABLE(gating, GatingParams);
OPFORGE_DECLARE_PORTABLE(delta_recurrent, DeltaParams);
void delta_scan_simt(const DeltaParams&, const Launch&);
void delta_prepare_sm80(const ChunkParams&, const Launch&);
void delta_chunks_sm80(const ChunkParams&, const Launch&);
void delta_chunks_sm90(const ChunkParams&, const Launch&);
void deltanet_chunks_sm90(const ChunkParams&, const Launch&);
void deltanet_short_norm_sm90(const ChunkParams&, const Launch&);
void deltanet_replay_sm80(const StepParams&, const Launch&);
void deltanet_step_sm90(const StepParams&, const Launch&);
/// Whether GPU `index` has room for one of that kernel's clusters. A slice of a card may not.
bool holds_deltanet_step_sm90(const StepParams&, int index);

}  // namespace opforge
