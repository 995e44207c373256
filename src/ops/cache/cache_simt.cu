// Writes and copies in the paged KV cache (Kwon et al., 2023), with a thread for each vector.
#include "ops/cache/store.cuh"

namespace opforge {
namespace {

using namespace simt;

template <class T, int N>
struct WriteVector {
  static constexpr int kVector = N;
  CacheWriteParams p;

  /// `row` counts tokens, then heads, then keys and values.
  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    const bool both = p.num_sides == 2;
    const CacheSide& side = p.sides[both ? row % 2 : 0];
    if (both) row /= 2;
    const int64_t token = quotient(row, p.num_kv_heads);
    const int64_t head = row - token * p.num_kv_heads;
    const Vector<T, N> vec = load<N>(side.source.row<T>(row) + column);
    const int64_t slot = p.slots(token);
    if (in_range(slot, p.num_slots)) store_in_cache<T>(p, side, slot, head, column, vec);
  }
};

template <int N>
struct CopyBytes {
  static constexpr int kVector = N;
  BlockCopyParams p;

  /// `row` counts pools, then pairs. Its width is that of the largest block.
  OPFORGE_DEVICE void operator()(int64_t row, int64_t byte) const {
    const int64_t pool = quotient(row, p.num_pairs);
    const int64_t source = p.mapping(row - pool * p.num_pairs, 0);
    const int64_t destination = p.mapping(row - pool * p.num_pairs, 1);
    const PoolLayout& layout = p.layouts[p.layout_of[pool]];
    const int64_t run = quotient(byte, layout.run_bytes);
    if (run >= layout.num_runs || !in_range(source, layout.num_blocks) ||
        !in_range(destination, layout.num_blocks)) {
      return;
    }
    char* start = p.pools[pool] + layout.run_offsets(run) + (byte - run * layout.run_bytes);
    store(start + destination * layout.block_stride, load<N>(start + source * layout.block_stride));
  }
};

}  // namespace

void cache_write_simt(const CacheWriteParams& p, const Launch& launch) {
  map_float_vectors<WriteVector>(launch, p.num_tokens * p.num_kv_heads * p.num_sides, p.head_dim,
                                 common_vector(p.head_dim, p.sides[0], p.sides[1]), p);
}

void block_copy_simt(const BlockCopyParams& p, const Launch& launch) {
  int64_t block_bytes = 0;
  for (int i = 0; i < p.num_layouts; ++i) {
    block_bytes = greatest(block_bytes, p.layouts[i].num_runs * p.layouts[i].run_bytes);
  }
  dispatch_value<16, 8, 4, 2, 1>(p.vector, [&](auto n) {
    map_vectors(launch, p.num_pools * p.num_pairs, block_bytes, CopyBytes<decltype(n)::value>{p});
  });
}

}  // namespace opforge
