#pragma once

#include "arch/cpu/vec.h"

namespace opforge::OPFORGE_ISA {

/// The functions that formulas shared with the GPU are written in.
struct Math {
  /// Within 3 ulp. Exactly 0 below -87.7, and infinite above 88.4.
  static OPFORGE_INLINE Vec exp(Vec x) {
    x = clamp(x, -88, 89);
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, left in the low bits.
    constexpr float kRound = 0x1.8p23f + 127;
    const Vec biased = x * kLog2E + kRound;
    const Vec n = biased - kRound;
    const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return series * bit_cast<Vec>(bit_cast<Bits>(biased) << 23);
  }

  static OPFORGE_INLINE float exp(float x) { return __builtin_expf(x); }
  static OPFORGE_INLINE Vec divide(Vec a, Vec b) { return a / b; }
  static OPFORGE_INLINE Vec abs(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffffu); }
};

}  // namespace opforge::OPFORGE_ISA
