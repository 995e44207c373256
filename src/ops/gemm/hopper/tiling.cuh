// The Hopper GEMM's parameters, its tile shapes, and their place in shared memory.
//
// With e4m3 on both sides, the loads see each pair of values as one of 16 bits, and a stage is one
// block of scales.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/wgmma.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/hopper/tuning.h"
#include "ops/gemm/hopper/work_queue.cuh"
#include "ops/gemm/quantize/quantize.h"

namespace opforge::sm90 {

using simt::columns_of;
using simt::with_activation;

inline constexpr int kAtomK = SwizzledTile<8>::kWidth;
/// Gate rows alternate with their up rows in runs of so many, so that a thread's accumulators have
/// both.
inline constexpr int kGateRun = 8;

/// Within its warpgroup.
OPFORGE_DEVICE int thread() { return threadIdx.x % kWarpgroup; }

struct HopperParams : GemmParams {
  CUtensorMap weight_map, x_map;
  int cluster, split_k;
  int share;             ///< The tokens, or the weight rows, that each CTA of a cluster loads.
  int columns;           ///< Of the output, in one tile.
  int last_column;       ///< No tile begins later, so the last may repeat some of its neighbour's.
  int across;            ///< The runs of columns, one to a cluster.
  int raster_group;      ///< The row tiles that pass over them together.
  Divisor raster_tiles;  ///< The product of the two.
  int length;            ///< Of a row of x, in 16-bit units.
  int part_length;       ///< What one CTA of a split-K takes of it.
  int split_share;       ///< The runs of eight tokens that it adds up.
  int lone_rows;         ///< A tile with no more rows is taken to be its group's only one.
  EarlyWeights early;
  int ticket_k;  ///< Where in a tile the next one's ticket is drawn.
  int stages;
  int stage_stride;     ///< In bytes.
  int stage_bytes;      ///< That come by TMA.
  bool gathers;         ///< Tokens come row by row, and not by TMA.
  uint32_t row_chunks;  ///< The stride of x, in units of 16 bytes.
  Divisor slots_per_row;
  uint32_t out_row_bytes;  ///< 0 unless has_even_rows().
};

enum class Operands {
  plain,       ///< 16-bit tokens.
  transposed,  ///< Each 64 lines of the weights' tile are 64 values of k, for 64 weight rows.
  fp8,         ///< Tokens in e4m3, like the weights.
};

template <int kWeightRows_, int kTokens_, Format kFormat_ = Format::plain,
          Operands kOperands = Operands::plain>
struct Tiling {
  static constexpr int kWeightRows = kWeightRows_, kTokens = kTokens_;
  static constexpr bool kTransposed = kOperands == Operands::transposed;
  static constexpr bool kFp8 = kOperands == Operands::fp8;
  static constexpr Format kFormat = kFormat_;
  static constexpr bool kDequantizes = kFormat != Format::plain && !kFp8;
  /// How many times shorter than a token's row a weight row is.
  static constexpr int kPacking = kDequantizes ? opforge::kPacking<kFormat> : 1;
  static constexpr int kTileK = kFp8 ? kAtomK : tile_k_of(kFormat, kWeightRows, kTokens);
  static constexpr int kConsumers = kFp8 || kWeightRows == 256 ? 2 : kWeightRows / 64;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
  static constexpr int kAtoms = kTileK / kAtomK, kWeightAtoms = kDequantizes ? 1 : kAtoms;
  /// Warps that start TMA loads. One alone cannot keep up with the smallest stages.
  static constexpr int kLoaders = kWeightRows < 128 && kAtoms == 1 ? 2 : 1;
  /// MMAs side by side per consumer.
  static constexpr int kMmas = ceil_div(kWeightRows, kConsumers * 64);
  static constexpr int kRound = 32 / kMmas;  ///< Tokens that the epilogue transposes at once.
  static constexpr bool kSplitsK = kWeightRows <= 128 && !kTransposed && !kFp8;

  static constexpr bool kMayShareWeights = kFormat == Format::plain && !kTransposed;

  using Accumulators = float[kMmas][kTokens / 2];

  struct Stage {
    SwizzledTile<kWeightRows, kTileK / kPacking / kWeightAtoms / 8> weights[kWeightAtoms];
    SwizzledTile<kTokens> tokens[kAtoms];
  };
  static constexpr int kPipelineBytes = (kFp8 || kConsumers > 2 ? 192 : 208) * 1024;
  /// Whether a stage ends with the last token of a whole tile, so that more stages fit.
  static constexpr bool kTrims = kAtoms == 1 && kFormat == Format::plain;
  /// At the most.
  static constexpr int kStages = kTrims ? 12 : least<int>(kPipelineBytes / sizeof(Stage), 8);

  static constexpr unsigned kScaleRing = 4 * kStages;

  struct Shared {
    OPFORGE_DEVICE Stage& stage(const HopperParams& p, int index) {
      return *reinterpret_cast<Stage*>(stage_memory +
                                       index * (kTrims ? p.stage_stride : sizeof(Stage)));
    }

    union {
      alignas(1024) uint8_t stage_memory[kPipelineBytes];
      float4 partial_acc[kSplitsK ? kTokens / 8 + kMostSplitK - 1 : 1]
                        [kConsumers * kWarpgroup];  ///< At the end of a split-K.
    };
    alignas(1024) uint4 transposed[kConsumers][2][kRound * kMmas * 8];
    int32_t destinations[kConsumers][kFp8 ? 1 : round_up(kTokens, kRound)];
    /// A ring for each token, filled four stages at a time, and padded so that eight rows differ in
    /// their banks.
    alignas(16) float token_scales[kFp8 ? kTokens : 1][kScaleRing + 4];
    /// Each half of the tile has one for its even runs of eight rows and one for its odd runs,
    /// which are the up rows of a gated GEMM.
    simt::Vector<float, 4> weight_scales[kStages];
    Pipeline<kStages> pipeline;
    WorkQueue queue;
  };
  static_assert(kStages + 2 <= WorkQueue::kLength);
  static_assert(kPipelineBytes >= 4 * sizeof(Stage) && sizeof(Shared) <= 227 * 1024);
};

}  // namespace opforge::sm90
