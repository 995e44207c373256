// Moving 4-bit codes about within words.
#pragma once

#include "core/common.h"

namespace opforge {

/// Where value j of eight lies in one of our words, and in one of AWQ's.
OPFORGE_INLINE int nibble_of(int j) { return j / 2 + j % 2 * 4; }

/// Exchanges the bits of `low` that `mask` selects with those `shift` higher in `high`.
OPFORGE_INLINE void exchange_bits(uint32_t& high, uint32_t& low, int shift, uint32_t mask) {
  const uint32_t difference = (high >> shift ^ low) & mask;
  low ^= difference;
  high ^= difference << shift;
}

/// Moves nibble j to nibble_of(j).
OPFORGE_INLINE uint32_t interleave_nibbles(uint32_t word) {
  exchange_bits(word, word, 4, 0x00f000f0);
  exchange_bits(word, word, 8, 0x0000ff00);
  return word;
}

}  // namespace opforge
