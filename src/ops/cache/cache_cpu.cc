// Writes and copies in the paged KV cache (Kwon et al., 2023).
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/cache/store_cpu.h"

namespace opforge::OPFORGE_ISA {
namespace {

template <class T>
void write_token(const CacheWriteParams& p, const CacheSide& side, int64_t token, int64_t slot) {
  for (int64_t head = 0; head < p.num_kv_heads; ++head) {
    store_in_cache<T>(p, side, slot, head, side.source.row<T>(token * p.num_kv_heads + head),
                      p.head_dim);
  }
}

}  // namespace

void cache_write_cpu(const CacheWriteParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    parallel_for(launch, p.num_tokens, p.num_sides * p.num_kv_heads * p.head_dim,
                 [&](int64_t token) {
                   const int64_t slot = p.slots(token);
                   for (int side = 0; side < p.num_sides && slot >= 0; ++side) {
                     write_token<type_of<decltype(type)>>(p, p.sides[side], token, slot);
                   }
                 });
  });
}

void block_copy_cpu(const BlockCopyParams& p, const Launch& launch) {
  const int64_t cost = p.layouts[0].num_runs * p.layouts[0].run_bytes;
  parallel_for(launch, p.num_pools * p.num_pairs, cost, [&](int64_t task) {
    const int64_t pool = task / p.num_pairs;
    const int64_t source = p.mapping(task % p.num_pairs, 0);
    const int64_t destination = p.mapping(task % p.num_pairs, 1);
    if (source < 0 || destination < 0) return;
    const PoolLayout& layout = p.layouts[p.layout_of[pool]];
    for (int64_t run = 0; run < layout.num_runs; ++run) {
      char* start = p.pools[pool] + layout.run_offsets(run);
      memcpy(start + destination * layout.block_stride, start + source * layout.block_stride,
             layout.run_bytes);
    }
  });
}

}  // namespace opforge::OPFORGE_ISA
