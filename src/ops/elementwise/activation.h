// The activation functions, written once for CPU vectors and GPU scalars.
#pragma once

#include "core/dispatch.h"
#include "opforge/elementwise.h"

namespace opforge {

/// numerator * sigmoid(z)
OPFORGE_EITHER_SIDE
template <class Math, class Float>
OPFORGE_INLINE Float sigmoid(Float z, Float numerator = Float{} + 1.0f) {
  return Math::divide(numerator, 1.0f + Math::exp(-z));
}

/// cap * tanh(x / cap). Far below the cap, 1 - 2 / (1 + e^2x) cancels, and the series takes its
/// place.
OPFORGE_EITHER_SIDE
template <class Math, class Float>
OPFORGE_INLINE Float capped(Float x, float cap) {
  const Float twice = x * (2 / cap), square = twice * twice;
  const Float tanh = 1.0f - Math::divide(Float{} + 2.0f, 1.0f + Math::exp(twice));
  const Float series = 1.0f + square * (square * (1.0f / 120) - 1.0f / 12);
  return square < 1.0f / 16 ? x * series : cap * tanh;
}

OPFORGE_EITHER_SIDE
template <Activation kKind, class Math, class Float>
OPFORGE_INLINE Float activate(Float x) {
  if constexpr (kKind == Activation::gelu) {
    // The normal distribution's tail to within 1e-7: Abramowitz and Stegun, formula 7.1.26.
    const Float t = Math::divide(Float{} + 1.0f, 1.0f + 0.231641888f * Math::abs(x));
    Float series = t * 0.5307027145f - 0.7265760135f;
    series = series * t + 0.7107068705f;
    series = series * t - 0.142248368f;
    series = series * t + 0.127414796f;
    const Float tail = series * t * Math::exp(-0.5f * x * x);
    return x * (x < 0.0f ? tail : 1.0f - tail);
  } else {
    // (1 + tanh u) / 2 is the sigmoid of 2u.
    const Float z = kKind == Activation::silu ? x : x * (1.595769122f + 0.0713548163f * x * x);
    return sigmoid<Math>(z, x);
  }
}

OPFORGE_EITHER_SIDE
template <Activation kKind, class Math, class Float>
OPFORGE_INLINE Float act_and_mul(Float gate, Float up) {
  if constexpr (kKind == Activation::clamped_swiglu) {
    const Float limit = Float{} + 7.0f;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return sigmoid<Math>(1.702f * gate, gate) * (up + 1.0f);
  } else {
    return activate<kKind, Math>(gate) * up;
  }
}

template <class F>
void dispatch_activation(Activation kind, F&& f) {
  dispatch_value<Activation::silu, Activation::gelu, Activation::gelu_tanh,
                 Activation::clamped_swiglu>(kind, f);
}

}  // namespace opforge
