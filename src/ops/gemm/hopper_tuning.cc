// The tile with the least predicted time wins. The constants are cycles, fitted to an H100's times
// for dense products and expert layers from 16 to 2,048 rows a group.
#include "ops/gemm/hopper_tuning.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/gemm/tuning.h"

namespace opforge {
namespace {

constexpr double kMemoryBytesPerCycle = 13.25;  ///< For each multiprocessor.
/// To bring in a row of 64 values. Neighbours that want the same rows share their way from the L2.
constexpr double kSharedRowCycles = 1.8, kOwnRowCycles = 2.7;
constexpr double kStageCycles = 110, kTileCycles = 1100, kSplitCycles = 6000;

/// The row tiles of an average group.
double tiles_down(const GemmParams& p, HopperTile tile) {
  const int rows = typical_rows(p);
  if (!p.grouped()) return ceil_div(rows, tile.rows);
  const auto deviation = static_cast<int>(std::sqrt(rows));
  int tiles = 0;
  for (const int steps : {-1, 0, 1, 2})
    tiles += ceil_div(std::max(rows + steps * deviation, 1), tile.rows);
  return tiles / 4.0;
}

int64_t tiles_across(const GemmParams& p, HopperTile tile) {
  return active_groups(p) * ceil_div(p.weight_rows(), tile.weight_rows);
}

/// Of one block for one tile of `rows` tokens.
double tile_cycles(const GemmParams& p, HopperTile tile, double rows) {
  const bool is_fp8 = p.weight.quantizes_activations;
  const int depth = is_fp8 ? 128 : stage_depth(p.weight.format, tile.weight_rows, tile.tokens);
  const double slabs = depth / 64.0;
  const double multiply = tile.weight_rows * rows / (tile.weight_rows > 128 ? 31 : 32);
  double stage = 0;
  if (is_fp8) {
    stage = 400 + 1.8 * multiply;
  } else if (p.weight.format != Format::plain) {
    stage = 450 + slabs * (330 + 0.65 * multiply);
  } else {
    const double tokens =
        gathers_tokens(p, tile) ? rows : tile.rows * (tile.cluster > 1 ? 0.75 : 1);
    const double load =
        (tile.weight_rows + tokens) * (p.grouped() ? kOwnRowCycles : kSharedRowCycles);
    stage = std::max(slabs * multiply, kStageCycles + slabs * load);
  }
  const double epilogue = (tile.weight_rows > 128 ? 4.5 : 3.5) * multiply;
  const double exchange = tile.split > 1 ? kSplitCycles + 7 * multiply : 0;
  return ceil_div(p.k, depth * tile.split) * stage + epilogue + kTileCycles + exchange;
}

/// Rises with the predicted time: the fourth powers of the blocks' and the memory's, added.
double cost(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const double down = tiles_down(p, tile);
  const double waves = static_cast<double>(tiles_across(p, tile)) * down / device.num_units;
  const double blocks = p.grouped()
                            ? (waves + 0.75) * tile_cycles(p, tile, typical_rows(p) / down + 8)
                            : std::ceil(waves) * tile_cycles(p, tile, tile.rows);

  // Short runs of many rows suit the memory less, and a second tile's weights can miss the L2.
  const int depth = stage_depth(p.weight.format, tile.weight_rows, tile.tokens);
  const double waste = 0.025 * tile.weight_rows / depth + 0.16 * std::min(down - 1, 0.75);
  const double bytes = static_cast<double>(active_groups(p) * p.weight_rows()) *
                       (p.weight.bytes_of(p.k) + 2.0 * typical_rows(p));
  const double memory = bytes * (1 + waste) / (kMemoryBytesPerCycle * device.num_units);
  return blocks * blocks * blocks * blocks + memory * memory * memory * memory;
}

/// The largest that lets all tiles run at once. A cluster lies within a group of about 16
/// multiprocessors, so larger ones leave some of those out.
int widest_split(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  if (tile.weight_rows > 128 || tile.cluster > 1 || p.transposed) return 1;
  const int64_t tiles = tiles_across(p, tile) * ceil_div(busy_rows(p), tile.rows);
  const auto fits = [&](int split) {
    return tiles * split <= device.num_units - (split - 2) * (device.num_units / 16);
  };
  int split = 1;
  while (split < kMostSplit && fits(split + 1)) ++split;
  return split;
}

/// Smallest first, which have more stages and so should win a tie.
template <class F>
void for_each_shape(const GemmParams& p, F f) {
  if (p.weight.quantizes_activations)
    return f({128, folds_scales(p) ? kFoldedFp8TileRows : kFp8TileRows});
  if (p.weight.format != Format::plain) {
    for (const int tokens : {32, 128, 256}) {
      // A stage has two int4 scales for each row.
      const bool has_scales =
          stage_depth(p.weight.format, 128, tokens) / 2 <= int64_t{1} << p.weight.column_shift;
      if (p.weight.format == Format::int4 ? has_scales : tokens > 32) f({128, tokens});
    }
    return;
  }
  if (!p.transposed) {
    // Some groups can have many times the typical rows.
    if (!p.grouped()) f({64, 16}), f({64, 32});
    for (const HopperTile tile : {HopperTile{64, 64}, {64, 128}, {128, 64}, {128, 128}}) f(tile);
  }
  const bool pairs_up = !p.gather && ceil_div(p.weight_rows(), 128) % 2 == 0;
  f({128, 256, pairs_up && (p.grouped() || p.transposed || p.k > 4096) ? 2 : 1});
  if (!p.transposed) f({256, 160});
}

}  // namespace

HopperTile choose_hopper_tile(const GemmParams& p, const DeviceInfo& device) {
  HopperTile best{};
  double least_cost = std::numeric_limits<double>::infinity();
  const auto consider = [&](HopperTile tile) {
    if (const double own = cost(p, tile, device); own < least_cost) best = tile, least_cost = own;
  };
  for_each_shape(p, [&](HopperTile tile) {
    // Without groups, any height may be the one that fills the last wave.
    if (!p.grouped()) tile.rows = std::min(tile.tokens, round_up(typical_rows(p), 16));
    do {
      consider(tile);
      HopperTile parted = tile;
      if ((parted.split = widest_split(p, tile, device)) > 1) consider(parted);
    } while (!p.grouped() && (tile.rows -= 16) > tile.tokens / 2);
  });
  return best;
}

bool folds_scales(const GemmParams& p) {
  return p.weight.row_shift > 0 && (!p.gated || p.n % 64 == 0);
}

bool can_gather(const GemmParams& p) {
  return p.x_rows * std::max<int64_t>(p.x.row_stride, p.k) < (int64_t{1} << 35);
}

bool gathers_tokens(const GemmParams& p, HopperTile tile) {
  return p.gather || (p.grouped() && tile.cluster == 1 && typical_rows(p) <= 16 && can_gather(p));
}

int lone_tile_rows(const GemmParams& p, HopperTile tile) {
  // The L2 fetches 256 bytes at once, and would drop what a shallower stage leaves to the next.
  const int depth = stage_depth(p.weight.format, tile.weight_rows, tile.tokens);
  const bool is_deep = p.weight.bytes_of(depth) >= 256;
  return is_deep && p.grouped() && busy_rows(p) <= tile.rows ? tile.rows * 7 / 8 : 0;
}

int band_height(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const int down = ceil_div(busy_rows(p), tile.rows);
  const int64_t across = ceil_div(p.weight_rows(), tile.weight_rows);
  // The order within a group does not matter if all its tiles run at once.
  return down * across <= device.num_units / 2 ? 1 : std::min(down, 8);
}

}  // namespace opforge
