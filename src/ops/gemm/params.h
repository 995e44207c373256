// One problem description serves linear, batched_gemm, group_gemm and both GEMMs of fused_moe.
#pragma once

#include "core/kernel.h"
#include "opforge/elementwise.h"
#include "ops/gemm/formats/weights.h"
#include "ops/gemm/grouped/tiles.h"

namespace opforge {

/// How a Hopper kernel cuts up a GEMM.
struct HopperTile {
  int weight_rows = 0, tokens = 0;  ///< What the kernel has room for.
  int cluster = 1;                  ///< CTAs that share one token tile by multicast: 1 or 2.
  int rows = tokens;                ///< The tokens of a whole tile.
  int split_k = 1;                  ///< CTAs that share one tile, each with a part of K.
  int width = weight_rows;          ///< The weight rows of a whole tile.
  bool shares_weights = false;      ///< The cluster has two token tiles, and multicasts weights.
};

/// out[row] = x[row] * weight[group of row]^T.
struct GemmParams : Tiles {
  DType dtype{};
  int32_t num_groups = 1;
  int32_t num_rows = 0;  ///< Of each group; with `counts`, of all groups together.
  int32_t n = 0, k = 0;
  Matrices out, x;
  /// Of a plain product of 16-bit values. The strides of `out` still count 16-bit elements.
  bool has_float_out = false;
  int32_t x_rows = 0;
  Weights weight;
  Coefficients bias;  ///< For each weight row, and with groups, a row of them for each.
  /// The weights are [k, n], where takes_transposed_weights() allows it.
  bool transposed = false;
  /// Or else an operand in their place, which is never promised constant.
  bool has_weights = true;
  /// Another kernel would quantise the tokens on its way, or take in the GEMM of e4m3 ones.
  bool fp8_adds_no_launch = false;

  /// The weights have 2n rows, and out is act_and_mul of their results.
  bool gated = false;
  Activation activation = Activation::silu;

  /// Rows per group, on the device. Without it the groups are a batch of equal problems.
  Indices counts;
  /// Row r reads x[gather[r] / gather_divisor].
  const int32_t* gather = nullptr;
  int32_t gather_divisor = 1;
  /// Row r lands in out[scatter[r]], or nowhere if there is no such row.
  Indices scatter;

  // GemmPlan fills in the rest, and the tiles.
  HopperTile hopper;
  int32_t* tickets = nullptr;  ///< With counts: this GEMM's counter among the totals.
  /// The preceding kernel makes x, and all else was complete before it began.
  bool awaits_only_x = false;
  float* packed = nullptr;  ///< The CPU's copy of some rows of x.
  int64_t packed_floats = 0;
  /// Once x is e4m3, and where out is to be: scales_per_row() for each row.
  const float* x_scales = nullptr;
  float* out_scales = nullptr;

  OPFORGE_INLINE bool grouped() const { return counts.present; }
  OPFORGE_INLINE int32_t weight_rows() const { return gated ? 2 * n : n; }
  OPFORGE_INLINE int32_t num_tiles() const { return tiles ? totals->tiles : max_tiles; }

  OPFORGE_INLINE RowTile tile(int32_t index) const {
    if (tiles) return tiles[index];
    if (num_rows <= tile_rows) return {index, 0, num_rows};
    const int32_t per_group = ceil_div(num_rows, tile_rows);
    const int32_t begin = index % per_group * tile_rows;
    return {index / per_group, begin, least(tile_rows, num_rows - begin)};
  }

  OPFORGE_INLINE int32_t source(int32_t row) const {
    return gather ? gather[row] / gather_divisor : row;
  }

  /// -1 for nowhere.
  OPFORGE_INLINE int32_t destination(int32_t row) const {
    const int64_t index = scatter.present ? scatter(row) : row;
    return in_range(index, num_rows) ? static_cast<int32_t>(index) : -1;
  }

  /// A column past the end reads the last one, and is not stored.
  template <class T, Format kFormat = Format::plain>
  OPFORGE_INLINE WeightRow weight_row(int32_t group, int32_t column, bool second_half) const {
    return weight.at<T, kFormat>(group, least(column, n - 1) + (second_half ? n : 0));
  }
};

/// Zeroes the rows of a grouped GEMM's output that nothing lands in.
struct ZeroUnreachedParams {
  GemmParams gemm;
  uint8_t* reached;  ///< Scratch, one per row.
};

/// A GEMM whose rows are first added to a residual and normalised.
struct NormLinearParams : GemmParams {
  static constexpr int kMostTokens = 4;
  static constexpr int widest(int tokens) { return tokens == 1 ? 4096 : 2048; }

  Matrices residual, normed, sum;
  Coefficients norm_weight;
  float eps, weight_offset;
};

inline constexpr int kCpuTileRows = 256;
inline constexpr int kSimtTileRows = 64;
inline constexpr int kSimtGemvRows = 4;
inline constexpr int kSm80TileRows = 128;
inline constexpr int kSm80SharedBytes = 64 * 1024;

OPFORGE_DECLARE_PORTABLE(list_tiles, GemmParams);
OPFORGE_DECLARE_PORTABLE(zero_unreached, ZeroUnreachedParams);
OPFORGE_DECLARE_PORTABLE(gemm, GemmParams);
void gemv_simt(const GemmParams&, const Launch&);
void gemv_sm80(const GemmParams&, const Launch&);
void gemv_ordered_sm90(const GemmParams&, const Launch&);
void gemv_4bit_sm80(const GemmParams&, const Launch&);
void norm_linear_sm80(const NormLinearParams&, const Launch&);
void norm_linear_ordered_sm90(const NormLinearParams&, const Launch&);
void gemm_sm80(const GemmParams&, const Launch&);
void gemm_fp8_sm90(const GemmParams&, const Launch&);
void gemm_dequant_sm90(const GemmParams&, const Launch&);
void gemm_sm90(const GemmParams&, const Launch&);

}  // namespace opforge
