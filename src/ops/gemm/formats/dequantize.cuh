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

inline constexpr uint32_t kSignPair = 0x80008000u;

/// What is particular to a format, for the codes under one scale. They move by their bits, as in
/// Kim et al. (2022), since conversion instructions would be too slow to keep up with the memory.
///
///   kFactor             what a decoded pair is too small by
///   pair(words, j)      codes 2j and 2j + 1 of eight, as two T, less the zero point
///   step(chunk, step)   this lane's two pairs of an MMA's 16, where chunk(i) points to the row's
///                       i-th 16 bytes
template <class T, Format kFormat>
class Codes;

/// An e4m3 NaN reads as 480.
template <class T>
class Codes<T, Format::fp8> {
  static constexpr bool kHalf = std::is_same_v<T, Half>;

 public:
  /// The difference of the exponents' biases.
  static constexpr float kFactor = kHalf ? 0x1p8f : 0x1p120f;

  OPFORGE_DEVICE explicit Codes(Scale) {}

  OPFORGE_DEVICE uint32_t pair(const uint32_t* words, int j) const {
    uint32_t values;  // Each byte with its sign spread above it.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(values) : "r"(words[j / 2]), "r"(j % 2 ? 0xb3a2 : 0x9180));
    return kHalf ? values << 7 & 0xbf80bf80u : values << 4 & 0x87f087f0u;
  }

  template <class Chunk>
  OPFORGE_DEVICE uint2 step(Chunk chunk, int step) const {
    const auto* pairs = reinterpret_cast<const uint16_t*>(chunk(step));
    const int t = threadIdx.x % 4;
    const uint32_t words[2] = {pairs[t], pairs[t + 4]};
    return {pair(&words[0], 0), pair(&words[1], 0)};
  }
};

/// Codes::step() of both 4-bit formats.
template <class Pairs, class Chunk>
OPFORGE_DEVICE uint2 step_of_nibbles(const Pairs& codes, Chunk chunk, int step) {
  const uint4 run = *chunk(step / 2);
  const int shift = threadIdx.x % 4 * 4;
  const uint32_t words[2] = {(step % 2 ? run.z : run.x) >> shift,
                             (step % 2 ? run.w : run.y) >> shift};
  return {codes.pair(&words[0], 0), codes.pair(&words[1], 0)};
}

template <class T>
class Codes<T, Format::int4> {
  static constexpr uint32_t kOnes = std::is_same_v<T, Half> ? 0x3c003c00u : 0x3f803f80u;
  /// The power of two whose last place is worth 1.
  static constexpr uint32_t kUnits = std::is_same_v<T, Half> ? 0x64006400u : 0x43004300u;

 public:
  static constexpr float kFactor = 1;

  OPFORGE_DEVICE explicit Codes(Scale scale)
      : minus_zero_(scale.zero * 0x10001u + (kUnits | kSignPair)) {}

  OPFORGE_DEVICE uint32_t pair(const uint32_t* words, int j) const {
    uint32_t values;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
        : "=r"(values)
        : "r"(words[0] >> 4 * j), "r"(kUnits));  // a & b | c
    return fma_pair<T>(values, kOnes, minus_zero_);
  }

  template <class Chunk>
  OPFORGE_DEVICE uint2 step(Chunk chunk, int step) const {
    return step_of_nibbles(*this, chunk, step);
  }

 private:
  uint32_t minus_zero_;
};

template <class T>
class Codes<T, Format::fp4> {
  static constexpr bool kHalf = std::is_same_v<T, Half>;

 public:
  static constexpr float kFactor = 1;

  OPFORGE_DEVICE explicit Codes(Scale) {}

  /// Two copies of a code give its sign and its other bits. The difference of the exponents' biases
  /// is made up here, since with it a scale of 4 would overflow.
  OPFORGE_DEVICE uint32_t pair(const uint32_t* words, int j) const {
    const int place = j % 2 * 4;
    const uint32_t codes = words[0] >> j / 2 * 8 & 0x000f000fu << place;
    const uint32_t values = kHalf ? (codes << (12 - place) | codes << (9 - place)) & 0x8e008e00u
                                  : codes * (0x1040u >> place) & 0x81c081c0u;
    return fma_pair<T>(values, kHalf ? 0x74007400u : 0x7e807e80u, kSignPair);
  }

  template <class Chunk>
  OPFORGE_DEVICE uint2 step(Chunk chunk, int step) const {
    return step_of_nibbles(*this, chunk, step);
  }
};

template <Format kFormat>
inline constexpr int kWordsOfEight = 4 / kPacking<kFormat>;

/// Codes times their scale.
template <class T, Format kFormat>
class Dequantizer {
 public:
  OPFORGE_DEVICE explicit Dequantizer(Scale scale)
      : factor_(simt::convert_pair<T>(scale.factor * Codes<T, kFormat>::kFactor,
                                      scale.factor * Codes<T, kFormat>::kFactor)),
        codes_(scale) {}

  /// Eight weights.
  OPFORGE_DEVICE uint4 operator()(const uint32_t* words) const {
    const auto pair = [&](int j) { return scaled(codes_.pair(words, j)); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  /// As Codes::step().
  template <class Chunk>
  OPFORGE_DEVICE uint2 step(Chunk chunk, int step) const {
    const uint2 pairs = codes_.step(chunk, step);
    return {scaled(pairs.x), scaled(pairs.y)};
  }

 private:
  OPFORGE_DEVICE uint32_t scaled(uint32_t pair) const {
    return fma_pair<T>(pair, factor_, kSignPair);
  }

  uint32_t factor_;
  Codes<T, kFormat> codes_;
};

}  // namespace opforge::sm80
