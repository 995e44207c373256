// Rows of queries, keys or values in shared memory, and how they get there without TMA.
#pragma once

#include "arch/simt/pack.cuh"
#include "arch/sm80/mma.cuh"
#include "ops/attention/params.h"

namespace opforge::sm80 {

template <int kRows, int kDim>
struct HeadTile {
  static constexpr int kSlabs = kDim / 64;
  SwizzledTile<kRows> slabs[kSlabs];

  /// Channels 8 * chunk to 8 * chunk + 7.
  OPFORGE_DEVICE uint4* at(int row, int chunk) { return slabs[chunk / 8].at(row, chunk % 8); }
};

/// A warp fills kCount rows from `first_row`. Lane i gives the source of row i, or null for zeros.
/// 16-bit rows are copied asynchronously; e4m3 rows are widened, and done on return.
template <class T, int kCount, int kRows, int kDim>
OPFORGE_DEVICE void load_rows(HeadTile<kRows, kDim>& tile, int first_row, const void* source,
                              int head_dim, bool is_fp8) {
  constexpr int kSlabs = kDim / 64;
  const int lane = threadIdx.x % 32;
  const auto source_of = [&](int row) {
    return reinterpret_cast<const char*>(simt::shuffle(reinterpret_cast<uint64_t>(source), row));
  };
  if (!is_fp8) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const char* from = source_of(i + lane / 8);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int chunk = slab * 8 + lane % 8;
        copy_async(tile.slabs[slab].at(first_row + i + lane / 8, lane % 8), from + chunk * 16,
                   from && chunk * 8 < head_dim);
      }
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < kCount; i += 4) {
    const auto* from = reinterpret_cast<const Fp8*>(source_of(i + lane / 8));
    simt::Pack<Fp8, 8> packs[kSlabs] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int column = slab * 64 + lane % 8 * 8;
      if (from && column < head_dim) packs[slab] = simt::load<8>(from + column);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      *tile.slabs[slab].at(first_row + i + lane / 8, lane % 8) =
          bit_cast<uint4>(simt::narrow<T>(simt::widen(packs[slab])));
    }
  }
}

/// The steps of `kKeys` keys, counted from key 0, that cover a range. There is at least one.
struct KeySteps {
  int first, count;
};

template <int kKeys>
OPFORGE_DEVICE KeySteps steps_over(KeyRange range) {
  const int first = range.begin / kKeys;
  return {first, greatest(ceil_div(range.end, kKeys) - first, 1)};
}

/// Calls f(Type<T>, Constant<padded head size>).
template <class F>
void dispatch_heads(const AttentionParams& p, F&& f) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<64, 128, 256>(padded_head_dim(p), [&](auto dim) { f(type, dim); });
  });
}

}  // namespace opforge::sm80
