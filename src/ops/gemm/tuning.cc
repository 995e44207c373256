#include "ops/gemm/tuning.h"

#include <algorithm>
#include <cmath>

namespace opforge {
namespace {

/// What one multiprocessor can read from the L2 per cycle while all the others do too.
constexpr double kBytesPerCycle = 40;
/// The same through registers, where few loads are in flight while the MMAs run.
constexpr double kStreamedBytesPerCycle = 18;

constexpr double kLaunchCycles = 3000;

int64_t active_groups(const GemmParams& p) {
  return p.grouped() ? std::min(p.num_groups, p.num_rows) : p.num_groups;
}

/// The rows that few groups exceed, if rows fall to groups at random.
int busy_rows(const GemmParams& p) {
  const int rows = typical_rows(p);
  return p.grouped() ? std::min(rows + static_cast<int>(2 * std::sqrt(rows)), p.num_rows) : rows;
}

/// Rough cycles for tiles in shared memory, where each step of 64 along k is bound by the tensor
/// cores or by the L2.
double hopper_cycles(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const int row_tiles = ceil_div(busy_rows(p), tile.tokens);
  const int tokens = ceil_div(typical_rows(p), row_tiles) + (p.grouped() ? 8 : 0);
  const int64_t tiles = active_groups(p) * row_tiles * ceil_div(p.weight_rows(), tile.weight_rows);
  // Two narrow MMAs read more shared memory than one wide one, and gathering is slower than TMA.
  const double multiply = tile.weight_rows * tokens / (tile.weight_rows > 128 ? 30.0 : 32.0);
  const double token_cost = p.gather ? 2.0 : 1.0 / tile.cluster;
  const double load = (tile.weight_rows + tokens * token_cost) * 128 / kBytesPerCycle;
  const double per_tile = ceil_div(p.k, 64) * std::max(multiply, load) + multiply + 500;
  return static_cast<double>(ceil_div(tiles, device.num_units)) * per_tile;
}

/// The sm80 kernel multiplies whole tiles, at about 16 cycles for each value of k.
double sm80_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int64_t tiles =
      active_groups(p) * ceil_div(busy_rows(p), kSm80TileRows) * ceil_div(p.weight_rows(), 128);
  return static_cast<double>(ceil_div(tiles, device.num_units)) * 16 * p.k;
}

/// Streaming reads the rows again for every 16 weight rows.
double streaming_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int row_tiles = ceil_div(typical_rows(p), stream_tile_rows(p));
  const int64_t blocks = active_groups(p) * row_tiles * ceil_div(p.weight_rows(), 16);
  const double bytes = (16.0 + ceil_div(typical_rows(p), row_tiles)) * p.k * 2;
  return static_cast<double>(ceil_div(blocks, device.num_units)) * bytes / kStreamedBytesPerCycle;
}

}  // namespace

int typical_rows(const GemmParams& p) {
  return std::max(p.grouped() ? ceil_div(p.num_rows, p.num_groups) : p.num_rows, 1);
}

bool suits_tensor_cores(const GemmParams& p) {
  return p.dtype != DType::float32 && p.k > 0 && p.x.vector >= 8 && p.weight.is_aligned(p.k);
}

bool prefers_streaming(const GemmParams& p, const DeviceInfo& device) {
  if (busy_rows(p) <= 8) return true;
  const bool is_hopper = device.tier == Tier::sm90;
  double tiled = sm80_cycles(p, device);
  if (is_hopper && p.weight.format == Format::plain) {
    tiled = hopper_cycles(p, choose_hopper_tile(p, device), device);
  } else if (is_hopper && p.weight.quantizes_activations) {
    tiled = 0.6 * hopper_cycles(p, {128, kFp8TileRows, 1}, device) + kLaunchCycles;
  }
  return streaming_cycles(p, device) < tiled;
}

int stream_tile_rows(const GemmParams& p) {
  return static_cast<int>(std::clamp<int64_t>(next_power_of_two(busy_rows(p)), 8, 32));
}

int bytes_to_prefetch(const GemmParams& p, const DeviceInfo& device) {
  const int64_t rows = int64_t{p.num_groups} * p.weight_rows();
  const bool is_one_wave = rows <= int64_t{32} * device.num_units;
  if (!device.dependent_launch || p.grouped() || !is_one_wave) return 0;
  return static_cast<int>(
      std::min<int64_t>(p.weight.bytes_of(p.k), device.l2_bytes / 12 / rows / 256 * 256));
}

HopperTile choose_hopper_tile(const GemmParams& p, const DeviceInfo& device) {
  const bool pairs_up = !p.gather && ceil_div(p.weight_rows(), 128) % 2 == 0;
  const HopperTile widest{128, 256, pairs_up ? 2 : 1};
  if (p.transposed) return widest;
  HopperTile best{128, 64, 1};
  if (busy_rows(p) <= best.tokens) return best;
  for (const HopperTile tile : {HopperTile{128, 128, 1}, HopperTile{256, 160, 1}, widest}) {
    const bool is_half_empty = busy_rows(p) <= tile.tokens / 2;
    if (!is_half_empty && hopper_cycles(p, tile, device) < hopper_cycles(p, best, device))
      best = tile;
  }
  return best;
}

int band_height(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const int down = ceil_div(busy_rows(p), tile.tokens);
  const int64_t across = ceil_div(p.weight_rows(), tile.weight_rows);
  // The order within a group does not matter if all its tiles run at once.
  return down * across <= device.num_units / 2 ? 1 : std::min(down, 8);
}

}  // namespace opforge
