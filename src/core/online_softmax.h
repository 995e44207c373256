// Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
#pragma once

#include "core/common.h"

namespace opforge {

/// The largest of some logits, and the sum of their exponentials relative to `origin()`.
struct OnlineSoftmax {
  float max = -kInfinity;
  float sum = 0;

  /// Subtracting -inf from -inf would give NaN.
  OPFORGE_INLINE float origin() const { return max == -kInfinity ? 0 : max; }
  OPFORGE_INLINE float normalizer() const { return sum == 0 ? 0 : 1 / sum; }
};

}  // namespace opforge
