// The tables hold crossovers that were measured on an H100. `opforge bench --every-plan` shows how
// far the choices that follow from them are from the best.
#include "ops/gemm/gemv/tuning.h"

#include "ops/gemm/problem.h"

namespace opforge {
namespace {

constexpr struct {
  int always_rows = 8;  ///< One MMA's tokens.
  /// On Hopper, a dense GEMV of one wave wins up to these.
  int one_wave_rows = 16, one_wave_k = 4096;
  /// Beyond this, Hopper's tiles are about as fast for 16-bit groups, and do not read the weights
  /// again for a group with several times the typical rows. With many rows in all, any group can
  /// be.
  int grouped_rows = 6, all_grouped_rows = 128;
  /// Elsewhere times are predicted: from what one SM reads through registers while all others do
  /// too, and from the cycles that a whole tile of gemm_sm80 takes for each value of K.
  double bytes_per_cycle = 18, tile_cycles_per_k = 16;
  int simt_rows = 4 * kSimtGemvRows;

  /// Quantised warp tiles are short, so a warp takes several where CTAs give an SM enough warps.
  int most_quantised_steps = 4, resident_warps = 20;
  /// 4-bit floats keep the schedulers busy, so each gets as many warps: one, or more for few CTAs
  /// or long rows.
  int fp4_warps = 4, more_fp4_warps = 12, few_fp4_ctas_per_sm = 2, long_fp4_k = 4096;

  /// Longer CTAs make for a longer tail, so an SM must have so many, with at most such a K.
  int ctas_for_2_repeats = 40, quantised_ctas_for_2_repeats = 100, k_for_2_repeats = 2048;
  int ctas_for_4_repeats = 200, k_for_4_repeats = 1024;
  int fp8_k_for_2_repeats = 1024;  ///< FP8 never gains by more.

  /// A few megabytes of the first waves hide the first latency; more hold the preceding kernel up.
  int prefetching_waves = 2, l2_per_prefetch = 12;
  int triggering_rows = 8;  ///< With more, an early dependent only takes room from this kernel.
} kGemv;

/// The runs of a block, and the CTAs for each that an SM can hold.
struct FourBitShape {
  int runs, waves;
};

constexpr struct {
  int grouped_rows = 14, dense_rows = 16, least_dense_k = 4096;
  int least_warp_tiles = 28;                         ///< For each SM.
  int grouped_rows_for_8 = 6, dense_rows_for_8 = 8;  ///< The most for tiles of 8 tokens.
  int least_shared_bytes = 96 << 10;
  int least_fp4_dense_rows = 9;  ///< With fewer, the plain GEMV is faster.
  int longest_short_k = 2048;
  FourBitShape for_one_row{4, 2}, for_8_rows{8, 6}, for_16_rows{2, 1};
  FourBitShape long_alone{8, 1}, long_in_pairs{4, 1};
} kFourBit;

int64_t gemv_ctas(const GemmParams& p, int tile_rows) {
  return active_groups(p) * ceil_div(typical_rows(p), tile_rows) *
         ceil_div(p.weight_rows(), kWarpTileRows);
}

int64_t gemv_ctas(const GemmParams& p) { return gemv_ctas(p, gemv_tile_rows(p)); }

double tiled_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int64_t tiles =
      active_groups(p) * ceil_div(busy_rows(p), kSm80TileRows) * ceil_div(p.weight_rows(), 128);
  return static_cast<double>(ceil_div(tiles, device.num_units)) * kGemv.tile_cycles_per_k * p.k;
}

/// Every CTA reads its tokens too.
double gemv_cycles(const GemmParams& p, const DeviceInfo& device) {
  const int row_tiles = ceil_div(typical_rows(p), gemv_tile_rows(p));
  const double bytes = 2.0 * (kWarpTileRows + ceil_div(typical_rows(p), row_tiles)) * p.k;
  return static_cast<double>(ceil_div(gemv_ctas(p), device.num_units)) * bytes /
         kGemv.bytes_per_cycle;
}

/// The fewest warps that need no more steps over rows of `k` than the `most` would.
int warps_sharing(int64_t k, int64_t most) {
  const int64_t warp_tiles = ceil_div(k, kWarpTileK);
  return static_cast<int>(ceil_div(warp_tiles, ceil_div(warp_tiles, most)));
}

int64_t count_runs(const GemmParams& p) {
  return active_groups(p) * (p.weight_rows() / kWarpTileRows);
}

}  // namespace

