// The formats of weights, with one entry each, as in ggml's type traits. A quantised format also
// has a loader for each tier: Weights::value_at, dequantize.cuh and dequantize_cpu.h.
// Checks, tuning and kernels ask these, and name a format only where they are written for it alone.
#pragma once

#include "core/dispatch.h"

namespace opforge {

enum class Format : uint8_t { plain, fp8, int4, fp4 };

inline constexpr int kFp8Block = 128;
inline constexpr float kFp8Largest = 448;

/// A weight is (its code - zero) * factor.
struct Scale {
  float factor;
  uint32_t zero;
};

/// What a load of scales gives. Decoding them would wait for it.
struct ScaleBits {
  uint32_t bits;
  float global = 1;  ///< NVFP4's, of the whole row.
};

/// How a format's tensors look.
struct Storage {
  const char* name;
  DType data, wide_scales, narrow_scales;  ///< A Weight states its format by its two dtypes.
  int k_multiple;
  // Logs of the sizes of a block of weights with one scale. There may also be one for every row.
  int row_shift, least_column_shift, most_column_shift;
};

template <Format kFormat>
struct FormatTraits;

/// The activations' own dtype, without scales.
template <>
struct FormatTraits<Format::plain> {
  static constexpr int kBits = 16;  ///< On tensor cores.
  /// Of a GEMV thread with 8 tokens. Narrow weights need more warps to keep as many bytes in
  /// flight.
  static constexpr int kGemvRegisters = 128;
  static constexpr Storage kStorage{"plain", {}, {}, {}, 1, 0, 30, 30};
};

/// e4m3, with a scale for each block of 128 x 128 or 1 x 128.
template <>
struct FormatTraits<Format::fp8> {
  static constexpr int kBits = 8, kGemvRegisters = 96;
  static constexpr Storage kStorage{
      "fp8", DType::float8_e4m3, DType::float32, DType::bfloat16, 1, 7, 7, 7};

  using WideScale = uint32_t;
  using NarrowScale = uint16_t;

  static OPFORGE_INLINE Scale decode_scale(ScaleBits loaded, bool is_wide, int /*k*/) {
    return {bit_cast<float>(is_wide ? loaded.bits : loaded.bits << 16), 0};
  }
};

/// A row of 4-bit weights is 32-bit words of eight codes. Codes 2j and 2j + 1 lie at bits 4j and
/// 16 + 4j, so that one shift and mask give a pair.
OPFORGE_INLINE int nibble_at(const char* row, int k) {
  return reinterpret_cast<const uint8_t*>(row)[k / 8 * 4 + k % 2 * 2 + k % 8 / 4] >> (k & 2) * 2 &
         15;
}

/// A scale group's zero point is the low four bits of its float32 scale, which comes from a 16-bit
/// one.
template <>
struct FormatTraits<Format::int4> {
  static constexpr int kBits = 4, kGemvRegisters = 80;
  static constexpr Storage kStorage{"int4", DType::uint8, DType::float32, DType::float32, 32, 0, 5,
                                    30};

  using WideScale = uint32_t;
  using NarrowScale = uint32_t;

  static OPFORGE_INLINE Scale decode_scale(ScaleBits loaded, bool /*is_wide*/, int /*k*/) {
    return {bit_cast<float>(loaded.bits & ~15u), loaded.bits & 15};
  }

  static OPFORGE_INLINE float decode(int code, Scale scale) {
    return static_cast<float>(code - static_cast<int>(scale.zero)) * scale.factor;
  }
};

/// e2m1. For every 32 weights MXFP4 has a narrow scale, in e8m0. NVFP4 has a wide one, which is two
/// e4m3 without signs, and each row of them comes after its float32 global scale.
template <>
struct FormatTraits<Format::fp4> {
  static constexpr int kBits = 4, kGemvRegisters = 80;
  static constexpr Storage kStorage{"fp4", DType::uint8, DType::int32, DType::uint8, 32, 0, 5, 5};

  using WideScale = uint16_t;
  using NarrowScale = uint8_t;

  static OPFORGE_INLINE Scale decode_scale(ScaleBits loaded, bool is_wide, int k) {
    // In a float's bits, an e4m3 value is too small by the difference of the exponents' biases.
    const uint32_t byte = loaded.bits >> (is_wide && (k & 16) != 0 ? 8 : 0) & 0xff;
    return {bit_cast<float>(byte << (is_wide ? 20 : 23)) * (is_wide ? loaded.global * 0x1p120f : 1),
            0};
  }

  static OPFORGE_INLINE float decode(int code, Scale scale) {
    const int halves = static_cast<int>(0xc8643210u >> (code & 7) * 4 & 15);
    return static_cast<float>(code & 8 ? -halves : halves) * 0.5f * scale.factor;
  }
};

/// The elements in a row of packed scales: NVFP4's int32, or MXFP4's bytes. Zeros fill the last
/// word.
constexpr int64_t fp4_scale_count(int64_t k, bool is_nvfp4) {
  return is_nvfp4 ? 1 + ceil_div(k, 64) : 4 * ceil_div(k, 128);
}

template <Format kFirst, Format... kRest>
struct FormatList {
  static constexpr Format kAll[] = {kFirst, kRest...};
  using OrPlain = FormatList<kFirst, kRest..., Format::plain>;

  /// Returns f(Constant<format>), taking a format that is not listed for the last one.
  OPFORGE_EITHER_SIDE
  template <class F>
  static OPFORGE_INLINE constexpr auto dispatch(Format format, const F& f) {
    if constexpr (sizeof...(kRest) == 0) {
      return f(Constant<kFirst>{});
    } else {
      if (format == kFirst) return f(Constant<kFirst>{});
      return FormatList<kRest...>::dispatch(format, f);
    }
  }
};

/// The list that drives all dispatch.
using QuantisedFormats = FormatList<Format::fp8, Format::int4, Format::fp4>;
using Formats = QuantisedFormats::OrPlain;

/// For a kernel that is compiled once for all quantised formats, and decodes weight by weight.
inline constexpr Format kAnyQuantised = Format::fp8;

/// The weights in 16 bits.
template <Format kFormat>
inline constexpr int kPacking = 16 / FormatTraits<kFormat>::kBits;

/// Whether scales may come more often than every 128 weights of a row.
template <Format kFormat>
inline constexpr bool kHasShortGroups = FormatTraits<kFormat>::kStorage.least_column_shift < 7;

/// The scales that one load may hold, for as many equal runs of weights.
template <Format kFormat>
inline constexpr int kScalesPerLoad = kFormat == Format::fp4 ? 2 : 1;

// The same for a format that is known only at run time.

constexpr int packing_of(Format format) {
  return Formats::dispatch(format, [](auto f) { return kPacking<f>; });
}

constexpr Storage storage_of(Format format) {
  return Formats::dispatch(format, [](auto f) { return FormatTraits<f>::kStorage; });
}

}  // namespace opforge
