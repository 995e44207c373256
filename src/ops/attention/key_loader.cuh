// How a Hopper kernel's producer warpgroup brings keys or values into shared memory: by TMA, a page
// at a time, or by cp.async where rows may be stale, are e4m3 or do not suit TMA.
#pragma once

#include <numeric>

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "ops/attention/tiles.cuh"

namespace opforge::sm90 {

struct CacheMaps {
  CUtensorMap keys, values;
  int box_rows = 0;  ///< The keys in one TMA load, or 0 where TMA cannot address the cache.
  uint64_t hint = kNoCacheHint;
};

inline CacheMaps describe_cache(const AttentionParams& p, int keys_per_step) {
  const auto steps_suit = [&](const Cache& c) {
    const auto suits = [](int64_t bytes, int size) {
      return size == 1 || (bytes > 0 && bytes < int64_t{1} << 40);
    };
    return suits(c.row_bytes, p.block_size) && suits(c.head_bytes, p.num_kv_heads) &&
           suits(c.block_bytes, p.num_blocks);
  };
  // No box may cross the end of a block.
  const int rows =
      p.max_kv_len == p.block_size ? keys_per_step : std::gcd(int{p.block_size}, keys_per_step);
  if (p.is_fp8 || p.num_blocks == 0 || p.max_kv_len < keys_per_step || rows % 8 != 0 ||
      !steps_suit(p.keys) || !steps_suit(p.values)) {
    return {};
  }
  const auto map = [&](const Cache& c, int dim) {
    return make_tensor_map(c.data, {{dim, 1, 64},
                                    {p.block_size, c.row_bytes / 2, rows},
                                    {p.num_kv_heads, c.head_bytes / 2, 1},
                                    {p.num_blocks, c.block_bytes / 2, 1}});
  };
  return {map(p.keys, p.head_dim), map(p.values, p.value_dim), rows};
}

/// One step's kKeys, of which this thread looks up one.
template <class T, int kKeys>
class KeyLoader {
 public:
  OPFORGE_DEVICE KeyLoader(const AttentionParams& p, const CacheMaps& maps, const RowBlock& block,
                           KeyRange live, int first_key)
      : p_(p),
        maps_(maps),
        head_(block.kv_head),
        // TMA takes whole boxes, so it must not meet rows that may be stale.
        by_tma_(maps.box_rows > 0 && !p.is_fp8 && live.has_all(first_key, kKeys)),
        row_(by_tma_ ? (lane() * 4 + warp()) * maps.box_rows : warp() * kShare + lane()),
        place_(row_ < kKeys ? p.place(block.seq, live, first_key + row_) : KeyPlace{-1, 0}) {}

  template <class... Stages>
  OPFORGE_DEVICE void load_keys(Stages&... stages) const {
    load(p_.keys, maps_.keys, p_.head_dim, stages...);
  }
  template <class... Stages>
  OPFORGE_DEVICE void load_values(Stages&... stages) const {
    load(p_.values, maps_.values, p_.value_dim, stages...);
  }

 private:
  static constexpr int kShare = kKeys / 4;

  static OPFORGE_DEVICE int warp() { return threadIdx.x / 32; }
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }

  /// Every thread arrives once, whichever way the tile comes.
  template <int kDim, int kStages>
  OPFORGE_DEVICE void load(const Cache& cache, const CUtensorMap& map, int dim,
                           Pipeline<kStages>& pipeline,
                           sm80::HeadTile<kKeys, kDim> (&tiles)[kStages],
                           Cursor<kStages>& next) const {
    const Cursor<kStages> at = next;
    next.advance();
    auto& tile = tiles[at.stage];
    pipeline.await_empty(at);
    if (by_tma_) {
      uint64_t* barrier = pipeline.expect(at, row_ < kKeys ? maps_.box_rows * kDim * 2 : 0);
      if (row_ < kKeys) {
#pragma unroll
        for (int atom = 0; atom < kDim / 64; ++atom) {
          cute::SM90_TMA_LOAD_4D::copy(&map, barrier, maps_.hint, tile.atoms[atom].chunks[row_],
                                       atom * 64, place_.row, head_, place_.block);
        }
      }
      __syncwarp();
      return;
    }
    sm80::load_rows<kShare>(tile, warp() * kShare, cache.at(place_, head_), dim, p_.is_fp8);
    if (p_.is_fp8) {
      sm80::await_all_copies();
      sm80::dequantize_rows<T, kShare>(tile, warp() * kShare);
      cutlass::arch::fence_view_async_shared();
      pipeline.expect(at, 0);
    } else {
      pipeline.arrive_after_copies(at);
    }
  }

  const AttentionParams& p_;
  const CacheMaps& maps_;
  int head_;
  bool by_tma_;
  int row_;
  KeyPlace place_;
};

}  // namespace opforge::sm90
