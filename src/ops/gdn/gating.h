// The decay of Gated DeltaNet, written once for CPU vectors and GPU scalars.
#pragma once

#include "ops/elementwise/activation.h"

namespace opforge {

/// -exp(a_log) * softplus(x)
OPFORGE_EITHER_SIDE
template <class Math, class Float>
OPFORGE_INLINE Float log_decay(Float a_log, Float x) {
  // log(1 + e) = 2 atanh(z), whose series is short since z is at most a third.
  const Float e = Math::exp(-Math::abs(x));
  const Float z = Math::divide(e, e + 2.0f);
  Float series = Float{} + 1.0f / 15;
  for (int n = 13; n > 0; n -= 2) series = series * (z * z) + 1.0f / static_cast<float>(n);
  return -Math::exp(a_log) * ((x > 0.0f ? x : Float{}) + 2.0f * z * series);
}

}  // namespace opforge
