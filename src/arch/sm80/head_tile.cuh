#pragma once

#include "arch/sm80/mma.cuh"

namespace opforge::sm80 {

/// Rows of kDim 16-bit channels in shared memory.
template <int kRows, int kDim>
struct HeadTile {
  static constexpr int kAtoms = kDim / 64;
  SwizzledTile<kRows> atoms[kAtoms];

  /// Channels 8 * chunk to 8 * chunk + 7.
  OPFORGE_DEVICE uint4* at(int row, int chunk) { return atoms[chunk / 8].at(row, chunk % 8); }
};

/// Calls f(row, channel, slot) for this lane's share of a warp's kCount rows from `first_row`.
/// `row` counts from `first_row`, and `slot` holds eight channels.
template <int kCount, int kRows, int kDim, class F>
OPFORGE_DEVICE void for_each_slot(HeadTile<kRows, kDim>& tile, int first_row, F f) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
#pragma unroll
    for (int atom = 0; atom < kDim / 64; ++atom) {
      f(i + lane / 8, atom * 64 + (lane & 7) * 8,
        tile.atoms[atom].at(first_row + i + lane / 8, lane % 8));
    }
  }
}

}  // namespace opforge::sm80
