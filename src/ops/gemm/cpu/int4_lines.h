// Dot products with int4 weights, a *line* at a time: a word of eight codes in each lane, all under
// one scale. Each code is then one shift away, given tokens in the same order.
#pragma once

#include <array>

#include "ops/gemm/formats/dequantize_cpu.h"

namespace opforge::OPFORGE_ISA {

inline constexpr int kLineVectors = 8, kLineWeights = kLineVectors * kLanes;

inline bool has_int4_lines(const Weights& weights, int k) {
  return weights.format == Format::int4 && (k | 1 << weights.column_shift) % kLineWeights == 0;
}

/// With kPairs, tokens stay bfloat16, and meet two codes at a time.
template <bool kPairs>
class Int4Line {
 public:
  /// In place, for a token's vectors of floats, which lie `stride` apart.
  static void order_token(Vec* x, int64_t stride) {
    float values[kLineWeights];
    for (int64_t i = 0; i < kLineVectors; ++i) store(values + i * kLanes, x[i * stride]);
    const auto column = [&](int i) {
      Vec picked{};
      for (int lane = 0; lane < kLanes; ++lane) picked[lane] = values[8 * lane + i];
      return picked;
    };
    for (int i = 0; i < 4; ++i) {
      const Vec even = column(2 * i), odd = column(2 * i + 1);
      x[i * stride] = kPairs ? join_pairs(even, odd) : even;
      x[(i + 4) * stride] = odd;
    }
  }

  /// Adds the products of the line at weight `first` of a row with those of kRows tokens.
  template <int kRows>
  static OPFORGE_INLINE void add(Vec (&sums)[kRows], const Weights& weights, WeightRow row,
                                 int first, const Vec* x, int64_t stride) {
    const Bits words = load_raw<Bits>(row.data + first / 2);
    if constexpr (kPairs) {
      const Scale scale = weights.scale_at<Format::int4>(row, first);
      const Bits table = load_raw<Bits>(kDifferences[scale.zero].data());
      Vec parts[kRows] = {};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Vec pairs = bit_cast<Vec>(look_up_halves(table, words >> 4 * i));
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) parts[r] = pair_dot(parts[r], pairs, x[i * stride + r]);
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r] += parts[r] * scale.factor;
    } else {
      const Dequantizer<Format::int4> dequantize(weights, row, first);
#pragma GCC unroll 8
      for (int i = 0; i < kLineVectors; ++i) {
        const Vec values = dequantize.of_lowest(words >> 4 * i);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sums[r] += values * x[i * stride + r];
      }
    }
  }

 private:
  /// For each zero point, each code less it in bfloat16, twice over.
  alignas(kLineBytes) static constexpr auto kDifferences = [] {
    std::array<std::array<uint16_t, 32>, 16> tables{};
    for (int zero = 0; zero < 16; ++zero) {
      for (int i = 0; i < 32; ++i) {
        const int difference = i % 16 - zero, size = difference < 0 ? -difference : difference;
        const int exponent = size >= 8 ? 3 : size >= 4 ? 2 : size / 2;
        const int bits = size == 0 ? 0 : ((126 + exponent) << 7) + (size << (7 - exponent));
        tables[zero][i] = static_cast<uint16_t>(bits | (difference < 0 ? 0x8000 : 0));
      }
    }
    return tables;
  }();
};

}  // namespace opforge::OPFORGE_ISA
