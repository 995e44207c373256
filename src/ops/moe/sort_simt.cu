// A stable counting sort of slots by expert. Each CTA counts one chunk, and then places it behind
// what the earlier chunks put in each bucket. Few slots take a single launch, in which every CTA
// counts them all.
#include <cub/block/block_scan.cuh>

#include "arch/simt/launch.cuh"
#include "core/dispatch.h"
#include "ops/gemm/grouped/list_tiles.cuh"
#include "ops/moe/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr size_t kSharedBytes = 46 * 1024;  // The scans have the rest.
constexpr int kMostThreads = SortParams::kChunkStep;

/// Of this CTA's chunk, or with `next` of the following one.
OPFORGE_DEVICE int chunk_begin(const SortParams& p, bool next = false) {
  return least<int>((blockIdx.x + next) * p.chunk_slots, p.num_slots);
}

OPFORGE_DEVICE void clear(int* counters, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  __syncthreads();
}

OPFORGE_DEVICE void count_slots(const SortParams& p, int begin, int end, int* histogram) {
#pragma unroll 4
  for (int slot = begin + threadIdx.x; slot < end; slot += blockDim.x)
    atomicAdd(&histogram[p.routing.bucket(slot)], 1);
}

/// The lanes whose `value`, at most `limit`, equals this one's, among those that are `active`.
OPFORGE_DEVICE LaneMask lanes_alike(int value, int limit, bool active) {
  LaneMask lanes = ballot(active);
  for (int bit = 1; bit <= limit; bit *= 2) {
    const LaneMask set = ballot(value & bit);
    lanes &= value & bit ? set : ~set;
  }
  return lanes;
}

__global__ __launch_bounds__(kMostThreads) void count_kernel(
    const OPFORGE_GRID_CONSTANT SortParams p) {
  int* counters = dynamic_shared<int>();
  const int buckets = p.routing.num_experts + 1;
  clear(counters, buckets);
  pdl_wait_and_launch();
  count_slots(p, chunk_begin(p), chunk_begin(p, true), counters);
  __syncthreads();
  for (int i = threadIdx.x; i < buckets; i += blockDim.x) {
    p.histograms[blockIdx.x * buckets + i] = counters[i];
  }
}

/// The `rank`-th expert that has slots, or -1. By a whole warp.
OPFORGE_DEVICE int find_busy_expert(const SortParams& p, const int* totals, int rank) {
  const int lane = threadIdx.x;
  for (int first = 0; first < p.routing.num_experts; first += kWarpSize) {
    const bool is_busy = first + lane < p.routing.num_experts && totals[first + lane] > 0;
    const LaneMask busy = ballot(is_busy), earlier = busy & ((LaneMask{1} << lane) - 1);
    if (const LaneMask found = ballot(is_busy && count_lanes(earlier) == rank))
      return first + first_lane(found);
    rank -= count_lanes(busy);
  }
  return -1;
}

/// By a whole warp of the `index`-th CTA that does so.
OPFORGE_DEVICE void prefetch_first_experts(const SortParams& p, int index, const int* totals) {
  constexpr int kPiece = FirstExperts::kShare / kWarpSize;
  const FirstExperts& first = p.first_experts;
  const int shares = ceil_div(first.bytes, FirstExperts::kShare);
  const int expert = find_busy_expert(p, totals, index / shares);
  const int begin = index % shares * FirstExperts::kShare + threadIdx.x * kPiece;
  if (expert >= 0 && begin < first.bytes)
    prefetch_early(first.data + expert * first.stride + begin, least(kPiece, first.bytes - begin));
}

/// Two counters per bucket, and a byte for each warp.
OPFORGE_INLINE constexpr size_t place_bytes(int buckets, int threads) {
  return sizeof(int) * 2 * buckets + round_up(buckets * (threads / kWarpSize), 4);
}

