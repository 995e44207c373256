// Tuning rules of the sm90 GEMM: plain functions of a problem and a device.
#pragma once

#include <vector>

#include "ops/gemm/params.h"

namespace opforge {

inline constexpr int kFp8TileRows = 128;
inline constexpr int kMostSplitK = 8;
inline constexpr int kTicketLead = 4;  ///< The stages that hide the drawing of a ticket.

/// The values of k in one stage, for 16-bit tokens. Every stage costs time, so they are as deep as
/// leaves room for four.
constexpr int tile_k_of(Format format, int weight_rows, int tokens) {
  const int rows = weight_rows / packing_of(format) + tokens;
  return rows <= 96 ? 256 : rows <= 192 ? 128 : 64;
}

/// The fewest tokens that a kernel for quantised weights has room for.
constexpr int least_dequant_tokens(Format format) { return format == Format::int4 ? 32 : 128; }

/// The loads of scales for each weight row of a stage.
constexpr int scale_loads_of(Format format, int tile_k) {
  return format == Format::fp4 ? tile_k / 32 : format == Format::int4 ? 2 : 1;
}

/// All that the kernel can run and that may be the fastest, and the one that is predicted to be.
std::vector<HopperTile> hopper_tiles(const GemmParams& p, const DeviceInfo& device);
HopperTile choose_hopper_tile(const GemmParams& p, const DeviceInfo& device);

/// Whether quantising the tokens to e4m3 is faster than dequantising the weights.
bool prefers_fp8_tokens(const GemmParams& p, const DeviceInfo& device);

/// Gathering counts the 16-byte chunks of x in 32 bits.
bool can_gather(const GemmParams& p);

/// Whether the output's rows are whole, aligned runs of 16 bytes, with a stride that fits 32 bits.
bool has_even_rows(const GemmParams& p);

/// Whether tokens come row by row. TMA would load a whole tile for a group's few rows.
bool gathers_tokens(const GemmParams& p, HopperTile tile);

/// Whether clusters draw their tiles by ticket, and are not dealt them in turn.
bool draws_tickets(const GemmParams& p, HopperTile tile, const DeviceInfo& device);

/// The most rows of a tile whose weights no other tile is likely to read. They then need not push
/// the results out of the L2.
int lone_tile_rows(const GemmParams& p, HopperTile tile);

/// The row tiles that pass over all weights together, which keeps both in the L2.
int raster_group_of(const GemmParams& p, HopperTile tile, const DeviceInfo& device);

/// The beginnings of the first wave's weights, which are prefetched while the preceding kernel
/// finishes. With groups they are known only where nearly every group has one tile.
struct EarlyWeights {
  int rows;   ///< Counted through all groups.
  int bytes;  ///< Of each, and of each part of a split-K.
};

EarlyWeights early_weights(const GemmParams& p, HopperTile tile, const DeviceInfo& device);

}  // namespace opforge
