// The formats of weights, as kernels see them.
//
// An int4 row is 32-bit words of eight values. Values 2j and 2j + 1 lie at bits 4j and 16 + 4j, so
// that one shift and mask give a pair. A group's zero point is the low four bits of its float32
// scale, which comes from a 16-bit one.
#pragma once

#include "core/dispatch.h"
#include "core/views.h"
#include "opforge/weight.h"

namespace opforge {

class Call;

enum class Format : uint8_t { plain, fp8, int4 };

inline constexpr int kFp8Block = 128;
inline constexpr float kFp8Largest = 448;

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

/// What a run of a quantised row is multiplied by, after subtracting the zero point.
struct Scale {
  float factor;
  uint32_t zero;
};

struct Weights : Matrices {
  Format format = Format::plain;
  bool quantizes_activations = false;
  bool has_wide_scales = false;
  int row_shift = 0, column_shift = 0;  ///< From a weight's place to its scale's.
  Matrices scales;

  Weights() = default;
  explicit Weights(const Weight& weight);

  /// kFormat may say plain for any plain weights, and anything else for any others.
  template <class T, Format kFormat>
  OPFORGE_INLINE WeightRow at(int64_t group, int32_t index) const {
    if (kFormat == Format::plain)
      return {reinterpret_cast<const char*>(row<T>(group, index)), nullptr};
    const int64_t offset = group * scales.group_stride + (index >> row_shift) * scales.row_stride;
    return {row<char>(group, index),
            static_cast<const char*>(scales.data) + (offset << (has_wide_scales ? 2 : 1))};
  }

  /// Loading is apart from decoding, which would wait for it.
  template <Format kFormat>
  OPFORGE_INLINE uint32_t load_scale(WeightRow row, int k) const {
    const int index = k >> column_shift;
    return kFormat == Format::int4 || has_wide_scales
               ? reinterpret_cast<const uint32_t*>(row.scales)[index]
               : reinterpret_cast<const uint16_t*>(row.scales)[index];
  }

  template <Format kFormat>
  OPFORGE_INLINE Scale decode_scale(uint32_t bits) const {
    if (kFormat == Format::int4) return {bit_cast<float>(bits & ~15u), bits & 15};
    return {bit_cast<float>(has_wide_scales ? bits : bits << 16), 0};
  }

  template <Format kFormat>
  OPFORGE_INLINE Scale scale_at(WeightRow row, int k) const {
    return decode_scale<kFormat>(load_scale<kFormat>(row, k));
  }

  /// One quantised weight.
  OPFORGE_INLINE float value_at(WeightRow row, int k) const {
    if (format == Format::fp8)
      return to_float(row.as<Fp8>()[k]) * scale_at<Format::fp8>(row, k).factor;
    const Scale scale = scale_at<Format::int4>(row, k);
    const int byte = row.as<uint8_t>()[k / 8 * 4 + k % 2 * 2 + k % 8 / 4];
    return static_cast<float>((byte >> (k & 2) * 2 & 15) - static_cast<int>(scale.zero)) *
           scale.factor;
  }

  /// The bytes of `count` weights, where a plain one has `plain_size`.
  OPFORGE_INLINE int bytes_of(int count, int plain_size = 2) const {
    return format == Format::plain ? count * plain_size : format == Format::fp8 ? count : count / 2;
  }

  /// Whether 16-bit or quantised rows of `k` weights can be read 16 bytes at a time.
  bool is_aligned(int k) const {
    return bytes_of(k) % 16 == 0 && vector >= (format == Format::plain ? 8 : 16);
  }
};

template <class F>
void dispatch_format(Format format, F&& f) {
  dispatch_value<Format::plain, Format::fp8, Format::int4>(format, f);
}

/// The K of weights [..., N, K].
int64_t k_of(const Weight& weight);

/// Checks weights for activations `x`, and that they stand for `shape`.
void check_weight(Call& call, const char* name, const char* scale_name, const Weight& weight,
                  const Tensor& x, std::vector<int64_t> shape);

}  // namespace opforge
