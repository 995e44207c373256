// The Hopper product's tiles, their place in shared memory, and their order.
//
// With e4m3 on both sides, the loads see each pair of values as one of 16 bits, and a stage is one
// block of scales.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/wgmma.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/hopper/tuning.h"

namespace opforge::sm90 {

using simt::columns_of;
using simt::with_activation;

inline constexpr int kSlabDepth = SwizzledTile<8>::kDepth;
/// Gate rows alternate with their up rows in runs of so many, so that a thread's sums have both.
inline constexpr int kGateRun = 8;

/// Within its warpgroup.
OPFORGE_DEVICE int thread() { return threadIdx.x % kWarpgroup; }

/// Within the block, in a way that tells the compiler that all lanes agree.
OPFORGE_DEVICE int warp_index() { return simt::shuffle(threadIdx.x / 32, 0); }

struct HopperParams : GemmParams {
  CUtensorMap weight_map, x_map;
  int cluster, split;
  int share;          ///< The tokens that each block of a cluster loads.
  int columns;        ///< Of the output, in one tile.
  int across;         ///< The runs of columns, one to a cluster.
  int band;           ///< The row tiles that pass over them together.
  Divisor band_size;  ///< The product of the two.
  int length;         ///< Of a row of x, in 16-bit units.
  int part_length;    ///< What one block of a split takes of it.
  int split_share;    ///< The runs of eight tokens that it adds up.
  int lone_rows;      ///< A tile with no more rows is taken to be its group's only one.
  int guessed_bytes;  ///< See guessed_row_bytes().
  int stages;
  int stage_stride;     ///< In bytes.
  int stage_bytes;      ///< That come by TMA.
  bool gathers;         ///< Tokens come row by row, and not by TMA.
  uint32_t row_chunks;  ///< The stride of x, in units of 16 bytes.
  Divisor slots_per_row;
  uint32_t out_row_bytes;  ///< 0 unless has_even_rows().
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
  static constexpr int kConsumers = kWeightRows == 256 ? 2 : kWeightRows / 64;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
  static constexpr int kSlabs = kDepth / kSlabDepth, kWeightSlabs = kWidens ? 1 : kSlabs;
  /// Warps that start TMA loads. One alone cannot keep up with the smallest stages.
  static constexpr int kLoaders = kConsumers == 1 && kSlabs == 1 ? 2 : 1;
  /// MMAs side by side per consumer.
  static constexpr int kBlocks = kWeightRows / kConsumers / 64;
  static constexpr int kRound = 32 / kBlocks;  ///< Tokens that the epilogue turns at once.
  static constexpr bool kSplits = kWeightRows <= 128 && !kTransposed && !kFp8;

  using Sums = float[kBlocks][kTokens / 2];

  struct Stage {
    SwizzledTile<kWeightRows, kDepth / kPacking / kWeightSlabs / 8> weights[kWeightSlabs];
    SwizzledTile<kTokens> tokens[kSlabs];
  };
  static constexpr int kRingBytes = (kFp8 || kConsumers > 2 ? 192 : 208) * 1024;
  /// Whether a stage ends with the last token of a whole tile, so that more stages fit.
  static constexpr bool kTrims = kSlabs == 1 && kFormat == Format::plain;
  static constexpr int kStages = kTrims ? 12 : kRingBytes / sizeof(Stage);  ///< At the most.

  struct Shared {
    OPFORGE_DEVICE Stage& stage(const HopperParams& p, int index) {
      return *reinterpret_cast<Stage*>(ring + index * (kTrims ? p.stage_stride : sizeof(Stage)));
    }

    union {
      alignas(1024) uint8_t ring[kRingBytes];
      float4 partial_sums[kSplits ? kTokens / 8 + kMostSplit - 1 : 1]
                         [kConsumers * kWarpgroup];  ///< At the end of a split.
    };
    alignas(1024) uint4 turning[kConsumers][2][kRound * kBlocks * 8];
    int32_t destinations[kConsumers][round_up(kTokens, kRound)];
    /// A ring of its own, which moves on at a tile's first stage and at every fourth after it.
    simt::Pack<float, 4> token_scales[kStages][kFp8 ? kTokens : 1];
    Pipeline<kStages> pipeline;
  };
  static_assert(kRingBytes >= 4 * sizeof(Stage) && sizeof(Shared) <= 227 * 1024);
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
class Schedule {
 public:
  OPFORGE_DEVICE explicit Schedule(const HopperParams& p)
      : p_(p),
        row_tiles_(p.num_tiles()),
        index_(cute::cluster_id_in_grid().x),
        work_(find()),
        ahead_(find()) {}

  OPFORGE_DEVICE bool has_work() const { return simt::shuffle(work_.tile.rows, 0) > 0; }
  OPFORGE_DEVICE const Work& work() const { return work_; }
  /// The next work. Past the end it has no rows, and is of the first group.
  OPFORGE_DEVICE const Work& ahead() const { return ahead_; }
  OPFORGE_DEVICE void advance() { work_ = ahead_, ahead_ = find(); }

 private:
  OPFORGE_DEVICE Work find() {
    const int index = index_;
    index_ += cute::cluster_grid_dims().x;
    if (index >= row_tiles_ * p_.across) return {};
    const int first = p_.band_size.divide(index) * p_.band;
    const unsigned height = least(p_.band, row_tiles_ - first), within = index - first * p_.across;
    const int down = first + within % height, rank = blockIdx.x & (p_.cluster - 1);
    const int column = (within / height * p_.cluster + rank) * p_.columns;
    // threadIdx.y is zero. Without it the tile would go to uniform registers at once, and stall.
    if (p_.tiles) return {p_.tiles[down + threadIdx.y], column};
    // TMA is slow on rows that do not exist, so the last tile repeats some of its neighbour's.
    const RowTile tile = p_.tile(down);
    if (tile.begin == 0) return {tile, column};
    return {{tile.group, least(tile.begin, p_.num_rows - p_.tile_rows), p_.tile_rows}, column};
  }

  const HopperParams& p_;
  int row_tiles_, index_;
  Work work_, ahead_;
};

}  // namespace opforge::sm90
