#pragma once

#include <cmath>

#include "core/kernel.h"
#include "core/online_softmax.h"
#include "core/views.h"

namespace opforge {

/// Orders tokens, best last: the key of the logit, above the complement of the token's number.
using Rank = uint64_t;

/// A row is cut into segments, whose summaries let most of them be read only once.
inline constexpr int kSegment = 256;

struct Segment {
  Rank best;
  /// Of the draw among all its tokens. For a row with top-k, another of its better tokens.
  Rank winner;
  // Relative to the segment's best logit, and only for rows without top-k on a GPU:
  float score;  ///< The winner's.
  float mass;
};

/// A float option of each row.
struct RowFloats {
  float value;
  const float* values;
  int64_t stride;

  OPFORGE_INLINE float operator()(int64_t row) const {
    return values ? values[row * stride] : value;
  }
};

struct SampleParams {
  DType dtype;
  int64_t num_rows;
  int vocabulary, num_segments;
  int64_t* out;
  Rows logits;
  Indices seeds, steps;
  RowFloats temperature, top_p, min_p;
  int64_t top_k;
  Indices top_ks;
  Segment* segments;  ///< [num_rows, num_segments], on a GPU.
};

struct LogprobsParams {
  /// A row is summed in runs of so many logits, and searched again only in the best run.
  static constexpr int kRun = 1024;

  struct Run {
    OnlineSoftmax state;
    Rank best;  ///< Of its tokens that are not yet among the top.
  };

  DType dtype;
  int64_t num_rows;
  int vocabulary, num_runs, top;
  float* logprobs;
  Rows top_ids, top_logprobs, logits;
  Indices token_ids;
  Run* runs;  ///< [num_rows, num_runs]

  /// `total` is of the whole row, in natural units.
  static OPFORGE_INLINE float logprob(float logit, OnlineSoftmax total) {
    return logit - total.origin() - (total.sum == 0 ? 0 : logf(total.sum));
  }
};

struct PenaltyParams {
  DType dtype;
  int64_t num_rows, vocabulary, num_slots;
  Rows out, logits, counts, bias;
  Indices slots, new_tokens;
  RowFloats repetition, presence, frequency;

  /// For a float, or a vector of them.
  template <class Float>
  OPFORGE_INLINE Float penalize(int64_t row, Float logit, Float count) const {
    const Float repeated = logit > 0.0f ? logit / repetition(row) : logit * repetition(row);
    const Float generated = repeated - (presence(row) + count * frequency(row));
    return count > 0.0f ? generated : count < 0.0f ? repeated : logit;
  }

  static OPFORGE_INLINE float counted(float count) { return greatest(count, 0.0f) + 1; }
};

OPFORGE_DECLARE_PORTABLE(sample, SampleParams);
OPFORGE_DECLARE_PORTABLE(logprobs, LogprobsParams);
OPFORGE_DECLARE_PORTABLE(penalties, PenaltyParams);

}  // namespace opforge
