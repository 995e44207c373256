#include "ops/gemm/gemv/tuning.h"

#include <algorithm>
#include <cmath>

namespace opforge {
namespace {

/// What one SM can read through registers per cycle, while all the others do too.
constexpr double kStreamedBytesPerCycle = 18;

int64_t gemv_ctas(const GemmParams& p) {
  return active_groups(p) * ceil_div(typical_rows(p), gemv_tile_rows(p)) *
         ceil_div(p.weight_rows(), 16);
}

/// The sm80 kernel multiplies whole tiles, at about 16 cycles for each value of k.
double sm80_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int64_t tiles =
      active_groups(p) * ceil_div(busy_rows(p), kSm80TileRows) * ceil_div(p.weight_rows(), 128);
  return static_cast<double>(ceil_div(tiles, device.num_units)) * 16 * p.k;
}

/// Streaming reads the rows again for every 16 weight rows.
double gemv_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int row_tiles = ceil_div(typical_rows(p), gemv_tile_rows(p));
  const double bytes = (16.0 + ceil_div(typical_rows(p), row_tiles)) * p.k * 2;
  return static_cast<double>(ceil_div(gemv_ctas(p), device.num_units)) * bytes /
         kStreamedBytesPerCycle;
}

}  // namespace

int typical_rows(const GemmParams& p) {
  return std::max(p.grouped() ? ceil_div(p.num_rows, p.num_groups) : p.num_rows, 1);
}

int busy_rows(const GemmParams& p) {
  const int rows = typical_rows(p);
  return p.grouped() ? std::min(rows + static_cast<int>(2 * std::sqrt(rows)), p.num_rows) : rows;
}

int64_t active_groups(const GemmParams& p) {
  return p.grouped() ? std::min(p.num_groups, p.num_rows) : p.num_groups;
}

bool suits_tensor_cores(const GemmParams& p) {
  return p.dtype != DType::float32 && p.k > 0 && p.x.vector >= 8 && p.weight.is_aligned(p.k);
}

bool prefers_gemv(const GemmParams& p, const DeviceInfo& device) {
  if (device.tier != Tier::sm90)
    return busy_rows(p) <= 8 || gemv_cycles(p, device) < sm80_cycles(p, device);
  const bool is_one_wave = gemv_ctas(p) <= device.num_units;
  if (!p.grouped() && p.weight.format == Format::plain)
    return p.num_rows <= 8 || (is_one_wave && p.num_rows <= 16 && p.k <= 4096);
  if (is_one_wave) return true;
  if (p.weight.format != Format::plain) return busy_rows(p) <= 8;
  // Tiles are then about as fast, lose nothing on rows that end inside a warp's 256 values, and do
  // not read the weights again for a group with several times the typical rows.
  return busy_rows(p) <= 6 && p.k % 256 == 0;
}

int gemv_tile_rows(const GemmParams& p) {
  return static_cast<int>(std::clamp<int64_t>(next_power_of_two(busy_rows(p)), 8, 32));
}

bool prefers_int4_gemv(const GemmParams& p, const DeviceInfo& device) {
  const bool fits = p.weight.format == Format::int4 && p.weight.column_shift >= 7 &&
                    p.k % 256 == 0 && p.weight_rows() % 16 == 0 &&
                    device.shared_bytes >= kInt4SharedBytes;
  const int64_t warp_tiles = active_groups(p) * (p.weight_rows() / 16) * (p.k / 256);
  const bool is_short = p.grouped() ? typical_rows(p) <= 14 : p.num_rows <= 16 && p.k >= 4096;
  return fits && is_short && warp_tiles >= int64_t{28} * device.num_units;
}

int int4_tile_rows(const GemmParams& p) {
  return typical_rows(p) <= (p.grouped() ? 6 : 8) ? 8 : 16;
}

Int4Cta int4_cta(const GemmParams& p, const DeviceInfo& device) {
  const int64_t per_sm = ceil_div(active_groups(p) * (p.weight_rows() / 16), device.num_units);
  const int most_runs =
      p.grouped() || int4_tile_rows(p) > 8 ? kMostInt4Accumulators / 2 : kMostInt4Accumulators;
  const auto runs =
      static_cast<int>(std::min<int64_t>(next_power_of_two(ceil_div(per_sm, 2)), most_runs));
  // Where CTAs abound, smaller ones cover each other's start and end.
  return {runs, per_sm > int64_t{4} * runs && p.k <= 4096 ? kMostInt4Warps / 2 : kMostInt4Warps};
}

Prefetch plan_prefetch(const GemmParams& p, const DeviceInfo& device) {
  if (!device.dependent_launch || p.grouped()) return {};
  const int64_t ctas = std::clamp<int64_t>(gemv_ctas(p), 1, int64_t{2} * device.num_units);
  const int64_t row_bytes = device.l2_bytes / 12 / (16 * ctas) / 256 * 256;
  return {static_cast<int>(ctas),
          static_cast<int>(std::min<int64_t>(row_bytes, p.weight.bytes_of(p.k)))};
}

int gemv_repeats(const GemmParams& p, const DeviceInfo& device) {
  if (!p.grouped() || gemv_tile_rows(p) > 8 || p.k % 256 != 0) return 1;
  // Longer CTAs make for a longer tail, so there must be plenty.
  const int64_t per_sm = gemv_ctas(p) / device.num_units;
  const int plenty = p.weight.format == Format::plain ? 40 : 100;
  return per_sm >= 200 && p.k <= 1024 ? 4 : per_sm >= plenty && p.k <= 2048 ? 2 : 1;
}

}  // namespace opforge
