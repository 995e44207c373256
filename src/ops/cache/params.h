#pragma once

#include "core/kernel.h"
#include "core/scales.h"
#include "core/views.h"

namespace opforge {

/// The keys, or the values, on their way into a cache.
struct CacheSide {
  Rows source;  ///< One row per token and head.
  void* cache;
  int64_t block_stride, row_stride, head_stride;
  int vector;
  HeadScales scales;

  template <class T>
  OPFORGE_INLINE T* head_at(int64_t slot, int64_t block_size, int64_t head) const {
    const int64_t block = quotient(slot, block_size);
    return static_cast<T*>(cache) + block * block_stride +
           (slot - block * block_size) * row_stride + head * head_stride;
  }
};

struct CacheWriteParams {
  DType dtype;
  bool quantizes;
  int64_t num_tokens, num_kv_heads, head_dim, block_size, num_slots;
  Indices slots;
  int num_sides;
  CacheSide sides[2];
};

/// A pool seen as bytes. Each block is `num_runs` runs of consecutive bytes.
struct PoolLayout {
  int64_t num_blocks, block_stride, num_runs, run_bytes;
  Offsets run_offsets;
};

/// The pools travel in the 4 KiB of a kernel's parameters, so that a launch needs no upload.
struct BlockCopyParams {
  static constexpr int kMaxPools = 352;
  static constexpr int kMaxLayouts = 4;

  int64_t num_pairs = 0;
  Indices mapping;
  int vector = kMaxVector;  ///< Bytes that every run can be moved in.
  int num_pools = 0, num_layouts = 0;
  PoolLayout layouts[kMaxLayouts];
  char* pools[kMaxPools];
  uint8_t layout_of[kMaxPools];
};

static_assert(sizeof(BlockCopyParams) <= 4000);

OPFORGE_DECLARE_PORTABLE(cache_write, CacheWriteParams);
OPFORGE_DECLARE_PORTABLE(block_copy, BlockCopyParams);

}  // namespace opforge
