// Elementwise work on a chunk, at either end of the delta rule.
#pragma once

#include "arch/simt/vector.cuh"
#include "ops/gdn/chunk_tiles.cuh"

namespace opforge::sm80 {

/// A thread's share of a chunk: four channels of eight tokens.
inline constexpr int kPatchChannels = 4, kPatchTokens = 8;
using Patch = simt::Vector<uint2, kPatchTokens>;

template <class T>
OPFORGE_DEVICE simt::Vector<float, kPatchChannels> floats_in(uint2 row) {
  return as_float(bit_cast<simt::Vector<T, kPatchChannels>>(row));
}

/// A thread's channels of a chunk in global memory.
template <class T>
class PatchRows {
 public:
  OPFORGE_DEVICE PatchRows(void* data, int64_t row_stride, Chunk chunk, int channel)
      : row_bytes_(2 * static_cast<int>(row_stride)),
        length_(chunk.length),
        top_(static_cast<char*>(data) + int64_t{chunk.begin} * row_bytes_ + 2 * channel) {}
  OPFORGE_DEVICE PatchRows(const Rows& matrix, Chunk chunk, int channel)
      : PatchRows(matrix.data, matrix.offsets.strides[0], chunk, channel) {}

  /// Past the chunk's end, its last row.
  OPFORGE_DEVICE uint2 load(int row) const {
    uint2 values;
    asm volatile("{.reg .u64 a; mad.wide.s32 a, %3, %4, %2; ld.global.v2.u32 {%0, %1}, [a];}"
                 : "=r"(values.x), "=r"(values.y)
                 : "l"(top_), "r"(least(row, length_ - 1)), "r"(row_bytes_));
    return values;
  }

  OPFORGE_DEVICE void store(int row, uint2 values, bool wanted = true) const {
    store_if(wanted && row < length_, top_, row, row_bytes_, values);
  }

 private:
  int row_bytes_, length_;
  char* top_;
};

/// Row `i` of the patch from `first_row` and `channel` of a tile. The swizzle comes last, or the
/// compiler would keep an address for each row.
template <class Tile>
OPFORGE_DEVICE uint2& in_patch(Tile& tile, int first_row, int channel, int i) {
  const uint32_t first = shared_address(tile.at(0, channel / 8) + 8 * first_row) + channel % 8 * 2;
  return *static_cast<uint2*>(__cvta_shared_to_generic((first ^ 16 * i) + 128 * i));
}

}  // namespace opforge::sm80