bool prefers_gemv(const GemmParams& p, const DeviceInfo& device) {
  const bool are_few = busy_rows(p) <= kGemv.always_rows;
  if (device.tier != Tier::sm90) return are_few || gemv_cycles(p, device) < tiled_cycles(p, device);
  const bool is_one_wave = gemv_ctas(p) <= device.num_units;
  if (p.weight.format != Format::plain) return are_few || is_one_wave;
  if (!p.grouped())
    return are_few || (is_one_wave && p.num_rows <= kGemv.one_wave_rows && p.k <= kGemv.one_wave_k);
  return is_one_wave || (busy_rows(p) <= kGemv.grouped_rows &&
                         p.num_rows <= kGemv.all_grouped_rows && p.k % kWarpTileK == 0);
}

bool prefers_simt_gemv(const GemmParams& p, const DeviceInfo& /*device*/) {
  return typical_rows(p) <= kGemv.simt_rows;
}

int gemv_tile_rows(const GemmParams& p) {
  return static_cast<int>(std::clamp<int64_t>(next_power_of_two(busy_rows(p)), 8, 32));
}

/// The memory is fastest when whole rows are read at once, so many warps share them, equally. Two
/// CTAs of half the most warps fit in an SM, and one covers the other's start and end.
int gemv_warps(const DeviceInfo& device, Format format, int64_t ctas, int64_t k, int fragments) {
  if (format == Format::fp4 && fragments == 1) {
    const bool has_more =
        ctas <= int64_t{kGemv.few_fp4_ctas_per_sm} * device.num_units || k > kGemv.long_fp4_k;
    return warps_sharing(k, has_more ? kGemv.more_fp4_warps : kGemv.fp4_warps);
  }
  const int alone = format == Format::plain ? kMaxGemvWarps : kGemv.resident_warps;
  int64_t most = ctas <= device.num_units && fragments == 1 ? alone : kMaxGemvWarps / 2;
  if (format != Format::plain) {
    const int64_t to_fill = kGemv.resident_warps * device.num_units / greatest<int64_t>(ctas, 1);
    most = least(most, greatest(ceil_div(k, kWarpTileK * kGemv.most_quantised_steps), to_fill));
  }
  return warps_sharing(k, most);
}

int gemv_repeats(const GemmParams& p, const DeviceInfo& device) {
  if (!p.grouped() || p.tile_rows > 8 || p.k % kWarpTileK != 0) return 1;
  const int64_t per_sm = gemv_ctas(p) / device.num_units;
  if (p.weight.format == Format::fp8)
    return per_sm >= kGemv.quantised_ctas_for_2_repeats && p.k <= kGemv.fp8_k_for_2_repeats ? 2 : 1;
  if (per_sm >= kGemv.ctas_for_4_repeats && p.k <= kGemv.k_for_4_repeats) return 4;
  const int plenty = p.weight.format == Format::plain ? kGemv.ctas_for_2_repeats
                                                      : kGemv.quantised_ctas_for_2_repeats;
  return per_sm >= plenty && p.k <= kGemv.k_for_2_repeats ? 2 : 1;
}

Prefetch plan_prefetch(const GemmParams& p, const Launch& launch, int warps) {
  const DeviceInfo& device = launch.device;
  if (!device.dependent_launch || p.grouped()) return {};
  const int64_t ctas =
      std::clamp<int64_t>(gemv_ctas(p), 1, int64_t{kGemv.prefetching_waves} * device.num_units);
  const bool is_early = launch.constant_weights && p.has_weights,
             is_one_wave = gemv_ctas(p) <= ctas;
  const int64_t share = device.l2_bytes / kGemv.l2_per_prefetch / (kWarpTileRows * ctas);
  const int skipped = is_early ? p.weight.bytes_of(least(warps * kWarpTileK, p.k)) : 0;
  const int64_t bytes =
      is_early && !is_one_wave
          ? 0
          : std::min<int64_t>(share / 256 * 256, p.weight.bytes_of(p.k) - skipped);
  return {static_cast<int>(ctas), skipped, static_cast<int>(bytes), is_early,
          launch.constant_weights && p.num_rows <= kGemv.triggering_rows};
}

