#include "ops/gemm/tuning.h"

#include <algorithm>
#include <cmath>
#include <cstdio> //TUNE
#include <cstdlib> //TUNE

namespace opforge {
int knob(const char* name, int fallback) { const char* v = std::getenv(name); return v ? atoi(v) : fallback; } //TUNE
namespace {

/// What one multiprocessor can read from the L2 per cycle while all the others do too.
constexpr double kBytesPerCycle = 40;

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
double tiled_cycles(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const int row_tiles = ceil_div(busy_rows(p), tile.tokens);
  const int tokens = round_up(ceil_div(typical_rows(p), row_tiles), 16);
  const int64_t tiles = active_groups(p) * row_tiles * ceil_div(p.weight_rows(), tile.weight_rows);
  const double multiply = tile.weight_rows * tokens / 32.0;
  const double load = (tile.weight_rows + tokens) * 128 / kBytesPerCycle;
  const double per_tile = ceil_div(p.k, 64) * std::max(multiply, load) + multiply + 500;
  return static_cast<double>(ceil_div(tiles, device.num_units)) * per_tile;
}

/// Streaming reads the rows again for every 16 weight rows.
double streaming_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int row_tiles = ceil_div(typical_rows(p), stream_tile_rows(p));
  const int64_t blocks = active_groups(p) * row_tiles * ceil_div(p.weight_rows(), 16);
  const double bytes = (16.0 + ceil_div(typical_rows(p), row_tiles)) * p.k * 2;
  return static_cast<double>(ceil_div(blocks, device.num_units)) * (bytes / kBytesPerCycle + 100);
}

}  // namespace

int typical_rows(const GemmParams& p) {
  return std::max(p.grouped() ? ceil_div(p.num_rows, p.num_groups) : p.num_rows, 1);
}

bool suits_tensor_cores(const GemmParams& p) {
  return p.dtype != DType::float32 && p.k > 0 && p.k % 8 == 0 && p.x.vector >= 8 &&
         p.weight.vector >= 8;
}

bool prefers_streaming(const GemmParams& p, const DeviceInfo& device) {
  if (knob("K_STREAM", -1) >= 0) return knob("K_STREAM", -1); //TUNE
  if (typical_rows(p) <= 4) return true;
  const HopperTile tile =
      device.tier == Tier::sm90 ? choose_hopper_tile(p, device) : HopperTile{128, kSm80TileRows, 1};
  return streaming_cycles(p, device) < tiled_cycles(p, tile, device);
}

int stream_tile_rows(const GemmParams& p) {
  if (knob("K_SROWS", 0)) return knob("K_SROWS", 0); //TUNE
  return static_cast<int>(std::clamp<int64_t>(next_power_of_two(busy_rows(p)), 8, 32));
}

int stream_warps(int64_t blocks, int64_t k, const DeviceInfo& device) {
  if (knob("K_WARPS", 0)) return std::min<int>(knob("K_WARPS", 0), ceil_div(k, 128)); //TUNE
  const int64_t to_fill = next_power_of_two(ceil_div(int64_t{device.num_units} * 15, blocks));
  return static_cast<int>(std::min(std::clamp<int64_t>(to_fill, 4, 16), ceil_div(k, 128)));
}

HopperTile choose_hopper_tile(const GemmParams& p, const DeviceInfo& device) {
  HopperTile best{128, 64, 1};
  if (busy_rows(p) > best.tokens) {
    for (const HopperTile tile : {HopperTile{128, 128, 1}, {256, 160, 1}, {128, 256, 1}}) {
      if (tiled_cycles(p, tile, device) <= tiled_cycles(p, best, device)) best = tile;
    }
  }
  if (int t = knob("K_TILE", 0)) best = {t == 160 ? 256 : 128, t, 1}; //TUNE
  if (!p.gather && best.tokens == 256 && ceil_div(p.weight_rows(), best.weight_rows) % 2 == 0) {
    best.cluster = 2;
  }
  if (!p.gather && knob("K_CLUSTER", 0)) best.cluster = knob("K_CLUSTER", 0); //TUNE
  return best;
}

}  // namespace opforge
