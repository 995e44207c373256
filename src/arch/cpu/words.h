#pragma once

#include "arch/cpu/vec.h"

namespace opforge::OPFORGE_ISA {

/// Operands as 32-bit *words*: one value converted to float, or with kPairs two bfloat16 as they
/// are.
template <class T, bool kPairs>
struct Words {
  using Element = T;
  static constexpr int kValues = kLanes * (kPairs ? 2 : 1);  ///< In a vector.

  static OPFORGE_INLINE Vec whole(const T* from) {
    return kPairs ? load_raw<Vec>(from) : load(from);
  }

  /// Vector `index` of a row of `k` values, with zeros past its end.
  static OPFORGE_INLINE Vec read(const T* row, int index, int k) {
    const int first = index * kValues;
    if (first + kValues <= k) return whole(row + first);
    T padded[kValues] = {};
    memcpy(padded, row + first, (k - first) * sizeof(T));
    return whole(padded);
  }

  static OPFORGE_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
    if constexpr (kPairs) {
      return pair_dot(sum, a, b);
    } else {
      return sum + a * b;
    }
  }

  /// The step of a register micro-kernel: acc[j][i] += word(j) * vector(i).
  template <int kWords, int kVectors, class Word, class Vector>
  static OPFORGE_INLINE void outer_product(Vec (&acc)[kWords][kVectors], Word word, Vector vector) {
#pragma GCC unroll 12
    for (int j = 0; j < kWords; ++j) {
      const Vec w = broadcast(word(j));
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) acc[j][i] = multiply_add(acc[j][i], w, vector(i));
    }
  }
};

/// Words of two bfloat16.
OPFORGE_INLINE Vec round_to_pairs(Vec first, Vec second) {
  return bit_cast<Vec>(float_to_bits<BFloat16, Bits>(first) | float_to_bits<BFloat16, Bits>(second)
                                                                  << 16);
}

/// The same, for values that were converted from bfloat16.
OPFORGE_INLINE Vec join_pairs(Vec first, Vec second) {
  return bit_cast<Vec>(bit_cast<Bits>(first) >> 16 | bit_cast<Bits>(second));
}

}  // namespace opforge::OPFORGE_ISA
