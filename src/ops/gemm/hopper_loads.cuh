// The Hopper product's tiles, their order, and how they reach shared memory.
//
// With e4m3 on both sides, the loads see each pair of values as one of 16 bits, and a stage is one
// block of scales.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/wgmma.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/hopper_tuning.h"

namespace opforge::sm90 {

using simt::columns_of;

inline constexpr int kSlabDepth = SwizzledTile<8>::kDepth;

/// Within its warpgroup.
OPFORGE_DEVICE int thread() { return threadIdx.x % kWarpgroup; }

struct HopperParams : GemmParams {
  CUtensorMap weight_map, x_map;
  int cluster, split, band;
  int length;           ///< Of a row of x, in 16-bit units.
  int part_length;      ///< What one block of a split takes of it.
  int lone_rows;        ///< A tile with no more rows is taken to be its group's only one.
  int stage_bytes;      ///< That come by TMA.
  bool gathers;         ///< Tokens come row by row, and not by TMA.
  uint32_t row_chunks;  ///< The stride of x, in units of 16 bytes.
  Divisor slots_per_row;
};

enum class Operands {
  plain,
  transposed,  ///< Each 64 lines of the weights' tile are 64 values of k, for 64 weight rows.
  fp8,         ///< Tokens too.
  widened_fp8,
  widened_int4,
};

template <int kWeightRows_, int kTokens_, Operands kOperands = Operands::plain>
struct Tiling {
  static constexpr int kWeightRows = kWeightRows_, kTokens = kTokens_;
  static constexpr bool kTransposed = kOperands == Operands::transposed;
  static constexpr bool kFp8 = kOperands == Operands::fp8;
  static constexpr bool kWidens = kOperands >= Operands::widened_fp8;
  static constexpr Format kFormat = kOperands == Operands::widened_int4 ? Format::int4
                                    : kFp8 || kWidens                   ? Format::fp8
                                                                        : Format::plain;
  /// How many times shorter than a token's row a weight row is.
  static constexpr int kPacking = !kWidens ? 1 : kFormat == Format::fp8 ? 2 : 4;
  static constexpr int kDepth = kFp8 ? kSlabDepth : stage_depth(kFormat, kWeightRows, kTokens);
  static constexpr int kConsumers = kWeightRows > 64 ? 2 : 1;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
  static constexpr int kSlabs = kDepth / kSlabDepth, kWeightSlabs = kWidens ? 1 : kSlabs;
  /// MMAs side by side per consumer.
  static constexpr int kBlocks = kWeightRows / kConsumers / 64;
  static constexpr int kRound = 32 / kBlocks;  ///< Tokens that the epilogue turns at once.
  static constexpr bool kSplits = kBlocks == 1 && !kTransposed;

  using Sums = float[kBlocks][kTokens / 2];

  struct Stage {
    SwizzledTile<kWeightRows, kDepth / kPacking / kWeightSlabs / 8> weights[kWeightSlabs];
    SwizzledTile<kTokens> tokens[kSlabs];
  };
  static constexpr int kStages = 208 * 1024 / sizeof(Stage);

  struct Shared {
    union {
      Stage stages[kStages];
      float4 partial_sums[kSplits ? kTokens / 8 + kMostSplit - 1 : 1]
                         [kConsumers * kWarpgroup];  ///< At the end of a split.
    };
    uint4 turning[kConsumers][2][kRound * kBlocks * 8];
    int32_t destinations[kConsumers][round_up(kTokens, kRound)];
    /// In each sixteen, the four tokens of a lane's sums lie together.
    alignas(16) float token_scales[kStages][kFp8 ? kTokens : 4];
    Pipeline<kStages> pipeline;
  };
  static_assert(kStages >= 4 && sizeof(Shared) <= 227 * 1024);
};

/// The part of every row that this block multiplies.
struct Span {
  int begin, end;

  OPFORGE_DEVICE explicit Span(const HopperParams& p)
      : begin(p.split > 1 ? cute::block_rank_in_cluster() * p.part_length : 0),
        end(least(begin + p.part_length, p.length)) {}
};

struct Work {
  RowTile tile;
  int column;  ///< The first of the output.
};

/// Deals tiles to the clusters in turn, reading each one ahead.
template <class Tile>
class Schedule {
 public:
  OPFORGE_DEVICE explicit Schedule(const HopperParams& p)
      : p_(p),
        row_tiles_(p.num_tiles()),
        index_(blockIdx.x / (p.cluster * p.split)),
        ahead_(find()) {}

  OPFORGE_DEVICE bool next(Work& work) {
    work = ahead_;
    index_ += gridDim.x / (p_.cluster * p_.split);
    ahead_ = find();
    return work.tile.rows > 0;
  }

 private:
  OPFORGE_DEVICE Work find() const {
    const int columns = columns_of(p_, Tile::kWeightRows);
    const int across = ceil_div(p_.n, columns * p_.cluster);
    if (index_ >= row_tiles_ * across) return {};
    const int first = index_ / (p_.band * across) * p_.band;
    const int height = least(p_.band, row_tiles_ - first);
    const int within = index_ - first * across;
    const int rank = blockIdx.x % p_.cluster;
    RowTile tile = p_.tile(first + within % height);
    // TMA is slow on rows that do not exist, so the last tile repeats some of its neighbour's.
    if (!p_.grouped() && tile.begin > 0)
      tile = {tile.group, least(tile.begin, p_.num_rows - p_.tile_rows), p_.tile_rows};
    return {tile, (within / height * p_.cluster + rank) * columns};
  }

