// The formats of weights, with one entry each, as in ggml's type traits. A quantised format also
// has a loader for each tier: Weights::value_at, dequantize.cuh and dequantize_cpu.h.
// Checks, tuning and kernels ask these, and name a format only where they are written for it alone.
#pragma once

#include "core/dispatch.h"

namespace opforge {

enum class Format : uint8_t { plain, fp8, int4 };

inline constexpr int kFp8Block = 128;
inline constexpr float kFp8Largest = 448;

/// A weight is (its code - zero) * factor.
struct Scale {
  float factor;
  uint32_t zero;
};

/// How a format's tensors look.
struct Storage {
  const char* name;
  DType data;                ///< A Weight with a scale states its format by this.
  bool has_bfloat16_scales;  ///< As well as float32 ones.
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
  static constexpr Storage kStorage{"plain", {}, false, 1, 0, 30, 30};
};

/// e4m3, with a scale for each block of 128 x 128 or 1 x 128.
template <>
struct FormatTraits<Format::fp8> {
  static constexpr int kBits = 8, kGemvRegisters = 96;
  static constexpr Storage kStorage{"fp8", DType::float8_e4m3, true, 1, 7, 7, 7};

  static OPFORGE_INLINE Scale decode_scale(uint32_t float_bits) {
    return {bit_cast<float>(float_bits), 0};
  }
};

/// A row is 32-bit words of eight codes. Codes 2j and 2j + 1 lie at bits 4j and 16 + 4j, so that
/// one shift and mask give a pair. A scale group's zero point is the low four bits of its float32
/// scale, which comes from a 16-bit one.
template <>
struct FormatTraits<Format::int4> {
  static constexpr int kBits = 4, kGemvRegisters = 80;
  static constexpr Storage kStorage{"int4", DType::uint8, false, 32, 0, 5, 30};

  static OPFORGE_INLINE Scale decode_scale(uint32_t float_bits) {
    return {bit_cast<float>(float_bits & ~15u), float_bits & 15};
  }

  static OPFORGE_INLINE float decode(const char* row, int k, Scale scale) {
    const int byte = reinterpret_cast<const uint8_t*>(row)[k / 8 * 4 + k % 2 * 2 + k % 8 / 4];
    return static_cast<float>((byte >> (k & 2) * 2 & 15) - static_cast<int>(scale.zero)) *
           scale.factor;
  }
};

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
using QuantisedFormats = FormatList<Format::fp8, Format::int4>;
using Formats = QuantisedFormats::OrPlain;

/// For a kernel that is compiled once for all quantised formats, and decodes weight by weight.
inline constexpr Format kAnyQuantised = Format::fp8;

/// The weights in 16 bits.
template <Format kFormat>
inline constexpr int kPacking = 16 / FormatTraits<kFormat>::kBits;

/// Whether scales may come more often than every 128 weights of a row.
template <Format kFormat>
inline constexpr bool kHasShortGroups = FormatTraits<kFormat>::kStorage.least_column_shift < 7;

// The same for a format that is known only at run time.

constexpr int packing_of(Format format) {
  return Formats::dispatch(format, [](auto f) { return kPacking<f>; });
}

constexpr Storage storage_of(Format format) {
  return Formats::dispatch(format, [](auto f) { return FormatTraits<f>::kStorage; });
}

}  // namespace opforge
