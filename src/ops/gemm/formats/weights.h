// Weights in any format, as kernels see them.
#pragma once

#include "core/views.h"
#include "opforge/weight.h"
#include "ops/gemm/formats/traits.h"

namespace opforge {

class Call;

/// [groups, rows, columns], with unit stride between columns.
struct Matrices {
  void* data = nullptr;
  int64_t row_stride = 0, group_stride = 0;
  int vector = kMaxVector;

  Matrices() = default;
  /// Of two or three dimensions.
  explicit Matrices(const Tensor& t)
      : data(t.data),
        row_stride(t.size(-2) > 1 ? t.stride(-2) : 0),
        group_stride(t.rank == 3 && t.size(0) > 1 ? t.stride(0) : 0),
        vector(vector_of(t)) {}

  template <class T>
  OPFORGE_INLINE T* row(int64_t group, int64_t index) const {
    return static_cast<T*>(data) + group * group_stride + index * row_stride;
  }
};

struct WeightRow {
  const char* data;
  const char* scales;

  template <class T>
  OPFORGE_INLINE const T* as() const {
    return reinterpret_cast<const T*>(data);
  }
};

struct Weights : Matrices {
  Format format = Format::plain;
  bool quantizes_activations = false;
  uint8_t scale_size_shift = 0;         ///< The log of the bytes in an element of `scales`.
  int row_shift = 0, column_shift = 0;  ///< From a weight's place to its scale's.
  Matrices scales;

  Weights() = default;
  explicit Weights(const Weight& weight);

  /// Here kAnyQuantised serves for every quantised format.
  template <class T, Format kFormat>
  OPFORGE_INLINE WeightRow at(int64_t group, int32_t index) const {
    if (kFormat == Format::plain)
      return {reinterpret_cast<const char*>(row<T>(group, index)), nullptr};
    const int64_t offset = group * scales.group_stride + (index >> row_shift) * scales.row_stride;
    return {row<char>(group, index),
            static_cast<const char*>(scales.data) + (offset << scale_size_shift)};
  }

  template <Format kFormat>
  OPFORGE_INLINE bool is_wide() const {
    constexpr Storage kStorage = FormatTraits<kFormat>::kStorage;
    return kStorage.narrow_scales == kStorage.wide_scales || scale_size_shift == 2;
  }

  template <Format kFormat>
  OPFORGE_INLINE ScaleBits load_scale(WeightRow row, int k) const {
    using Traits = FormatTraits<kFormat>;
    const int index = k >> column_shift;
    if (!is_wide<kFormat>())
      return {reinterpret_cast<const typename Traits::NarrowScale*>(row.scales)[index]};
    const auto* wide = reinterpret_cast<const typename Traits::WideScale*>(row.scales);
    if (kFormat != Format::fp4) return {wide[index]};
    return {wide[2 + index], *reinterpret_cast<const float*>(row.scales)};
  }

  /// `k` is needed only where a load has several scales, and only within that.
  template <Format kFormat>
  OPFORGE_INLINE Scale decode_scale(ScaleBits loaded, int k = 0) const {
    return FormatTraits<kFormat>::decode_scale(loaded, is_wide<kFormat>(), k);
  }

  template <Format kFormat>
  OPFORGE_INLINE Scale scale_at(WeightRow row, int k) const {
    return decode_scale<kFormat>(load_scale<kFormat>(row, k), k);
  }

  /// One quantised weight. QuantisedFormats::dispatch would cost a kernel eight more registers.
  OPFORGE_INLINE float value_at(WeightRow row, int k) const {
    static_assert(sizeof(QuantisedFormats::kAll) == 3, "each format needs a line here");
    if (format == Format::fp8)
      return to_float(row.as<Fp8>()[k]) * scale_at<Format::fp8>(row, k).factor;
    const int code = nibble_at(row.data, k);
    if (format == Format::fp4)
      return FormatTraits<Format::fp4>::decode(code, scale_at<Format::fp4>(row, k));
    return FormatTraits<Format::int4>::decode(code, scale_at<Format::int4>(row, k));
  }

  /// Of `count` quantised or 16-bit weights.
  OPFORGE_INLINE int bytes_of(int count) const {
    if (format == Format::plain) return count * 2;
    return QuantisedFormats::dispatch(format,
                                      [=](auto known) { return count / (kPacking<known> / 2); });
  }

  /// Whether 16-bit or quantised rows of `k` weights can be read 16 bytes at a time.
  bool is_aligned(int k) const {
    return bytes_of(k) % 16 == 0 && vector >= (format == Format::plain ? 8 : 16);
  }
};

/// The K of weights [..., N, K].
int64_t k_of(const Weight& weight);

/// Checks weights for activations `x`, and that they stand for `shape`.
void check_weight(Call& call, const char* name, const char* scale_name, const Weight& weight,
                  const Tensor& x, std::vector<int64_t> shape);

}  // namespace opforge