template <int kThreads>
__global__ __launch_bounds__(kThreads) void place_kernel(const OPFORGE_GRID_CONSTANT SortParams p) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scratch;
  int* counters = dynamic_shared<int>();
  const int dropped = p.routing.num_experts;
  const int buckets = dropped + 1;
  int* totals = counters;
  int* cursors = counters + buckets;
  auto* warp_counts = reinterpret_cast<uint8_t*>(cursors + buckets);
  clear(counters, place_bytes(buckets, kThreads) / sizeof(int));
  pdl_wait_and_launch();

  if (!p.histograms) {
    count_slots(p, 0, p.num_slots, totals);
    if (blockIdx.x < p.num_chunks) count_slots(p, 0, chunk_begin(p), cursors);
  } else {
    // Several threads share a bucket's column of the histograms.
    const int sharers = greatest(kThreads / buckets, 1);
    for (int i = threadIdx.x; i < sharers * buckets; i += kThreads) {
      int all = 0;
      int earlier = 0;
#pragma unroll 8
      for (int chunk = i / buckets; chunk < p.num_chunks; chunk += sharers) {
        const int count = p.histograms[chunk * buckets + i % buckets];
        all += count;
        if (chunk < blockIdx.x) earlier += count;
      }
      atomicAdd(&totals[i % buckets], all);
      atomicAdd(&cursors[i % buckets], earlier);
    }
  }
  __syncthreads();

  const int list = blockIdx.x - p.num_chunks, prefetcher = list - p.num_lists();
  if (prefetcher >= 0) {
    if (threadIdx.x < kWarpSize) prefetch_first_experts(p, prefetcher, totals);
    return;
  }
  if (list >= 0) {
    return list_tiles<kThreads>(p.lists[list], dropped, p.num_slots,
                                [&](int group) { return totals[group]; });
  }

  for (int first = 0, carried = 0; first < buckets; first += kThreads) {
    const int bucket = first + threadIdx.x;
    const int total = bucket < buckets ? totals[bucket] : 0;
    int before, sum;
    Scan(scratch).ExclusiveSum(total, before, sum);
    if (bucket < buckets) cursors[bucket] += carried + before;
    if (bucket < dropped && blockIdx.x == 0) p.counts[bucket] = total;
    carried += sum;
    __syncthreads();
  }

  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int end = chunk_begin(p, true);
  for (int first = chunk_begin(p); first < end; first += kThreads) {
    const int slot = first + threadIdx.x;
    const int bucket = slot < end ? p.routing.bucket(slot) : 0;
    const LaneMask alike = lanes_alike(bucket, dropped, slot < end);
    const bool leads = slot < end && lane == first_lane(alike);
    if (leads) warp_counts[warp * buckets + bucket] = count_lanes(alike);
    __syncthreads();
    int place = cursors[bucket] + count_lanes(alike & ((LaneMask{1} << lane) - 1));
#pragma unroll 8
    for (int w = 0; w < warp; ++w) place += warp_counts[w * buckets + bucket];
    if (slot < end) {
      p.dst_to_src[place] = bucket == dropped ? -1 : slot;
      if (p.src_to_dst) p.src_to_dst[slot] = bucket == dropped ? -1 : place;
    }
    __syncthreads();
    if (leads) {
      atomicAdd(&cursors[bucket], count_lanes(alike));
      warp_counts[warp * buckets + bucket] = 0;
    }
    __syncthreads();
  }
}

}  // namespace

void sort_slots_simt(const SortParams& p, const Launch& launch) {
  const int buckets = p.routing.num_experts + 1;
  if (p.histograms) {
    launch_grid(count_kernel, {p.num_chunks, kMostThreads, sizeof(int) * buckets}, launch, p);
  }
  // Very many experts leave shared memory for few warps.
  static_assert(place_bytes(kMaxExperts + 1, 64) <= kSharedBytes);
  int wanted = least(p.chunk_slots, kMostThreads);
  if (place_bytes(buckets, wanted) > kSharedBytes) wanted = 64;
  dispatch_value<kMostThreads, SortParams::kShortChunk, 64>(wanted, [&](auto threads) {
    launch_grid(place_kernel<threads>,
                {p.num_chunks + p.num_lists() + p.first_experts.ctas, dim3(threads),
                 place_bytes(buckets, threads)},
                launch, p);
  });
}

}  // namespace opforge
