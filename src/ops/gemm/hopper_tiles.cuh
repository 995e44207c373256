// The Hopper product's tiles, their place in shared memory, and their order.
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
  folded_fp8,  ///< The same, where folds_scales() holds.
  widened_fp8,
  widened_int4,
};

template <int kWeightRows_, int kTokens_, Operands kOperands = Operands::plain>
struct Tiling {
  static constexpr int kWeightRows = kWeightRows_, kTokens = kTokens_;
  static constexpr bool kTransposed = kOperands == Operands::transposed;
  static constexpr bool kFolds = kOperands == Operands::folded_fp8;
  static constexpr bool kFp8 = kOperands == Operands::fp8 || kFolds;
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
  /// Gate rows alternate with their up rows in runs of so many. A thread's two rows are 8 apart.
  static constexpr int kGateRun = kFp8 ? 4 : 8;
  static constexpr bool kSplits = kBlocks == 1 && !kTransposed;

  using Sums = float[kBlocks][kTokens / 2];

  struct Stage {
    SwizzledTile<kWeightRows, kDepth / kPacking / kWeightSlabs / 8> weights[kWeightSlabs];
    SwizzledTile<kTokens> tokens[kSlabs];
  };
  static constexpr int kStages = (kFp8 ? 200 : 208) * 1024 / sizeof(Stage);

  struct Shared {
    union {
      Stage stages[kStages];
      float4 partial_sums[kSplits ? kTokens / 8 + kMostSplit - 1 : 1]
                         [kConsumers * kWarpgroup];  ///< At the end of a split.
    };
    uint4 turning[kConsumers][2][kRound * kBlocks * 8];
    int32_t destinations[kConsumers][round_up(kTokens, kRound)];
    /// Of each token: [1] for up rows, and [0] for others. In each sixteen, the four tokens of a
    /// lane's sums lie together.
    alignas(16) float scales[kStages][2][kFp8 ? kTokens : 4];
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

  /// What next() will give. Past the end it has no rows, and is of the first group.
  OPFORGE_DEVICE const Work& ahead() const { return ahead_; }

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

}  // namespace opforge::sm90
