#pragma once

#include "core/kernel.h"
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

OPFORGE_DECLARE_PORTABLE(sample, SampleParams);

}  // namespace opforge
