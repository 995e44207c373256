// Rows of weights in any format, as vectors of words.
#pragma once

#include "ops/gemm/formats/dequantize_cpu.h"
#include "ops/gemm/params.h"

namespace opforge::OPFORGE_ISA {

template <class W, Format kFormat>
class WeightReader {
  using T = typename W::Element;

 public:
  explicit WeightReader(const GemmParams& p) : p_(p) {}

  /// The vectors in a *run* of a row of weights, which shares a scale and is at most a cache line.
  int run_length() const {
    if (kFormat == Format::plain) return 1;
    return least(kLineBytes * kPacking<kFormat> / 2, 1 << p_.weight.column_shift) / kLanes;
  }

  /// A function that reads those vectors of the run at `first` that lie wholly inside the row.
  OPFORGE_INLINE auto reader(WeightRow row, int first) const {
    if constexpr (kFormat == Format::plain) {
      return [row](int v) { return W::whole(row.as<T>() + int64_t{v} * W::kValues); };
    } else {
      const Dequantizer<kFormat> dequantize(p_.weight, row, first * kLanes);
      return [dequantize](int v) { return dequantize(v * kLanes); };
    }
  }

  /// Vector `v` of a row of weights, with zeros past its end.
  OPFORGE_INLINE Vec read(WeightRow row, int v) const {
    if constexpr (kFormat == Format::plain) {
      return W::read(row.as<T>(), v, p_.k);
    } else {
      if constexpr (FormatTraits<kFormat>::kStorage.k_multiple % kLanes != 0) {
        if ((v + 1) * kLanes > p_.k) return Dequantizer<kFormat>::last(p_.weight, row, v, p_.k);
      }
      return reader(row, v)(v);
    }
  }

  static const char* address(WeightRow row, int64_t v) {
    constexpr int kBits = kFormat == Format::plain ? 8 * sizeof(T) : FormatTraits<kFormat>::kBits;
    return row.data + v * (W::kValues * kBits / 8);
  }

 private:
  const GemmParams& p_;
};

}  // namespace opforge::OPFORGE_ISA
