#include <algorithm>

#include "core/call.h"
#include "opforge/cache.h"
#include "ops/cache/params.h"

namespace opforge {
namespace {

constexpr Kernel<BlockCopyParams> kKernels[] = {OPFORGE_PORTABLE(block_copy)};

PoolLayout layout_of(const Tensor& pool) {
  // Source and destination lie alike, so a block can be walked in memory order.
  Tensor block = slice(pool, 0, 0, 1);
  const int element = size_of(pool.dtype);
  for (int i = 0; i < block.rank; ++i) {
    block.strides[i] *= element;
    for (int j = i; j > 0 && block.stride(j - 1) < block.stride(j); --j) {
      block = transpose(block, j - 1, j);
    }
  }
  int64_t run_bytes = element;
  int dims = block.rank;
  while (dims > 0 && (block.size(dims - 1) == 1 || block.stride(dims - 1) == run_bytes)) {
    run_bytes *= block.size(--dims);
  }
  return {pool.size(0), pool.stride(0) * element, block.numel() * element / run_bytes, run_bytes,
          Offsets(block, dims)};
}

bool operator==(const PoolLayout& a, const PoolLayout& b) {
  const auto same = [](const auto& x, const auto& y) { return std::equal(x, x + kMaxRank, y); };
  return a.num_blocks == b.num_blocks && a.block_stride == b.block_stride &&
         a.run_bytes == b.run_bytes && same(a.run_offsets.sizes, b.run_offsets.sizes) &&
         same(a.run_offsets.strides, b.run_offsets.strides);
}

/// Returns false if `p` has no room for it.
bool add_pool(BlockCopyParams& p, const Tensor& pool) {
  const PoolLayout layout = layout_of(pool);
  int index = 0;
  while (index < p.num_layouts && !(p.layouts[index] == layout)) ++index;
  if (index == BlockCopyParams::kMaxLayouts || p.num_pools == BlockCopyParams::kMaxPools) {
    return false;
  }
  if (index == p.num_layouts) p.layouts[p.num_layouts++] = layout;
  p.layout_of[p.num_pools] = static_cast<uint8_t>(index);
  p.pools[p.num_pools++] = static_cast<char*>(pool.data);

  int64_t bits = reinterpret_cast<int64_t>(pool.data) | layout.block_stride | layout.run_bytes;
  for (const int64_t stride : layout.run_offsets.strides) bits |= stride;
  p.vector = least(p.vector, vector_dividing(bits));
  return true;
}

void check_mapping(const Call& call, const Tensor& block_mapping, int64_t num_blocks) {
  const std::vector<int64_t> pairs = call.visible_indices(block_mapping);
  call.require_below("block_mapping", pairs, num_blocks);
  std::vector<int64_t> sources;
  std::vector<int64_t> destinations;
  for (size_t i = 0; i < pairs.size(); i += 2) {
    if (pairs[i] < 0 || pairs[i + 1] < 0) continue;
    sources.push_back(pairs[i]);
    destinations.push_back(pairs[i + 1]);
  }
  call.require_distinct("block_mapping", destinations);
  std::sort(sources.begin(), sources.end());
  for (const int64_t block : destinations) {
    call.require(!std::binary_search(sources.begin(), sources.end(), block),
                 "block_mapping must not use a block as both source and destination, got ", block);
  }
}

}  // namespace

void block_copy(const Context& ctx, const std::vector<Tensor>& key_caches,
                const std::vector<Tensor>& value_caches, const Tensor& block_mapping) {
  Call call(ctx, "block_copy");
  call.input("block_mapping", block_mapping).index().shape({Argument::kAny, 2});
  call.require(value_caches.empty() || value_caches.size() == key_caches.size(),
               "value_caches must have ", key_caches.size(), " entries like key_caches, got ",
               value_caches.size());
  std::vector<const Tensor*> pools;
  int64_t num_blocks = INT64_MAX;
  for (const auto* list : {&key_caches, &value_caches}) {
    for (const Tensor& pool : *list) {
      call.output(list == &key_caches ? "key_caches" : "value_caches", pool).rank(1, kMaxRank);
      num_blocks = least(num_blocks, pool.size(0));
      if (pool.numel() > 0) pools.push_back(&pool);
    }
  }
  check_mapping(call, block_mapping, num_blocks);

  call.launch([&](const Launch& launch) {
    for (auto pool = pools.begin(); pool != pools.end();) {
      BlockCopyParams p{};
      p.num_pairs = block_mapping.size(0);
      p.mapping = Indices(block_mapping);
      while (pool != pools.end() && add_pool(p, **pool)) ++pool;
      launch_best(kKernels, p, launch);
    }
  });
}

}  // namespace opforge
