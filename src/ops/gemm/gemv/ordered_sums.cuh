// Row sums with the bits of Hopper's tiled GEMMs, for batch invariance. They rely on its tensor
// cores adding all the products of one MMA at once, whatever their places and whichever operand
// holds the weights.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/wgmma.cuh"
#include "ops/gemm/gemv/row_sums.cuh"
#include "ops/gemm/quantize/quantize.h"

namespace opforge::sm80 {

/// With MMAs that take K in order. It calls loading() before it waits for the weights, and ready()
/// before it reads `acc`.
template <class Tile, class T, int kCount, class Loading, class Ready>
OPFORGE_DEVICE void multiply_in_order(float4 (&acc)[kCount], const Tile& tile,
                                      const T* const (&tokens)[kCount], Loading loading,
                                      Ready ready) {
  simt::Vector<uint2, Tile::kOrderedMmas> x[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) x[n] = tile.token_in_order(tokens[n]);
  loading();
  const auto weights = tile.weights_in_order();
  ready();
#pragma unroll
  for (int i = 0; i < Tile::kOrderedMmas * kCount; ++i) {
    const uint2 token = x[i % kCount][i / kCount];
    mma<T>(acc[i % kCount], weights[i / kCount], token.x, token.y);
  }
}

/// For 16-bit weights. The warps load together but multiply in turn, and hand the accumulators on.
template <int kCount = 1>
class OrderedSums {
 public:
  static constexpr int kFragments = kCount;
  static constexpr bool kIsOrdered = true;

  static simt::Grid grid(int64_t ctas, int warps, int /*k*/) {
    return gemv_grid(ctas, warps, kCount);
  }

  template <class Tile, class T>
  OPFORGE_DEVICE void add(const Tile& tile, const T* const (&tokens)[kCount], int k) {
    float4 acc[kCount] = {};
    const auto take_over = [&] {
      if (turn_ < k) end_turn();
#pragma unroll
      for (int i = 0; i < kCount && k > 0; ++i) acc[i] = handed_[32 * i];
    };
    multiply_in_order(acc, tile, tokens, [&] { await_turn(k - kWarpTileK); }, take_over);
#pragma unroll
    for (int i = 0; i < kCount; ++i) handed_[32 * i] = acc[i];
    end_turn();
  }

  template <class F>
  OPFORGE_DEVICE void finish(int k, F done) {
    await_turn(k);
    for (int i = threadIdx.x / 32; i < kCount; i += blockDim.x / 32) done(i, handed_[32 * i]);
  }

 private:
  OPFORGE_DEVICE void end_turn() { simt::meet_at_barrier(), turn_ += kWarpTileK; }

  OPFORGE_DEVICE void await_turn(int k) {
#pragma unroll 1
    while (turn_ < k) end_turn();
  }

  float4* handed_ = simt::dynamic_shared<float4>() + threadIdx.x % 32;
  int turn_ = 0;  ///< As a place in K.
};

/// For e4m3 on both sides, and up to kTokens. That GEMM starts afresh for each block of scales, so
/// all warps quantise and multiply at once, and only the sum of the blocks' terms is in order.
///
/// Only wgmma rounds as it does, and a warpgroup's warps share its token operand. So each fills
/// some rows of that with its own part of K, and keeps the results of just those. All four must
/// call add() together, for consecutive tiles.
template <int kTokens>
class Fp8Sums {
  static constexpr int kRows = greatest(kTokens, 2), kPairs = kRows / 2;
  static constexpr int kBlocks = kWarpTileK / kFp8Block;

  /// Of one block, for a lane's two weight rows and two tokens.
  struct Term {
    float4 product, factor;
  };

  /// A warpgroup's, for its four warp tiles.
  union Slot {
    uint4 tokens[kWarpTileK / 16][4 * kRows];
    Term terms[4 * kBlocks][kPairs][8];
  };

 public:
  static constexpr int kFragments = 1;
  static constexpr bool kIsOrdered = true;

  static simt::Grid grid(int64_t ctas, int warps, int k) {
    return {ctas, dim3(sm90::kWarpgroup * greatest((warps + 2) / 4, 1)),
            sizeof(Slot) * ceil_div(k, kFp8SumsStep)};
  }

