// A chunk's rows in shared memory.
#pragma once

#include "arch/sm80/head_tile.cuh"
#include "core/dispatch.h"
#include "ops/gdn/params.h"

namespace opforge::sm80 {

/// Four warps work on a chunk, each moving 16 of its tokens.
inline constexpr int kChunkWarps = 4;

template <int kKeyDim>
using KeyTile = HeadTile<kChunk, kKeyDim>;
using ValueTile = HeadTile<kChunk, kChunk>;

/// A ChunkWy::Triangle with room for its zeros: [column][row] of blocks.
struct TriangleTile {
  static constexpr int kSide = ChunkWy::Triangle::kSide;
  uint4 blocks[kSide][kSide][32];
};

OPFORGE_DEVICE int chunk_warp() { return threadIdx.x / 32 % kChunkWarps; }

OPFORGE_DEVICE Chunk chunk_of(const Run& run, int index) {
  return {run.begin + index * kChunk, least(run.length - index * kChunk, kChunk), index == 0};
}

/// Adds 1. Whoever sees that through acquired_count() sees all that this thread saw before.
OPFORGE_DEVICE void count_released(int* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}

OPFORGE_DEVICE int acquired_count(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

/// Calls f(slot, address, exists) for this thread's share of a tile of channels from `first`.
template <class T, class Tile, class F>
OPFORGE_DEVICE void for_each_in_chunk(Tile& tile, const Heads& heads, Chunk chunk, int head,
                                      int first, int head_dim, F f) {
  const int first_row = 16 * chunk_warp();
  T* corner = heads.at<T>(chunk.begin + first_row, head) + first;
  for_each_slot<16>(tile, first_row, [&](int row, int channel, uint4* slot) {
    f(slot, corner + row * heads.token_stride + channel,
      first_row + row < chunk.length && first + channel < head_dim);
  });
}

/// Starts filling a tile, with zeros past the chunk's end and past `head_dim`.
template <class T, class Tile>
OPFORGE_DEVICE void load_chunk(Tile& tile, const Heads& heads, Chunk chunk, int head, int first,
                               int head_dim) {
  for_each_in_chunk<T>(tile, heads, chunk, head, first, head_dim,
                       [](uint4* slot, const T* from, bool exists) {
                         copy_async<16, least(128 * Tile::kAtoms, 256)>(slot, from, exists);
                       });
}

/// A place in a 16 x 16 block. Spelled so that the compiler sees all blocks share four addresses.
template <class Tile>
OPFORGE_DEVICE uint4* in_block(Tile& tile, int row, int column, unsigned line, unsigned half) {
  return &tile.atoms[column / 4].chunks[16 * row][0] +
         (8 * line + ((2 * (column % 4) + half) ^ line % 8));
}

// The lane's address for the four matrices of a block, taken down first or across first.

template <class Tile>
OPFORGE_DEVICE uint4* down_first(Tile& tile, int row, int column) {
  return in_block(tile, row, column, threadIdx.x % 16, threadIdx.x / 16 % 2);
}

template <class Tile>
OPFORGE_DEVICE uint4* across_first(Tile& tile, int row, int column) {
  return in_block(tile, row, column, threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8,
                  threadIdx.x / 8 % 2);
}

/// A block as the `a` of an MMA.
template <class Tile>
OPFORGE_DEVICE uint4 load_left(Tile& tile, int row, int column) {
  return load_matrices(down_first(tile, row, column));
}

/// A block as the `b` of two MMAs, which multiply by its transpose.
template <class Tile>
OPFORGE_DEVICE uint4 load_right(Tile& tile, int row, int column) {
  return load_matrices(across_first(tile, row, column));
}

OPFORGE_DEVICE uint4 load_right(TriangleTile& tile, int row, int column) {
  return load_matrices(&tile.blocks[column][row][threadIdx.x % 32]);
}

/// Calls f(Type<T>, Constant<padded key size>).
template <class F>
void dispatch_keys(const ChunkParams& p, F&& f) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<kNarrowKeyDim, kMaxKeyDim>(padded_key_dim(p), [&](auto dim) { f(type, dim); });
  });
}

}  // namespace opforge::sm80