bool can_keep_order(const Weights& weights, int k, const DeviceInfo& device) {
  if (device.tier != Tier::sm90) return false;
  if (weights.format == Format::plain) return k % kWarpTileK == 0;
  return weights.quantizes_activations && weights.row_shift > 0 && k % kFp8SumsStep == 0 &&
         k <= kLongestFp8Sums;
}

bool prefers_ordered_gemv(const GemmParams& p, const DeviceInfo& device) {
  const bool is_one_wave = gemv_ctas(p, ordered_tile_rows(p)) <= device.num_units;
  return device.batch_invariant &&
         (is_one_wave || (!p.grouped() && p.num_rows <= kGemv.always_rows));
}

int ordered_tile_rows(const GemmParams& p) { return std::min(gemv_tile_rows(p), 16); }

bool suits_4bit_gemv(const GemmParams& p, const DeviceInfo& device) {
  const Weights& w = p.weight;
  const bool has_scale_words = w.format == Format::int4
                                   ? w.column_shift >= 7
                                   : w.is_wide<Format::fp4>() || w.scales.vector >= 4;
  const int64_t most_tiles = p.grouped() ? p.num_rows : int64_t{p.num_groups} * p.num_rows;
  return suits_tensor_cores(p) && has_scale_words && p.weight_rows() % kWarpTileRows == 0 &&
         p.n > 0 && most_tiles < INT32_MAX / (p.weight_rows() / kWarpTileRows) &&
         device.shared_bytes >= kFourBit.least_shared_bytes;
}

bool prefers_4bit_gemv(const GemmParams& p, const DeviceInfo& device) {
  const int least_rows = p.weight.format == Format::fp4 ? kFourBit.least_fp4_dense_rows : 1;
  const bool is_short = p.grouped()
                            ? typical_rows(p) <= kFourBit.grouped_rows
                            : p.num_rows >= least_rows && p.num_rows <= kFourBit.dense_rows &&
                                  p.k >= kFourBit.least_dense_k;
  return is_short && count_runs(p) * ceil_div(p.k, kWarpTileK) >=
                         int64_t{kFourBit.least_warp_tiles} * device.num_units;
}

int four_bit_tile_rows(const GemmParams& p) {
  const int most = p.grouped() ? kFourBit.grouped_rows_for_8 : kFourBit.dense_rows_for_8;
  return typical_rows(p) <= most ? 8 : 16;
}

FourBitGrid four_bit_grid(const GemmParams& p, const DeviceInfo& device) {
  const auto resident_warps = [&](int runs) {
    constexpr int kRegisters = 64 << 10, kSchedulers = 4;
    const int by_registers = kRegisters / kSchedulers / (32 * four_bit_registers(p.tile_rows));
    const int64_t bytes = kFourBitStageBytes + int64_t{64} * runs * p.tile_rows;
    return static_cast<int>(least<int64_t>(by_registers * kSchedulers,
                                           (device.shared_bytes - kFourBitStaticBytes) / bytes));
  };
  const auto warps_for = [&](int runs) {
    return warps_sharing(p.k, least(resident_warps(runs), kMostFourBitWarps));
  };
  FourBitShape shape = p.tile_rows > 8       ? kFourBit.for_16_rows
                       : typical_rows(p) > 1 ? kFourBit.for_8_rows
                                             : kFourBit.for_one_row;
  if (p.k > kFourBit.longest_short_k) {
    const bool has_room_for_two =
        p.grouped() && p.tile_rows > 8 && 2 * warps_for(1) <= resident_warps(1);
    shape = has_room_for_two ? kFourBit.long_in_pairs : kFourBit.long_alone;
  }
  const int64_t per_sm = ceil_div(count_runs(p), device.num_units);
  const auto runs = static_cast<int>(least<int64_t>(shape.runs, next_power_of_two(per_sm)));
  const int warps = warps_for(runs);
  const int64_t blocks = int64_t{p.max_tiles} * ceil_div(p.weight_rows() / kWarpTileRows, runs);
  const int64_t at_once = int64_t{device.num_units} * (resident_warps(runs) / warps);
  return {least(blocks, at_once * shape.waves), warps, runs};
}

bool prefers_fused_norm(const GemmParams& p, const DeviceInfo& device) {
  // Over several waves, every CTA's norms add up; and above half the widest row a CTA fills an SM.
  return ceil_div(p.weight_rows(), kWarpTileRows) <= device.num_units ||
         (p.num_rows == 1 && p.k <= NormLinearParams::widest(1) / 2);
}

}  // namespace opforge
