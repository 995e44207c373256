// Storage types narrower than float, and conversions that need no hardware support. Conversions are
// free of branches and generic over (Float, Bits), so that they serve scalars and vectors alike.
#pragma once

#include <type_traits>

#include "core/common.h"

namespace opforge {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

/// e4m3 without infinities. Narrowing saturates at 448.
struct Fp8 {
  uint8_t bits;
};

namespace detail {

/// Rounds to nearest even. Magnitudes past the format's range become kOverflow.
template <int kExponent, int kMantissa, uint32_t kOverflow, class Bits, class Float>
OPFORGE_INLINE Bits float_to_minifloat(Float value) {
  constexpr uint32_t kBias = (1u << (kExponent - 1)) - 1;
  constexpr uint32_t kDropped = 23 - kMantissa;
  constexpr uint32_t kWidth = kExponent + kMantissa;
  constexpr uint32_t kMinNormal = (128 - kBias) << 23;
  // Adding this float leaves a subnormal's rounded mantissa in the low bits of the sum.
  constexpr uint32_t kAlign = kMinNormal + (kDropped << 23);

  const Bits bits = bit_cast<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffu;
  const Bits rounding = ((magnitude >> kDropped) & 1u) + ((1u << (kDropped - 1)) - 1);
  const Bits normal = (magnitude - ((127 - kBias) << 23) + rounding) >> kDropped;
  const Bits subnormal =
      bit_cast<Bits>(bit_cast<Float>(magnitude) + bit_cast<float>(uint32_t{kAlign})) - kAlign;
  Bits result = magnitude < kMinNormal ? subnormal : normal;
  result = result > kOverflow ? Bits{} + kOverflow : result;
  result = magnitude > 0x7f800000u ? Bits{} + ((1u << kWidth) - 1) : result;
  return result | ((bits >> 31) << kWidth);
}

/// Magnitudes from kSpecial on are infinite or NaN.
template <int kExponent, int kMantissa, uint32_t kSpecial, class Float, class Bits>
OPFORGE_INLINE Float minifloat_to_float(Bits bits) {
  constexpr uint32_t kWidth = kExponent + kMantissa;
  constexpr uint32_t kRebias = (128 - (1u << (kExponent - 1))) << 23;
  const Bits magnitude = bits & ((1u << kWidth) - 1);
  const Bits normal = (magnitude << (23 - kMantissa)) + kRebias;
  // Read with the smallest exponent, a subnormal gains a leading 1, which is subtracted again.
  const Bits subnormal =
      bit_cast<Bits>(bit_cast<Float>(normal + (1u << 23)) - bit_cast<float>(kRebias + (1u << 23)));
  Bits result = magnitude < (1u << kMantissa) ? subnormal : normal;
  result = magnitude >= kSpecial ? normal | 0x7f800000u : result;
  return bit_cast<Float>(result | ((bits >> kWidth) << 31));
}

}  // namespace detail

/// The bit pattern of `value` as a T, in the low bits of each lane.
template <class T, class Bits, class Float>
OPFORGE_INLINE Bits float_to_bits(Float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return detail::float_to_minifloat<5, 10, 0x7c00, Bits>(value);
  } else if constexpr (std::is_same_v<T, Fp8>) {
    return detail::float_to_minifloat<4, 3, 0x7e, Bits>(value);
  } else {
    const Bits bits = bit_cast<Bits>(value);
    const Bits rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return value == value ? rounded : Bits{} + 0x7fffu;  // NOLINT(misc-redundant-expression)
  }
}

/// The value of the T in the low bits of each lane.
template <class T, class Float, class Bits>
OPFORGE_INLINE Float bits_to_float(Bits bits) {
  if constexpr (std::is_same_v<T, Half>) {
    return detail::minifloat_to_float<5, 10, 0x7c00, Float>(bits);
  } else if constexpr (std::is_same_v<T, Fp8>) {
    return detail::minifloat_to_float<4, 3, 0x7f, Float>(bits);
  } else {
    return bit_cast<Float>(bits << 16);
  }
}

template <class T>
OPFORGE_INLINE float to_float(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return bits_to_float<T, float>(uint32_t{value.bits});
  }
}

template <class T>
OPFORGE_INLINE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return T{static_cast<decltype(T::bits)>(float_to_bits<T, uint32_t>(value))};
  }
}

}  // namespace opforge