  template <class Tile, class T>
  OPFORGE_DEVICE void add(const Tile& tile, const T* const (&tokens)[1], int k) const {
    const int warp = threadIdx.x / 32 % 4, pair = lane() % kPairs;
    Slot& slot = slots()[static_cast<unsigned>(k) / kFp8SumsStep];
    const float scale = quantize(slot, warp, tokens[0] + k);
    cutlass::arch::fence_view_async_shared();
    sync();

    auto weights = tile.weights_in_order();
    float acc[kBlocks][2 * kRows];
    sm90::pin(weights.values);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      const int block = i % kBlocks, step = 4 * block + i / kBlocks;
      sm90::wgmma_fp8<4 * kRows>(acc[block], weights[step],
                                 sm90::unswizzled_descriptor(slot.tokens, 2 * step), i >= kBlocks);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    sync();

#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      sm90::pin(acc[block]);
      const float even = simt::shuffle(scale, 16 * block + 2 * pair),
                  odd = simt::shuffle(scale, 16 * block + 2 * pair + 1);
      const float low = tile.factor(0, block), high = tile.factor(1, block);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        if ((4 * j + lane() % 4) / kPairs != warp) continue;
        const float* own = &acc[block][4 * j];
        slot.terms[kBlocks * warp + block][pair][fragment_row()] = {
            {own[0], own[1], own[2], own[3]}, {even * low, odd * low, even * high, odd * high}};
      }
    }
  }

  /// Of the tiles from `begin` to `end`, after a barrier.
  OPFORGE_DEVICE float4 total(int begin, int end) const {
    const Term* first = &slots()->terms[0][lane() % kPairs][fragment_row()];
    float4 sum = {};
#pragma unroll 4
    for (int block = begin / kFp8Block; block < end / kFp8Block; ++block) {
      const auto [product, factor] = first[block * kPairs * 8];
      sum = {fmaf(product.x, factor.x, sum.x), fmaf(product.y, factor.y, sum.y),
             fmaf(product.z, factor.z, sum.z), fmaf(product.w, factor.w, sum.w)};
    }
    return sum;
  }

  template <class F>
  OPFORGE_DEVICE void finish(int k, F done) const {
    __syncthreads();
    if (threadIdx.x < 32) done(0, total(0, k));
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }
  static OPFORGE_DEVICE Slot* slots() { return aligned_shared<Slot>(); }
  static OPFORGE_DEVICE void sync() { sm90::sync_warpgroup(threadIdx.x / sm90::kWarpgroup); }

  /// As quantize_fp8, into the places that weights_in_order() gives each value. Lanes 4t to 4t + 3
  /// point to token t, and lane 16 * block + t returns its scale.
  template <class T>
  static OPFORGE_DEVICE float quantize(Slot& slot, int warp, const T* own) {
    uint4 loaded[kTokens];
    const auto floats = [&](int t) {
      return simt::as_float(bit_cast<simt::Vector<T, 8>>(loaded[t]));
    };
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const auto address = reinterpret_cast<uintptr_t>(own);
      const T* token =
          kTokens > 1 ? reinterpret_cast<const T*>(simt::shuffle(address, 4 * t)) : own;
      loaded[t] = reinterpret_cast<const uint4*>(token)[lane()];
    }
    float own_largest = 0;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float largest = 0;
#pragma unroll
      for (const float value : floats(t).values) largest = fmaxf(largest, fabsf(value));
      largest = simt::warp_reduce(largest, simt::Larger{}, 16);
      if (lane() % kTokens == t) own_largest = largest;
    }
    const float scale = QuantizeParams::scale_for(own_largest), own_inverse = 1 / scale;
    sm90::pin(loaded);  // Or their floats would stay in registers.
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float inverse =
          kTokens > 1 ? simt::shuffle(own_inverse, lane() / 16 * 16 + t) : own_inverse;
      simt::Vector<float, 8> values = floats(t);
#pragma unroll
      for (float& value : values.values) value *= inverse;
      const auto words = bit_cast<simt::Vector<uint32_t, 2>>(simt::round_to<Fp8>(values));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4& chunk = slot.tokens[lane() / 4 * 2 + half][kRows * warp + t];
        reinterpret_cast<uint32_t*>(&chunk)[lane() % 2 * 2 + lane() / 2 % 2] = words[half];
      }
    }
    return scale;
  }
};

}  // namespace opforge::sm80
