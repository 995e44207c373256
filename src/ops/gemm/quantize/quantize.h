// Activations to e4m3, with a scale for each 128 channels.
#pragma once

#include "core/kernel.h"
#include "core/views.h"
#include "ops/gemm/formats/traits.h"

namespace opforge {

/// One for every 128 values, padded to a multiple of four.
OPFORGE_INLINE int32_t scales_per_row(int32_t width) { return 4 * ceil_div(width, 4 * kFp8Block); }

struct QuantizeParams {
  DType dtype;
  int64_t num_rows, width;
  Rows out, scale, x;

  /// Of channels whose largest magnitude, NaN aside, is this. Its inverse is finite.
  static OPFORGE_INLINE float scale_for(float largest) {
    return greatest(largest / kFp8Largest, 0x1p-126f);
  }
};

OPFORGE_DECLARE_PORTABLE(quantize, QuantizeParams);

}  // namespace opforge
