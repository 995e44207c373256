#pragma once

#include "arch/simt/vendor.cuh"

namespace opforge::simt {

/// The functions that formulas shared with the CPU are written in.
struct Math {
  static OPFORGE_DEVICE float exp(float x) { return fast_exp2(x * kLog2E); }
  /// For a `b` that is not subnormal.
  static OPFORGE_DEVICE float divide(float a, float b) { return a * fast_reciprocal(b); }
  static OPFORGE_DEVICE float abs(float x) { return fabsf(x); }
};

struct Plus {
  template <class T>
  OPFORGE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// Ignores NaN.
struct Larger {
  OPFORGE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines `value` over each aligned run of `lanes` lanes, a power of two. All get the result.
template <class T, class Op>
OPFORGE_DEVICE T warp_reduce(T value, Op op, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = op(value, shuffle_xor(value, distance));
  }
  return value;
}

/// The sum of `value` over this lane and all before it.
template <class T>
OPFORGE_DEVICE T warp_scan(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = shuffle_up(value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

}  // namespace opforge::simt
