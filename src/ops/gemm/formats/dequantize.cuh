// Quantised weights to the 16-bit operands of an MMA, in registers.
#pragma once

#include "arch/sm80/mma.cuh"
#include "ops/gemm/formats/weights.h"

namespace opforge::sm80 {

/// a * b + c on pairs.
template <class T>
OPFORGE_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// Dequantises the weights of one scale, eight at a time. It moves bits where conversion
/// instructions would be too slow to keep up with the memory, so an e4m3 NaN reads as 480.
template <class T, Format kFormat>
class Dequantizer {
  static constexpr bool kHalf = std::is_same_v<T, Half>;

 public:
  static constexpr int kWords = kFormat == Format::fp8 ? 2 : 1;  ///< Of eight weights.

  OPFORGE_DEVICE explicit Dequantizer(Scale scale) {
    // Moved into a T, an e4m3 value is too small by the difference of the exponents' biases.
    const float factor = scale.factor * (kFormat == Format::int4 ? 1 : kHalf ? 0x1p8f : 0x1p120f);
    factor_ = simt::convert_pair<T>(factor, factor);
    minus_zero_ = scale.zero * 0x10001u + (kUnits | kSigns);
  }

  OPFORGE_DEVICE uint4 operator()(const uint32_t* words) const {
    return {pair(words, 0), pair(words, 1), pair(words, 2), pair(words, 3)};
  }

  /// Weights 2j and 2j + 1 of the eight.
  OPFORGE_DEVICE uint32_t pair(const uint32_t* words, int j) const {
    return fma_pair<T>(unscaled_pair(words, j), factor_, kSigns);
  }

  /// The same before the factor. Of int4, those are whole numbers.
  OPFORGE_DEVICE uint32_t unscaled_pair(const uint32_t* words, int j) const {
    uint32_t values;
    if constexpr (kFormat == Format::int4) {
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
          : "=r"(values)
          : "r"(words[0] >> 4 * j), "r"(kUnits));  // a & b | c
      values = fma_pair<T>(values, kOnes, minus_zero_);
    } else {
      // Each byte with its sign spread above it.
      asm("prmt.b32 %0, %1, 0, %2;"
          : "=r"(values)
          : "r"(words[j / 2]), "r"(j % 2 ? 0xb3a2 : 0x9180));
      values = kHalf ? values << 7 & 0xbf80bf80u : values << 4 & 0x87f087f0u;
    }
    return values;
  }

 private:
  static constexpr uint32_t kSigns = 0x80008000u;
  static constexpr uint32_t kOnes = kHalf ? 0x3c003c00u : 0x3f803f80u;
  /// The power of two whose last place is worth 1.
  static constexpr uint32_t kUnits = kHalf ? 0x64006400u : 0x43004300u;

  uint32_t factor_, minus_zero_;
};

}  // namespace opforge::sm80
