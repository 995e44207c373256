#pragma once

#include "core/kernel.h"
#include "core/online_softmax.h"
#include "core/views.h"

namespace opforge {

/// Long rows are cut into segments, so that many threads or CTAs can share one.
struct Segments {
  int64_t num_rows, width;
  int64_t per_row, length;

  OPFORGE_INLINE int64_t count() const { return num_rows * per_row; }
  OPFORGE_INLINE int64_t row(int64_t segment) const {
    return per_row == 1 ? segment : quotient(segment, per_row);
  }
  OPFORGE_INLINE int64_t begin(int64_t segment) const {
    return (segment - row(segment) * per_row) * length;
  }
  OPFORGE_INLINE int64_t end(int64_t segment) const {
    return least(begin(segment) + length, width);
  }
};

/// The segment length where results must not depend on the CPU's threads, or on the batch.
inline constexpr int64_t kFixedSegment = 16384;

/// Writes one value per segment.
struct ReduceParams {
  bool is_max;
  DType dtype, out_dtype;
  Segments segments;
  Rows out, x;

  OPFORGE_INLINE void write(int64_t segment, float value) const {
    if (out_dtype == DType::float32) *out.row<float>(segment) = value;
    if (out_dtype == DType::float16) *out.row<Half>(segment) = from_float<Half>(value);
    if (out_dtype == DType::bfloat16) *out.row<BFloat16>(segment) = from_float<BFloat16>(value);
  }
};

struct SoftmaxParams {
  /// Rows of several segments take two launches: `measure` fills `states`, and `write` reads them.
  enum class Pass : uint8_t { whole, measure, write };

  Pass pass;
  DType dtype;
  Segments segments;
  Rows out, x;
  OnlineSoftmax* states;
};

OPFORGE_DECLARE_PORTABLE(reduce, ReduceParams);
OPFORGE_DECLARE_PORTABLE(softmax, SoftmaxParams);

}  // namespace opforge
