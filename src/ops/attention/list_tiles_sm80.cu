// The work of the prefill kernels and the wide one. One CTA lists the row blocks of all long
// sequences, and sorts them by their keys, to a sixteenth of an octave. Where they are too few for
// the card, it cuts their keys into parts, as Flash-Decoding does (Dao et al., 2023). The order
// within a bucket, and of the partial results, varies between runs, which changes no result.
#include <cub/block/block_scan.cuh>

#include "arch/simt/launch.cuh"
#include "ops/attention/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kBuckets = 512;

/// Calls f(block, its keys) in some thread for each, and then synchronises.
template <class F>
OPFORGE_DEVICE void for_each_row_block(const PrefillParams& p, F f) {
  const int lanes = p.num_seqs == 1 ? kBuckets : p.cu_seqlens_q.present ? 32 : 1;
  for (int index = threadIdx.x / lanes; index < p.num_seqs; index += kBuckets / lanes) {
    const Sequence seq = p.sequence(index);
    const int rows = is_short(p, seq) && !p.takes_all() ? 0 : seq.q_len * p.gqa_ratio;
    for (int row = threadIdx.x % lanes * p.tile_rows; row < rows; row += lanes * p.tile_rows) {
      const RowBlock block{seq, 0, row, least(p.tile_rows, rows - row)};
      const KeyRange seen = p.seen_by_any(block);
      f(block, seen.end - seen.begin);
    }
  }
  __syncthreads();
}

/// Gives room to the sequences that use their keys often enough, while it lasts.
OPFORGE_DEVICE void place_staged_keys(const PrefillParams& p, unsigned long long& taken) {
  for (int index = threadIdx.x; index < p.num_seqs; index += kBuckets) {
    const Sequence seq = p.sequence(index);
    const KeyRange live = p.live_keys(seq);
    const int slabs = ceil_div(live.end - live.begin, kStagedSlab);
    const bool pays = seq.q_len * p.gqa_ratio > (kLeastStagedUses - 1) * p.tile_rows;
    int64_t first = -1;
    if (pays && slabs <= p.staging.slabs) first = atomicAdd(&taken, slabs);
    if (first + slabs > p.staging.slabs) first = -1;
    p.staging.first_slabs[index] = static_cast<int>(first);
  }
}

OPFORGE_DEVICE PrefillTile tile_of(const PrefillParams& p, const RowBlock& block) {
  PrefillTile tile{block};
  const int first = p.staging.slabs > 0 ? p.staging.first_slabs[block.seq.index] : -1;
  tile.is_staged = first >= 0;
  if (tile.is_staged) tile.seq.kv_base = first * kStagedSlab - p.live_keys(block.seq).begin;
  return tile;
}

/// All threads write out the parts of the row blocks that were cut, and how to merge them. A cut's
/// `part` holds its place in the list.
OPFORGE_DEVICE void list_parts(const PrefillParams& p, const PrefillTile* cuts, int num_cuts) {
  for (int cta = threadIdx.x; cta < p.partials.num_ctas; cta += kBuckets) {
    const int head = cta / p.ctas_per_head, own = cta % p.ctas_per_head;
    Merging merging{};
    for (int i = 0; i < num_cuts; ++i) {
      PrefillTile tile = cuts[i];
      const int part = own - tile.first_cta, place = tile.part + part;
      if (!in_range(part, tile.parts)) continue;
      tile.part = part;
      if (head == 0 && place < p.max_tiles) p.tiles[place] = tile;
      tile.kv_head = head;
      merging = {tile, cta - part, tile.parts, part, tile.parts};
    }
    p.partials.mergings[cta] = merging;
  }
}

__global__ __launch_bounds__(kBuckets) void list_kernel(const __grid_constant__ PrefillParams p) {
  using Scan = cub::BlockScan<int, kBuckets, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scratch;
  __shared__ int cursors[kBuckets], num_cuts, num_parts;
  __shared__ unsigned long long all_keys, staged_slabs;
  auto* cuts = dynamic_shared<PrefillTile>();
  cursors[threadIdx.x] = 0;
  if (threadIdx.x == 0) all_keys = staged_slabs = num_cuts = num_parts = 0;
  __syncthreads();
  pdl_wait_and_launch();

  if (p.staging.slabs > 0) place_staged_keys(p, staged_slabs);
  if (p.ctas_per_head > 0)
    for_each_row_block(p, [](const RowBlock&, int keys) { atomicAdd(&all_keys, keys); });
  const auto parts_of = [&](int keys) { return p.parts_of(keys, static_cast<int64_t>(all_keys)); };
  const auto cursor_of = [&](int keys, int parts) {
    const int bits = __float_as_int(__fdividef(keys, parts) + 1) - __float_as_int(1);
    return &cursors[kBuckets - 1 - (bits >> 19)];
  };
  for_each_row_block(p, [&](const RowBlock&, int keys) {
    const int parts = parts_of(keys);
    atomicAdd(cursor_of(keys, parts), parts);
  });
  int total;
  Scan(scratch).ExclusiveSum(cursors[threadIdx.x], cursors[threadIdx.x], total);
  __syncthreads();
  for_each_row_block(p, [&](const RowBlock& block, int keys) {
    const int parts = parts_of(keys), place = atomicAdd(cursor_of(keys, parts), parts);
    PrefillTile tile = tile_of(p, block);
    if (parts > 1) {
      tile.part = place, tile.parts = parts, tile.first_cta = atomicAdd(&num_parts, parts);
      cuts[atomicAdd(&num_cuts, 1)] = tile;
    } else if (place < p.max_tiles) {  // Only offsets that fall can overflow the list.
      p.tiles[place] = tile;
    }
  });
  list_parts(p, cuts, num_cuts);
  if (threadIdx.x == 0) *p.queue = {least(total, p.max_tiles), 0};
}

}  // namespace

void list_query_tiles_sm80(const PrefillParams& p, const Launch& launch) {
  launch_grid(list_kernel, {1, kBuckets, sizeof(PrefillTile) * (p.ctas_per_head / 2)}, launch, p);
}

}  // namespace opforge
