// Dequantises the keys and values that Staging has room for, so that prefill can load them by TMA.
//
//   Tile      Per CTA, a slab of 64 keys of one KV head; per warp and step, one key and its value
//   Pipeline  A warp's eight rows are in flight together
#include "arch/simt/vector.cuh"
#include "arch/sm80/mma.cuh"
#include "ops/attention/params.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kWarpRows = 8, kThreads = 32 * kStagedSlab / kWarpRows;

/// The sequence that has a slab, or -1.
OPFORGE_DEVICE int owner_of(const PrefillParams& p, int slab) {
  __shared__ int owner;
  if (threadIdx.x == 0) owner = -1;
  __syncthreads();
  for (int index = threadIdx.x; index < p.num_seqs; index += kThreads) {
    const int first = p.staging.first_slabs[index];
    const KeyRange live = p.live_keys(p.sequence(index));
    if (first >= 0 && in_range((slab - first) * kStagedSlab, live.end - live.begin)) owner = index;
  }
  __syncthreads();
  return owner;
}

template <class T>
__global__ __launch_bounds__(kThreads) void stage_kernel(const __grid_constant__ PrefillParams p) {
  const int slab = blockIdx.x / p.num_kv_heads, head = blockIdx.x % p.num_kv_heads;
  const int lane = threadIdx.x % 32, first_row = slab * kStagedSlab + threadIdx.x / 32 * kWarpRows;
  pdl_wait_and_launch();
  const int owner = owner_of(p, slab);
  if (owner < 0) return;
  const Sequence seq = p.sequence(owner);
  const KeyRange live = p.live_keys(seq);
  const int first_key = live.begin + first_row - p.staging.first_slabs[owner] * kStagedSlab;
  const KeyPlace own = p.place(seq, live, first_key + lane % kWarpRows);

  uint2 bytes[kWarpRows][2];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const KeyPlace place{shuffle(own.block, r), shuffle(own.row, r)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto* row = static_cast<const uint2*>((i ? p.values : p.keys).at(place, head));
      bytes[r][i] = row && 8 * lane < p.head_dim ? row[lane] : uint2{};
    }
  }
  if (8 * lane >= p.head_dim) return;
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const void* row = (i ? p.staging.values : p.staging.keys).at({0, first_row + r}, head);
      static_cast<uint4*>(const_cast<void*>(row))[lane] = dequantize_fp8_eight<T>(bytes[r][i]);
    }
  }
}

}  // namespace

void stage_keys_sm90(const PrefillParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(stage_kernel<type_of<decltype(type)>>,
                {int64_t{p.staging.slabs} * p.num_kv_heads, kThreads}, launch, p);
  });
}

}  // namespace opforge
