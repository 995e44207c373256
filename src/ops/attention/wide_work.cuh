// How a CTA of a kernel for wide heads finds its tile: in the list, or, where decode has few row
// blocks, by splitting their keys for itself, which saves the launch that lists them.
#pragma once

#include "arch/simt/math.cuh"
#include "ops/attention/params.h"

namespace opforge::simt {

OPFORGE_INLINE bool splits_keys(const PrefillParams& p) { return p.ctas_per_head > 0 && !p.tiles; }

/// By a whole warp. Unless it `guesses`, it also writes this CTA's entry of the merge's list.
OPFORGE_DEVICE PrefillTile split_keys(const PrefillParams& p, bool guesses = false) {
  constexpr int kEach = kMostUnlistedBlocks / 32;
  const int lane = threadIdx.x % 32, index = blockIdx.x / p.num_kv_heads,
            head = blockIdx.x % p.num_kv_heads;
  const int per_seq = ceil_div(int{p.gqa_ratio}, p.tile_rows), count = p.num_seqs * per_seq;
  const auto block_at = [&](int number) {
    const int row = number % per_seq * p.tile_rows;
    return RowBlock{p.sequence(number / per_seq), head, row, least(p.tile_rows, p.gqa_ratio - row)};
  };
  int keys[kEach];
  int64_t all_keys = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const KeyRange seen = p.live_keys(p.sequence(least(32 * i + lane, count - 1) / per_seq));
    all_keys += keys[i] = 32 * i + lane < count ? seen.end - seen.begin : 0;
  }
  all_keys = warp_reduce(all_keys, Plus{});

  PrefillTile tile{};
  int tiles = 0, partials = 0;  // Of earlier row blocks.
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (32 * i >= count) break;
    const int parts = 32 * i + lane < count ? p.parts_of(keys[i], all_keys) : 0,
              cut = parts > 1 ? parts : 0;
    const int first = tiles + warp_scan(parts) - parts,
              first_partial = partials + warp_scan(cut) - cut;
    if (const LaneMask owners = ballot(in_range(index - first, parts))) {
      const int owner = first_lane(owners);
      tile = {block_at(32 * i + owner), index - shuffle(first, owner), shuffle(parts, owner),
              shuffle(first_partial, owner)};
    }
    tiles = shuffle(first + parts, 31), partials = shuffle(first_partial + cut, 31);
  }
  if (lane == 0 && !guesses) {
    const int first_cta = head * p.ctas_per_head + tile.first_cta;
    if (tile.parts > 1)
      p.partials.mergings[first_cta + tile.part] = {tile, first_cta, tile.parts, tile.part,
                                                    tile.parts};
    if (index >= partials && index < p.ctas_per_head)
      p.partials.mergings[head * p.ctas_per_head + index] = {};
  }
  return tile;
}

OPFORGE_DEVICE bool is_planner() { return threadIdx.x / 32 == blockDim.x / 32 - 1; }

/// In place of pdl_wait(), by all of the CTA, which gets its tile in `shared`.
OPFORGE_DEVICE void await_work(const PrefillParams& p, PrefillTile& shared) {
  pdl_wait();
  if (is_planner()) {
    const PrefillTile tile = splits_keys(p) ? split_keys(p) : p.work(p.num_tiles(), blockIdx.x);
    if (threadIdx.x % 32 == 0) shared = tile;
  }
  __syncthreads();
}

/// In place of pdl_launch_dependents(). The merge reads its list before its own wait.
OPFORGE_DEVICE void launch_merge() {
  if (!is_planner() || threadIdx.x % 32 != 0) return;
  __threadfence();
  pdl_launch_dependents();
}

}  // namespace opforge::simt
