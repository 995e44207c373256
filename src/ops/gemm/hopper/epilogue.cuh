// The Hopper GEMM's epilogues. Under swap-AB the accumulators are [column, token], so they are
// transposed on their way through shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "ops/gemm/hopper/scheduler.cuh"

namespace opforge::sm90 {

using sm80::store_if;
using TransposingStore = cute::SM90_U16x4_STSM_T;

/// GemmParams::destination() in two steps, since checking an index would wait for its load. It is
/// held through a main loop, which has no register to spare for an Indices::Pending.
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
class Epilogue {
  static constexpr int kMmas = Tile::kMmas, kTokens = Tile::kTokens, kRound = Tile::kRound;
  using Accumulators = typename Tile::Accumulators;

 public:
  /// Made before the mainloop, which hides the latency of its loads.
  OPFORGE_DEVICE Epilogue(const HopperParams& p, typename Tile::Shared& shared, int index,
                          RowTile tile)
      : p_(p), shared_(shared), index_(index) {
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i)
      destinations_[i] = {p, tile, i * kWarpgroup + thread()};
  }

  OPFORGE_DEVICE void write(const Accumulators& acc, const Work& work) {
    share_destinations();
    store(acc, work);
  }

  /// The CTAs of a split-K each take some runs of eight tokens, and send each other their
  /// accumulators of them. They have no further tile, and their producers have left.
  OPFORGE_DEVICE void add_up_and_write(const float (&acc)[kTokens / 2], Work work) {
    const int rank = cute::block_rank_in_cluster(), share = p_.split_share;
    const auto slot = [&](int sender, int j) {
      return &shared_.partial_acc[sender * share + j][index_ * kWarpgroup + thread()];
    };
    cute::cluster_arrive_relaxed();  // The stages are free.
    share_destinations();
    cute::cluster_wait();
    int owner = 0, place = 0;
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      if (8 * j >= work.tile.rows) break;
      const float4 four{acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
      if (owner == rank) {
        *slot(rank, place) = four;
      } else {
        store_in_cta(owner, slot(rank, place), four);
      }
      if (++place == share) place = 0, ++owner;
    }
    cute::cluster_sync();

    constexpr int kMostShare = round_up(kTokens / 2, 16) / 8;
    float totals[kMmas][4 * kMostShare] = {};
#pragma unroll 1
    for (int sender = 0; sender < p_.split_k; ++sender) {
#pragma unroll
      for (int j = 0; j < kMostShare; ++j) {
        const float4 part = j < share ? *slot(sender, j) : float4{};
        float* total = &totals[0][4 * j];
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
    }
    const int skipped = 8 * share * rank;
    work.tile.rows = least(work.tile.rows - skipped, 8 * share);
    store(totals, work, skipped);
  }

 private:
  OPFORGE_DEVICE void share_destinations() {
    sync_warpgroup(index_);
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i) {
      const int r = i * kWarpgroup + thread();
      if (r < round_up(kTokens, kRound)) shared_.destinations[index_][r] = destinations_[i].row(p_);
    }
  }

  /// Of the tile's tokens after the `skipped`.
  template <int kAccumulators>
  OPFORGE_DEVICE void store(const float (&acc)[kMmas][kAccumulators], const Work& work,
                            int skipped = 0) {
    if (!Tile::kTransposed && p_.gated) {
      with_activation(p_.activation, [&](auto kind) {
        transpose_and_store<true, true, kind>(acc, work, skipped);
      });
    } else if (p_.out_row_bytes > 0) {
      transpose_and_store<true>(acc, work, skipped);
    } else if (!Tile::kTransposed && p_.has_float_out) {
      store_floats(acc, work, skipped);
    } else {
      transpose_and_store<false>(acc, work, skipped);
    }
  }

  /// Straight from the accumulators: eight lanes fill a sector.
  template <int kAccumulators>
  OPFORGE_DEVICE void store_floats(const float (&acc)[kMmas][kAccumulators], const Work& work,
                                   int skipped) {
    const int first_token = thread() % 4 * 2, rows = work.tile.rows - first_token;
    T* top = p_.out.row<T>(0, work.tile.begin + skipped + first_token);
#pragma unroll
    for (int i = 0; i < kMmas * 2; ++i) {
      const int offset = i / 2 * 64 + thread() / 32 * 16 + i % 2 * 8 + thread() % 32 / 4;
      const int column = work.column + offset;
      if (index_ * kMmas * 64 + offset >= p_.columns || column >= p_.n) continue;
      const float bias = simt::bias_at<T>(p_, 0, column);
#pragma unroll
      for (int j = 0; j < kAccumulators / 2; ++j) {
        const int token = j / 2 * 8 + j % 2;
        if (token >= rows) break;
        reinterpret_cast<float*>(top + token * p_.out.row_stride)[column] =
            acc[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] + bias;
      }
    }
  }

