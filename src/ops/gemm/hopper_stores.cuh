// The Hopper product's epilogues. Sums come out of the MMAs as [column, token], and are turned on
// their way through shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "ops/gemm/hopper_tiles.cuh"

namespace opforge::sm90 {

using TurningStore = cute::SM90_U16x4_STSM_T;

/// GemmParams::destination() in two steps, since checking an index would wait for its load.
struct Destination {
  int32_t low = -1, high = 0;

  Destination() = default;
  OPFORGE_DEVICE Destination(const GemmParams& p, RowTile tile, int r) {
    const Indices& scatter = p.scatter;
    const auto* words = static_cast<const int32_t*>(scatter.data) +
                        ((tile.begin + r) * scatter.row_stride << scatter.is_wide);
    if (r < tile.rows) low = tile.begin + r;
    if (r < tile.rows && scatter.present) low = words[0];
    if (r < tile.rows && scatter.is_wide) high = words[1];
  }

  OPFORGE_DEVICE int32_t row(const GemmParams& p) const {
    return high == 0 && in_range(low, p.num_rows) ? low : -1;
  }
};

/// Eight values at once if `whole`, or else those that remain.
template <class T>
OPFORGE_DEVICE void store_chunk(T* to, uint4 chunk, bool whole, int remaining) {
  if (whole) {
    *reinterpret_cast<uint4*>(to) = chunk;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < least(remaining, 8); ++i) {
    const uint32_t pair = i < 4 ? (i < 2 ? chunk.x : chunk.y) : (i < 6 ? chunk.z : chunk.w);
    to[i].bits = static_cast<uint16_t>(pair >> i % 2 * 16);
  }
}

/// Writes one consumer's share of one tile.
template <class T, class Tile>
class Writer {
  static constexpr int kBlocks = Tile::kBlocks, kTokens = Tile::kTokens, kRound = Tile::kRound;
  using Sums = typename Tile::Sums;

 public:
  /// Made before the products, which hide the latency of its loads.
  OPFORGE_DEVICE Writer(const HopperParams& p, typename Tile::Shared& shared, int index,
                        RowTile tile)
      : p_(p), shared_(shared), index_(index) {
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i)
      destinations_[i] = {p, tile, i * kWarpgroup + thread()};
  }

