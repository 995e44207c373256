// Prefill on NVIDIA cards other than Hopper, as in FlashAttention-2 (Dao, 2023).
//
//   Tile      64 GQA-packed rows, 16 to a warp, by 64 keys, or 32 for heads over 128; mma.sync
//   Pipeline  Two cp.async stages of K and V
#include "ops/attention/softmax.cuh"
#include "ops/attention/tiles.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

template <int kKeys, int kDim>
struct KeysAndValues {
  HeadTile<kKeys, kDim> keys, values;

  /// A warp loads kCount rows of both, where lane i has looked up row first_row + i.
  template <int kCount>
  OPFORGE_DEVICE void load(const AttentionParams& p, int kv_head, int first_row, KeyPlace place) {
    load_rows<kCount>(keys, first_row, p.keys.at(place, kv_head), p.head_dim, p.is_fp8);
    load_rows<kCount>(values, first_row, p.values.at(place, kv_head), p.head_dim, p.is_fp8);
  }

  /// Follows load(), once this thread's copies have landed.
  template <class T, int kCount>
  OPFORGE_DEVICE void dequantize(const AttentionParams& p, int first_row) {
    if (!p.is_fp8) return;
    dequantize_rows<T, kCount>(keys, first_row);
    dequantize_rows<T, kCount>(values, first_row);
  }
};

/// One row of queries as an MMA's first operand: words[i] is this lane's pair of channels 8i on.
template <int kWords, class T>
OPFORGE_DEVICE void load_query(uint32_t (&words)[kWords], const T* row, int head_dim) {
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    words[i] =
        8 * i < head_dim ? reinterpret_cast<const uint32_t*>(row)[4 * i + threadIdx.x % 4] : 0;
  }
}

/// 16 rows in one warp.
template <class T, int kDim>
struct WarpAttention {
  WarpSoftmax<T> softmax;
  uint32_t low[kDim / 8], high[kDim / 8];
  float acc[kDim / 2] = {};

  OPFORGE_DEVICE WarpAttention(const AttentionParams& p, const RowBlock& block, int warp_row)
      : softmax(p, block, warp_row) {
    const int row = warp_row + threadIdx.x % 32 / 4;
    load_query(low, p.row_of<T>(p.q, block, row), p.head_dim);
    load_query(high, p.row_of<T>(p.q, block, row + 8), p.head_dim);
  }

  template <int kKeys>
  OPFORGE_DEVICE void attend(KeysAndValues<kKeys, kDim>& tile, int first_key) {
    const int row = threadIdx.x % 16, chunk = threadIdx.x % 32 / 16;
    float s[kKeys / 2] = {};
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      const uint4 q{low[2 * d], high[2 * d], low[2 * d + 1], high[2 * d + 1]};
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 k = load_matrices(tile.keys.at(16 * n + row, 2 * d + chunk));
        mma<T>(&s[8 * n], q, k.x, k.z);
        mma<T>(&s[8 * n + 4], q, k.y, k.w);
      }
    }
    softmax.weigh(s, first_key);
    softmax.rescale(acc);
    add_values<T>(acc, s, tile.values);
  }
};

constexpr int kWarps = kSm80PrefillRows / 16;

template <int kDim>
constexpr int kKeysPerStep = kDim > 128 ? 32 : 64;

template <int kDim>
using Stage = KeysAndValues<kKeysPerStep<kDim>, kDim>;

template <class T, int kDim>
__global__ __launch_bounds__(32 *
                             kWarps) void prefill_kernel(const __grid_constant__ PrefillParams p) {
  constexpr int kKeys = kKeysPerStep<kDim>;
  constexpr int kShare = kKeys / kWarps;
  Stage<kDim>* stages = aligned_shared<Stage<kDim>>();
  const int warp = threadIdx.x / 32;
  pdl_wait_and_launch();
  if (p.takes_all()) clear_padding<T, kWarps>(p);
  const PrefillTile block = p.work(p.num_tiles(), blockIdx.x);
  if (block.rows == 0) return;

  const KeyRange seen = p.seen_by_any(block);
  const KeySteps steps = steps_of<kKeys>(p, block);
  const auto look_up = [&](int step) {
    return look_up_key<kKeys, kWarps>(p, block.seq, seen, steps.first + step);
  };
  KeyPlace place = look_up(0);
  const auto fetch = [&](int step) {
    stages[step % 2].template load<kShare>(p, block.kv_head, warp * kShare, place);
    commit_copies();
    place = look_up(step + 1);
  };

  fetch(0);
  WarpAttention<T, kDim> attention(p, block, 16 * warp);
  for (int step = 0; step < steps.count; ++step) {
    await_copies<0>();
    stages[step % 2].template dequantize<T, kShare>(p, warp * kShare);
    __syncthreads();
    if (step + 1 < steps.count) fetch(step + 1);
    attention.attend(stages[step % 2], (steps.first + step) * kKeys);
  }
  if (block.parts > 1)
    return attention.softmax.write_partial(attention.acc, p.partials, p.partial_row(block));
  attention.softmax.write(attention.acc, attention.softmax.finish());
}

}  // namespace

void attention_prefill_sm80(const PrefillParams& p, const Launch& launch) {
  dispatch_heads(p, [&](auto type, auto dim) {
    launch_grid(prefill_kernel<type_of<decltype(type)>, dim>,
                {int64_t{p.max_tiles} * p.num_kv_heads, 32 * kWarps, 2 * sizeof(Stage<dim>)},
                launch, p);
  });
}

}  // namespace opforge
