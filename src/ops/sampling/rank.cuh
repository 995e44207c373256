#pragma once

#include "arch/simt/math.cuh"
#include "ops/sampling/params.h"

namespace opforge::simt {

OPFORGE_DEVICE Rank best_of_warp(Rank rank) {
  const uint32_t key = warp_max(static_cast<uint32_t>(rank >> 32));
  return Rank{key} << 32 | warp_max(rank >> 32 == key ? static_cast<uint32_t>(rank) : 0);
}

}  // namespace opforge::simt
