// Rows of queries, keys or values in shared memory, and how they get there without TMA.
#pragma once

#include "arch/simt/vector.cuh"
#include "arch/sm80/head_tile.cuh"
#include "ops/attention/params.h"

namespace opforge::sm80 {

/// A warp starts filling kCount rows. Lane i gives the source of row i, or null for zeros. Rows of
/// e4m3 fill half of each slot, and need dequantize_rows().
template <int kCount, Reuse kReuse = Reuse::likely, class Tile>
OPFORGE_DEVICE void load_rows(Tile& tile, int first_row, const void* source, int head_dim,
                              bool is_fp8) {
  const auto copy = [&](auto bytes) {
    const char* from = nullptr;
    for_each_slot<kCount>(tile, first_row, [&](int row, int channel, uint4* slot) {
      if (channel < 64)
        from =
            reinterpret_cast<const char*>(simt::shuffle(reinterpret_cast<uint64_t>(source), row));
      copy_async<8 * bytes, least(Tile::kAtoms * 64 * bytes, 256), kReuse>(
          slot, from + channel * bytes, from && channel < head_dim);
    });
  };
  is_fp8 ? copy(Constant<1>{}) : copy(Constant<2>{});
}

/// In place, once this thread's own copies have landed.
template <class T, int kCount, class Tile>
OPFORGE_DEVICE void dequantize_rows(Tile& tile, int first_row) {
  for_each_slot<kCount>(tile, first_row, [](int, int, uint4* slot) {
    *slot = dequantize_fp8_eight<T>(*reinterpret_cast<const uint2*>(slot));
  });
}

/// Adds a warp's 16 rows of weights `s`, as an MMA left them, times the values' channels from
/// 8 * first_chunk.
template <class T, int kAccumulators, int kKeys, int kDim>
OPFORGE_DEVICE void add_values(float (&acc)[kAccumulators], const float (&s)[kKeys / 2],
                               HeadTile<kKeys, kDim>& values, int first_chunk = 0) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < kKeys / 16; ++n) {
    const uint4 weights = as_operand<T>(s, n);
#pragma unroll
    for (int d = 0; d < kAccumulators / 8; ++d) {
      const uint4 v =
          load_transposed(values.at(16 * n + lane % 16, first_chunk + 2 * d + lane / 16));
      mma<T>(&acc[8 * d], weights, v.x, v.y);
      mma<T>(&acc[8 * d + 4], weights, v.z, v.w);
    }
  }
}

/// Tokens before the first sequence and after the last are padding. By the first kWarps warps of
/// every CTA.
template <class T, int kWarps>
OPFORGE_DEVICE void clear_padding(const AttentionParams& p) {
  if (!p.cu_seqlens_q.present) return;
  const int64_t begin = p.cu_seqlens_q(0), end = p.cu_seqlens_q(p.num_seqs);
  if (begin <= 0 && end >= p.num_tokens) return;
#pragma unroll 1
  for (int token = blockIdx.x; token < p.num_tokens; token += gridDim.x) {
    if (token >= begin && token < end) continue;
#pragma unroll 1
    for (int head = threadIdx.x / 32; head < p.num_kv_heads * p.gqa_ratio; head += kWarps) {
#pragma unroll 1
      for (int column = threadIdx.x % 32 * 8; column < p.value_dim; column += 32 * 8)
        simt::store(p.out.at<T>(token, head) + column, simt::Vector<T, 8>{});
      if (threadIdx.x % 32 == 0 && p.lse.data) *p.lse.at<float>(token, head) = -kInfinity;
    }
  }
}

/// The steps of `kKeys` keys, counted from key 0, that cover a range. There is at least one.
struct KeySteps {
  int first, count;
};

template <int kKeys>
OPFORGE_DEVICE KeySteps steps_over(KeyRange range) {
  const int first = range.begin / kKeys;
  return {first, greatest(ceil_div(range.end, kKeys) - first, 1)};
}

template <int kKeys>
OPFORGE_DEVICE KeySteps steps_of(const AttentionParams& p, const PrefillTile& tile) {
  static_assert(kKeys <= kLeastPartKeys);
  const KeySteps all = steps_over<kKeys>(p.seen_by_any(tile));
  if (tile.parts == 1) return all;
  const int each = all.count / tile.parts, longer = all.count % tile.parts;
  return {all.first + tile.part * each + least(tile.part, longer), each + (tile.part < longer)};
}

/// Where this lane's key of a step lies, if each of kWarps warps loads an equal share of them.
template <int kKeys, int kWarps>
OPFORGE_DEVICE KeyPlace look_up_key(const AttentionParams& p, const Sequence& seq, KeyRange seen,
                                    int step) {
  constexpr int kShare = kKeys / kWarps;
  return p.place(seq, seen, step * kKeys + threadIdx.x / 32 * kShare + threadIdx.x % kShare);
}

/// Calls f(Type<T>, Constant<padded head size>).
template <class F>
void dispatch_heads(const AttentionParams& p, F&& f) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<64, 128, 256>(padded_head_dim(p), [&](auto dim) { f(type, dim); });
  });
}

}  // namespace opforge::sm80