  const HopperParams& p_;
  int row_tiles_, index_;
  Work ahead_;
};

template <class Tile>
OPFORGE_DEVICE void load_weights(const HopperParams& p, typename Tile::Stage& stage,
                                 uint64_t* barrier, const Work& work, int k) {
  const int group = p.weight.group_stride ? work.tile.group : 0;
  const uint64_t hint = work.tile.rows <= p.lone_rows ? kReadOnce : kNoCacheHint;
  k /= Tile::kPacking;
#pragma unroll
  for (auto& to : stage.weights) {
    if constexpr (Tile::kTransposed) {
      for (int row = 0; row < Tile::kWeightRows; row += 64) {
        cute::SM90_TMA_LOAD_3D::copy(&p.weight_map, barrier, hint, to.chunks[row],
                                     work.column + row, k, group);
      }
    } else if (p.gated) {
      cute::SM90_TMA_LOAD_5D::copy(&p.weight_map, barrier, hint, &to, k, 0, 0, work.column / 8,
                                   group);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&p.weight_map, barrier, hint, &to, k, work.column, group);
    }
    k += kSlabDepth;
  }
}

/// One thread loads everything. Each block of a cluster loads its share of the tokens for all.
template <class Tile>
OPFORGE_DEVICE void produce(const HopperParams& p, typename Tile::Shared& shared) {
  const int share = blockIdx.x % p.cluster * (p.tile_rows / p.cluster);
  const Span span(p);
  Cursor<Tile::kStages> at;
  Work work;
  for (Schedule<Tile> schedule(p); schedule.next(work);) {
    const int row = work.tile.begin + share;
    const int group = p.x.group_stride ? work.tile.group : 0;
    for (int k = span.begin; k < span.end; k += Tile::kDepth, at.advance()) {
      auto& stage = shared.stages[at.stage];
      shared.pipeline.await_empty(at);
      uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
      load_weights<Tile>(p, stage, barrier, work, k);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        void* to = stage.tokens[slab].chunks[share];
        const int from = k + slab * kSlabDepth;
        if (p.cluster > 1) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p.x_map, barrier, (1 << p.cluster) - 1,
                                                 kNoCacheHint, to, from, row, group);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(&p.x_map, barrier, kNoCacheHint, to, from, row, group);
        }
      }
    }
  }
}

/// The thread that gathers each (row, chunk of 16 bytes).
using GatherThreads =
    cute::Layout<cute::Shape<cute::_16, cute::_8>, cute::Stride<cute::_8, cute::_1>>;

/// The whole warpgroup gathers tokens, or their scales, or both. Rows past
/// the tile's end keep what they held, which only reaches sums that are never stored. One warp per
/// scheduler issues slowly, so each copy has its address ready but for one addition.
template <class Tile>
OPFORGE_DEVICE void produce_gathering(const HopperParams& p, typename Tile::Shared& shared) {
  constexpr int kRowsAtOnce = cute::size<0>(GatherThreads{}),
                kChunks = cute::size<1>(GatherThreads{});
  constexpr int kCopies = Tile::kTokens / kRowsAtOnce;
  const bool gathers = !Tile::kFp8 || p.gathers;
  const Span span(p);
  const int chunk = threadIdx.x % kChunks;
  const int first_row = threadIdx.x / kChunks;
  Cursor<Tile::kStages> at;
  Work work;
  for (Schedule<Tile> schedule(p); schedule.next(work);) {
    const auto slot_of = [&](int r) -> uint32_t {
      const int row = work.tile.begin + least(r, work.tile.rows - 1);
      return p.gather ? p.gather[row] : row;
    };
    uint32_t rows[kCopies], scales[2] = {};  // In units of 16 bytes, and of floats.
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows[i] = slot_of(first_row + i * kRowsAtOnce);
#pragma unroll
    for (int i = 0; i < 2 && Tile::kFp8; ++i) scales[i] = slot_of(threadIdx.x + i * kWarpgroup);
#pragma unroll
    for (uint32_t& row : rows) row = p.slots_per_row.divide(row) * p.row_chunks + chunk;
#pragma unroll
    for (uint32_t& scale : scales)
      scale = p.slots_per_row.divide(scale) * ceil_div(p.length, kSlabDepth);
    const int copies = ceil_div(work.tile.rows - first_row, kRowsAtOnce);

    for (int k = span.begin; k < span.end; k += Tile::kDepth, at.advance()) {
      auto& stage = shared.stages[at.stage];
      shared.pipeline.await_empty(at);
      if (threadIdx.x == 0) {
        uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
        load_weights<Tile>(p, stage, barrier, work, k);
        if (!gathers) {
          cute::SM90_TMA_LOAD_3D::copy(&p.x_map, barrier, kNoCacheHint, &stage.tokens, k,
                                       work.tile.begin, 0);
        }
      }
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs && gathers; ++slab) {
        const uint4* x = static_cast<const uint4*>(p.x.data) + k / 8 + slab * 8;
        const uint32_t to = sm80::shared_address(stage.tokens[slab].at(first_row, chunk));
        const bool inside = k + slab * kSlabDepth + chunk * 8 < p.length;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          sm80::copy_async_if(i < copies, to + i * kRowsAtOnce * 128, x, rows[i], inside);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 && Tile::kFp8; ++i) {
        const int r = threadIdx.x + i * kWarpgroup;
        const uint32_t to = sm80::shared_address(
            &shared.token_scales[at.stage][(r & ~14) | (r & 6) << 1 | (r & 8) >> 2]);
        sm80::copy_async_if(r < work.tile.rows, to, p.x_scales + k / kSlabDepth, scales[i], true);
      }
      shared.pipeline.arrive_after_copies(at);
    }
  }
  sm80::await_all_copies();
}

}  // namespace opforge::sm90