  /// In rounds of kRound tokens: transpose into a buffer, then store its rows 16 bytes a thread.
  /// When gated, a thread's rows g and g + 8 are a gate and its up product. kEven is
  /// has_even_rows().
  template <bool kEven, bool kGated = false, Activation kKind = Activation::silu, int kAccumulators>
  OPFORGE_DEVICE void transpose_and_store(const float (&acc)[kMmas][kAccumulators],
                                          const Work& work, int skipped) {
    constexpr int kHalves = kGated ? 1 : 2;
    constexpr int kChunks = kMmas * 4 * kHalves;  // Of 8 columns, in a token's row.
    const auto slot = [](int token, int chunk) {
      return token * kChunks + (chunk ^ (kChunks == 4 ? token / 2 % 4 : token % 8));
    };
    const int warp = thread() / 32, lane = thread() % 32;
    float bias[kMmas][2] = {};
#pragma unroll
    for (int i = 0; i < kMmas * 2 && p_.bias.data; ++i) {
      const int column = work.column + (i / 2 * 4 + warp) * 8 * kHalves + lane / 4;
      bias[i / 2][i % 2] = simt::paired_bias<T>(p_, work.tile.group, column, 8, i % 2);
    }
    // Two tokens' results, of the eight from `token`.
    const auto results = [&](int b, int half, int token) {
      const float* s = &acc[b][token / 2];
      if (kGated) {
        return simt::convert_pair<T>(
            act_and_mul<kKind, simt::Math>(s[0] + bias[b][0], s[2] + bias[b][1]),
            act_and_mul<kKind, simt::Math>(s[1] + bias[b][0], s[3] + bias[b][1]));
      }
      return simt::convert_pair<T>(s[2 * half] + bias[b][half], s[2 * half + 1] + bias[b][half]);
    };
    const int column = work.column + thread() % kChunks * 8;
    const bool is_own = (index_ * kChunks + thread() % kChunks) * 8 < p_.columns && column < p_.n;
    T* out = p_.out.row<T>(work.tile.group, 0) + column;

#pragma unroll
    for (int first = 0; first < 2 * kAccumulators; first += kRound) {
      if (first >= work.tile.rows) break;
      uint4* buffer = shared_.transposed[index_][first / kRound % 2];
#pragma unroll
      for (int token = 0; token < least(kRound, 2 * kAccumulators - first); token += 16) {
#pragma unroll
        for (int i = 0; i < kMmas * kHalves; ++i) {
          const int b = i / kHalves, half = i % kHalves;
          uint4& to = buffer[slot(token + lane % 16, (b * 4 + warp) * kHalves + half)];
          TransposingStore::copy(results(b, half, first + token),
                                 results(b, half, first + token + 8),
                                 reinterpret_cast<cute::uint128_t&>(to));
        }
      }
      sync_warpgroup(index_);
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        const int token = (i * kWarpgroup + thread()) / kChunks;
        const uint4 chunk = buffer[slot(token, thread() % kChunks)];
        const bool wanted = is_own && first + token < work.tile.rows;
        const int32_t row = wanted ? shared_.destinations[index_][skipped + first + token] : -1;
        if constexpr (kEven) {
          store_if(row >= 0, out, row, p_.out_row_bytes, chunk);
        } else if (row >= 0) {
          const bool whole = p_.out.vector >= 8 && column + 8 <= p_.n;
          store_chunk(out + row * p_.out.row_stride, chunk, whole, p_.n - column);
        }
      }
    }
  }

  static OPFORGE_DEVICE void store_in_cta(int rank, const float4* own, float4 values) {
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(
                     cute::set_block_rank(sm80::shared_address(own), rank)),
                 "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
                 : "memory");
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  Destination destinations_[ceil_div(kTokens, kWarpgroup)];
};

}  // namespace opforge::sm90
