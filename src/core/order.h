// Scores as unsigned keys, for selecting the best of them.
#pragma once

#include <cfloat>

#include "core/common.h"

namespace opforge {

/// Makes every logit safe to subtract from: NaN becomes -inf, and +inf the largest float.
OPFORGE_INLINE float tame(float logit) {
  return logit > -kInfinity ? least(logit, FLT_MAX) : -kInfinity;
}

/// Orders like the score, with NaN as -inf. 0 is below every key.
OPFORGE_INLINE uint32_t key_of(float score) {
  const auto bits = bit_cast<uint32_t>(greatest(-kInfinity, score + 0.0f));
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

OPFORGE_INLINE float score_of(uint32_t key) {
  return bit_cast<float>(key >> 31 ? key & 0x7fffffffu : ~key);
}

}  // namespace opforge
