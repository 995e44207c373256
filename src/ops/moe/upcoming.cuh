#pragma once

#include "arch/simt/vendor.cuh"
#include "ops/moe/params.h"

namespace opforge::simt {

/// The first warps of the first CTAs take the pieces in turn.
OPFORGE_DEVICE void prefetch_upcoming(const Upcoming& upcoming) {
  const int ctas = least<int>(gridDim.x, Upcoming::kCtas);
  if (blockIdx.x >= ctas || threadIdx.x >= kWarpSize || threadIdx.y > 0) return;
  for (int i = threadIdx.x * ctas + blockIdx.x; i < upcoming.pieces; i += kWarpSize * ctas)
    prefetch_early(upcoming.data + i * Upcoming::kPiece, Upcoming::kPiece);
}

}  // namespace opforge::simt