  OPFORGE_DEVICE void write(const Sums& sums, const Work& work) {
    sync_warpgroup(index_);
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i) {
      const int r = i * kWarpgroup + thread();
      if (r < round_up(kTokens, kRound)) shared_.destinations[index_][r] = destinations_[i].row(p_);
    }
    if (Tile::kSplits && p_.split > 1) {
      add_up_and_store(sums[0], work);
    } else if (Tile::kTransposed || !p_.gated) {
      turn_and_store<false, Activation::silu>(sums, work);
    } else {
      with_activation(p_.activation, [&](auto kind) { turn_and_store<true, kind>(sums, work); });
    }
  }

 private:
  /// In rounds of kRound tokens: transpose into a buffer, then store its rows 16 bytes a thread.
  /// When gated, a thread's rows g and g + 8 are a gate and its up product.
  template <bool kGated, Activation kKind>
  OPFORGE_DEVICE void turn_and_store(const Sums& sums, const Work& work) {
    constexpr int kHalves = kGated ? 1 : 2;
    constexpr int kChunks = kBlocks * 4 * kHalves;  // Of 8 columns, in a token's row.
    const auto slot = [](int token, int chunk) {
      return token * kChunks + (chunk ^ (kChunks == 4 ? token / 2 % 4 : token % 8));
    };
    const int warp = thread() / 32, lane = thread() % 32;
    float bias[kBlocks][2] = {};
#pragma unroll
    for (int i = 0; i < kBlocks * 2 && !kGated; ++i) {
      bias[i / 2][i % 2] =
          simt::bias_at<T>(p_, work.column + i / 2 * 64 + warp * 16 + i % 2 * 8 + lane / 4);
    }
    // Two tokens' results, of the eight from `token`.
    const auto results = [&](int b, int half, int token) {
      const float* s = &sums[b][token / 2];
      if (kGated) {
        return simt::narrow_pair<T>(activate<kKind, simt::Math>(s[0]) * s[2],
                                    activate<kKind, simt::Math>(s[1]) * s[3]);
      }
      return simt::narrow_pair<T>(s[2 * half] + bias[b][half], s[2 * half + 1] + bias[b][half]);
    };
    const int column = work.column + thread() % kChunks * 8;
    const bool is_own = (index_ * kChunks + thread() % kChunks) * 8 < p_.columns;
    const bool whole = p_.out.vector >= 8 && column + 8 <= p_.n;
    T* out = p_.out.row<T>(work.tile.group, 0) + column;

#pragma unroll
    for (int first = 0; first < kTokens; first += kRound) {
      if (first >= work.tile.rows) break;
      uint4* buffer = shared_.turning[index_][first / kRound % 2];
#pragma unroll
      for (int token = 0; token < least(kRound, kTokens - first); token += 16) {
#pragma unroll
        for (int i = 0; i < kBlocks * kHalves; ++i) {
          const int b = i / kHalves, half = i % kHalves;
          uint4& to = buffer[slot(token + lane % 16, (b * 4 + warp) * kHalves + half)];
          TurningStore::copy(results(b, half, first + token), results(b, half, first + token + 8),
                             reinterpret_cast<cute::uint128_t&>(to));
        }
      }
      sync_warpgroup(index_);
      uint4 chunks[kHalves];
      int32_t rows[kHalves];
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        const int token = (i * kWarpgroup + thread()) / kChunks;
        chunks[i] = buffer[slot(token, thread() % kChunks)];
        rows[i] = shared_.destinations[index_][first + token];
      }
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        if (rows[i] >= 0 && is_own)
          store_chunk(out + rows[i] * p_.out.row_stride, chunks[i], whole, p_.n - column);
      }
    }
  }

  /// The blocks of a split take the runs of eight tokens in turn, and send each other their sums.
  /// They have no further tile, and their producers have left.
  OPFORGE_DEVICE void add_up_and_store(const float (&sums)[kTokens / 2], const Work& work) {
    const int rank = cute::block_rank_in_cluster();
    const auto slot = [&](int index) {
      return &shared_.partial_sums[index][index_ * kWarpgroup + thread()];
    };
    cute::cluster_arrive_relaxed();  // The stages are free.
    cute::cluster_wait();
    int owner = 0, first = 0;
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      if (8 * j >= work.tile.rows) break;
      store_in_block(owner, slot(first + rank), &sums[4 * j]);
      if (++owner == p_.split) owner = 0, first += p_.split;
    }
    cute::cluster_sync();

    const int column = work.column + columns_of(p_, thread() / 32 * 16) + thread() % 32 / 4;
    for (int j = rank; 8 * j < work.tile.rows; j += p_.split) {
      float4 total = {};
#pragma unroll
      for (int i = 0; i < kMostSplit; ++i) {
        const float4 part = i < p_.split ? *slot(j - rank + i) : float4{};
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      const auto row = [&](int i) {
        const int32_t to = shared_.destinations[index_][8 * j + thread() % 4 * 2 + i];
        return to < 0 ? nullptr : p_.out.template row<T>(work.tile.group, to);
      };
      simt::write_pair(p_, row(0), column, 8, total.x, total.z);
      simt::write_pair(p_, row(1), column, 8, total.y, total.w);
    }
  }

  static OPFORGE_DEVICE void store_in_block(int rank, const float4* own, const float* values) {
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(
                     cute::set_block_rank(sm80::shared_address(own), rank)),
                 "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  Destination destinations_[ceil_div(kTokens, kWarpgroup)];
};

}  // namespace opforge::sm90
