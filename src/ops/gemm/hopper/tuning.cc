// The tile with the least predicted time wins. The tables are fitted to an H100's times, for dense
// GEMMs of 9 to 8,193 rows and for expert layers of 16 to 2,048 rows a group. `opforge bench
// --every-plan` times every tile that they choose among. Times are in cycles, and an *atom* is 64
// values of K.
#include "ops/gemm/hopper/tuning.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/gemm/problem.h"

namespace opforge {
namespace {

/// For groups, and for quantised weights.
constexpr struct {
  double bytes_per_cycle = 13.25;  ///< From memory, for each SM.
  /// Short runs of many rows suit the memory less, and a second tile's weights can miss the L2.
  double waste_per_aspect = 0.025, waste_per_extra_tile = 0.16, most_extra_tiles = 0.75;
  double tail_waves = 0.75, padding_rows = 8;

  double tile = 1100, stage = 110;
  double row = 2.7;                ///< To bring in an atom's row that no neighbour wants.
  double multicast_tokens = 0.75;  ///< The share of that for a token that two CTAs load together.
  double fp8_stage = 650, fp8_per_mma = 0.75;
  double dequant_stage = 450, dequant_atom = 330, dequant_per_mma = 0.65;
  double epilogue_per_mma = 3.5, wide_epilogue_per_mma = 4.5;
  double split_k = 5000, split_k_per_mma = 7;
} kGeneral;

/// For 16-bit weights without groups.
constexpr struct {
  double bytes_per_cycle = 12.6;
  double waste = 1.22, waste_less_if_busy = 0.22;

  /// For an atom's row: alone, more with every SM busy, and more still if neighbours wait for it.
  double row = 0.76, busy_row = 1.5, awaited_row = 0.59;
  double coarse_stages = 1.155;  ///< Few and large stages leave less in flight.
  double least_atom = 168;
  double epilogue_per_mma = 5.2;
  double split_k = 2300, split_k_per_mma = 15;
  /// Multicasting weights, which pays where few tiles wait for the same ones to come from memory.
  double paired_load = 0.78, pairing = 2300;
  int most_paired_rows = 1024, least_paired_k = 2048, least_paired_weights = 6 << 20;
} kDense;

/// For e4m3 on both sides without groups, from 16 to 2,048 rows.
constexpr struct {
  double stage = 320, row = 0.7, per_mma = 0.78;
  double quantising = 750, quantising_launch = 3250;
  double dequantising_share = 0.9;  ///< Of kGeneral's time, which is high without groups.
} kDenseFp8;

/// Which tiles compete, and how the winner runs.
constexpr struct {
  /// Weight rows times tokens, for an atom, in one cycle of the tensor cores.
  int mma_rate = 32, wide_mma_rate = 31;
  int gpc_sms = 16;                               ///< A cluster lies within a GPC of about so many.
  int multicast_k = 4096, multicast_rows = 2048;  ///< From which a dense GEMM gains by multicast.
  int least_width = 32, most_unused_width = 48;
  int least_height_ninths = 4;
  int gathered_rows = 16;  ///< Up to which TMA's whole tiles of tokens cost more than a gather.
  int lone_eighths = 7;    ///< A tile that is no fuller is taken to be its group's only one.
  int l2_per_prefetch = 6;
  int most_prefetching_rows = 128;  ///< Without groups. With more, the L2 sets the pace.
  int raster_group = 8, small_raster_group = 2;
  int most_dealt_waves = 2;       ///< Of groups. More are worth their tickets.
  int token_sharing_across = 16;  ///< The most tiles across for neighbours to share tokens.
} kTiles;

double fourth_power(double x) { return x * x * x * x; }
double fourth_root(double x) { return std::sqrt(std::sqrt(x)); }

bool is_dense(const GemmParams& p) { return !p.grouped() && p.weight.format == Format::plain; }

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
  return active_groups(p) * ceil_div(p.weight_rows(), tile.width);
}

double waves_of(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  return static_cast<double>(tiles_across(p, tile)) * tiles_down(p, tile) / device.num_units;
}

/// For the tensor cores to multiply `rows` tokens by an atom.
double multiply_cycles(HopperTile tile, double rows) {
  return tile.weight_rows * rows /
         (tile.weight_rows > 128 ? kTiles.wide_mma_rate : kTiles.mma_rate);
}

/// Of one CTA for one tile of `rows` tokens.
double tile_cycles(const GemmParams& p, HopperTile tile, double rows) {
  const bool is_fp8 = p.weight.quantizes_activations;
  const int tile_k = is_fp8 ? 128 : tile_k_of(p.weight.format, tile.weight_rows, tile.tokens);
  const double atoms = tile_k / 64.0, multiply = multiply_cycles(tile, rows);
  double stage = 0;
  if (is_fp8 && !p.grouped()) {
    stage = kDenseFp8.stage + kDenseFp8.row * (tile.weight_rows + tile.rows) +
            kDenseFp8.per_mma * multiply_cycles(tile, round_up(tile.rows, kFp8TileRows / 2));
  } else if (is_fp8) {
    stage = kGeneral.fp8_stage + kGeneral.fp8_per_mma * multiply_cycles(tile, kFp8TileRows);
  } else if (p.weight.format != Format::plain) {
    stage = kGeneral.dequant_stage +
            atoms * (kGeneral.dequant_atom + kGeneral.dequant_per_mma * multiply);
  } else {
    const double tokens = gathers_tokens(p, tile)
                              ? rows
                              : tile.rows * (tile.cluster > 1 ? kGeneral.multicast_tokens : 1);
    stage = std::max(atoms * multiply,
                     kGeneral.stage + atoms * (tile.weight_rows + tokens) * kGeneral.row);
  }
  const double epilogue =
      (tile.weight_rows > 128 ? kGeneral.wide_epilogue_per_mma : kGeneral.epilogue_per_mma) *
      multiply;
  const double exchange =
      tile.split_k > 1 ? kGeneral.split_k + kGeneral.split_k_per_mma * multiply : 0;
  return ceil_div(p.k, tile_k * tile.split_k) * stage + epilogue + kGeneral.tile + exchange;
}

/// Rises with the predicted time: the fourth powers of the CTAs' and the memory's, added.
double cost(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const double down = tiles_down(p, tile);
  const double waves = waves_of(p, tile, device);
  const double ctas = p.grouped()
                          ? (waves + kGeneral.tail_waves) *
                                tile_cycles(p, tile, typical_rows(p) / down + kGeneral.padding_rows)
                          : std::ceil(waves) * tile_cycles(p, tile, tile.rows);

  const int tile_k = tile_k_of(p.weight.format, tile.weight_rows, tile.tokens);
  const double waste =
      kGeneral.waste_per_aspect * tile.weight_rows / tile_k +
      kGeneral.waste_per_extra_tile * std::min(down - 1, kGeneral.most_extra_tiles);
  const double bytes = static_cast<double>(active_groups(p) * p.weight_rows()) *
                       (p.weight.bytes_of(p.k) + 2.0 * typical_rows(p));
  return fourth_power(ctas) +
         fourth_power(bytes * (1 + waste) / (kGeneral.bytes_per_cycle * device.num_units));
}

/// Whether neighbouring CTAs share a tile's tokens, and not its weights. They take what they share
/// from the L2 together, so that should be the larger operand.
bool neighbours_share_tokens(const GemmParams& p, HopperTile tile) {
  const int across = ceil_div(p.weight_rows(), tile.width);
  return across <= kTiles.token_sharing_across && ceil_div(p.num_rows, tile.rows) > across;
}

/// As cost(), for plain weights without groups. The L2 then sets the pace of small tiles, by the
/// rows that all CTAs take from it together.
double dense_cost(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const double needed = waves_of(p, tile, device) * tile.split_k;
  const double waves = std::ceil(needed), use = needed / waves;
  const int tile_k = tile_k_of(Format::plain, tile.weight_rows, tile.tokens);
  const int loaded = tile.width + tile.rows;
  const int awaited = neighbours_share_tokens(p, tile) ? tile.rows
                      : p.num_rows > tile.rows         ? tile.width
                                                       : 0;
  const bool is_coarse = tile_k > 64 && tile.weight_rows + tile.tokens > 128;
  const bool gains_by_pairs = tile.shares_weights && p.num_rows <= kDense.most_paired_rows &&
                              p.k >= kDense.least_paired_k &&
                              int64_t{p.n} * p.k >= kDense.least_paired_weights;
  const double load =
      (kDense.row * loaded + (kDense.busy_row * loaded + kDense.awaited_row * awaited) * use) *
      (is_coarse ? kDense.coarse_stages : 1) * (gains_by_pairs ? kDense.paired_load : 1);
  const double multiply = multiply_cycles(tile, std::max(tile.rows, 16));
  const double atom =
      fourth_root(fourth_power(multiply) + fourth_power(load) + fourth_power(kDense.least_atom));
  const double atoms = ceil_div(p.k, tile_k * tile.split_k) * (tile_k / 64.0);
  const double exchange = tile.split_k > 1      ? kDense.split_k + kDense.split_k_per_mma * multiply
                          : tile.shares_weights ? kDense.pairing
                                                : 0;

  const double rows = p.num_rows, weight_rows = p.weight_rows();
  const double bytes = 2.0 * p.num_groups * ((rows + weight_rows) * p.k + rows * p.n);
  return fourth_power(waves * (atoms * atom + kDense.epilogue_per_mma * multiply) + exchange) +
         fourth_power(bytes * (kDense.waste - kDense.waste_less_if_busy * use) /
                      (kDense.bytes_per_cycle * device.num_units));
}

/// The largest that lets all tiles run at once. Clusters of more than two CTAs leave some of each
/// GPC's SMs out.
int widest_split_k(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  if (tile.weight_rows > 128 || tile.cluster > 1 || p.transposed ||
      p.weight.quantizes_activations || device.batch_invariant)
    return 1;
  const int64_t tiles = tiles_across(p, tile) * ceil_div(busy_rows(p), tile.rows);
  const auto fits = [&](int split_k) {
    const int left_out =
        split_k == 2 ? 0 : std::max(split_k - 2, 2) * (device.num_units / kTiles.gpc_sms);
    return tiles * split_k <= device.num_units - left_out;
  };
  int split_k = 1;
  while (split_k < kMostSplitK && fits(split_k + 1)) ++split_k;
  return split_k;
}

/// The fewest weight rows that need no more tiles.
int even_width(const GemmParams& p, HopperTile tile) {
  const int rows = std::max(p.weight_rows(), 1);
  return round_up(ceil_div(rows, ceil_div(rows, tile.weight_rows)), p.gated ? 16 : 8);
}

/// The fewest weight rows that need no more waves. Where the weights are read only once or twice,
/// that spreads their loads over all SMs.
int narrowest_width(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const int down = ceil_div(typical_rows(p), tile.rows);
  if (down > 2 || tile.weight_rows > 128 || tile.cluster > 1 || p.transposed) return tile.width;
  const int64_t slots = round_up(down * tiles_across(p, tile), int64_t{device.num_units});
  const auto width = static_cast<int>(ceil_div(p.weight_rows(), slots / down / p.num_groups));
  return std::max(round_up(width, p.gated ? 16 : 8),
                  std::max(tile.weight_rows - kTiles.most_unused_width, kTiles.least_width));
}

/// Smallest first, which have more stages and so should win a tie.
template <class F>
void for_each_shape(const GemmParams& p, F f) {
  if (p.weight.quantizes_activations) {
    for (int rows = p.grouped() ? 128 : 32; rows <= 256; rows *= 2) f({rows, kFp8TileRows});
    return;
  }
  if (p.weight.format != Format::plain) {
    for (const int tokens : {32, 128, 256}) {
      const int tile_k = tile_k_of(p.weight.format, 128, tokens);
      const bool has_scales =
          tile_k / scale_loads_of(p.weight.format, tile_k) <= int64_t{1} << p.weight.column_shift;
      if (has_scales && tokens >= least_dequant_tokens(p.weight.format)) f({128, tokens});
    }
    return;
  }
  if (!p.transposed) {
    // Some groups can have many times the typical rows.
    if (!p.grouped()) f({64, 16}), f({64, 32});
    for (const HopperTile tile : {HopperTile{64, 64}, {64, 128}, {128, 64}, {128, 128}}) f(tile);
    if (!p.grouped()) f({64, 144});
  }
  const bool pairs_up = !p.gather && ceil_div(p.weight_rows(), 128) % 2 == 0;
  const bool is_long = p.k > kTiles.multicast_k && typical_rows(p) >= kTiles.multicast_rows;
  f({128, 256, pairs_up && (p.grouped() || p.transposed || is_long) ? 2 : 1});
  if (p.transposed) return;
  if (!p.grouped()) f({192, 192});
  f({256, 160});
}

/// Without groups, a lower tile may fill the last wave better, or one wave more. Of the heights
/// that give the same number of tiles, only the lowest is of use.
template <class F>
void for_each_height(const GemmParams& p, HopperTile tile, const DeviceInfo& device, F f) {
  if (p.grouped()) return f(tile);
  const int step = p.weight.format == Format::plain ? 8 * tile.cluster : 16;
  const int rows = typical_rows(p);
  const double most_waves = std::ceil(waves_of(p, tile, device)) + 1;
  do {
    tile.rows = round_up(ceil_div(rows, ceil_div(rows, tile.rows)), step);
    f(tile);
  } while ((tile.rows -= step) > tile.tokens * kTiles.least_height_ninths / 9 &&
           waves_of(p, tile, device) <= most_waves);
}

/// A cluster takes two whole row tiles, and each CTA loads whole swizzles of their weights.
bool can_share_weights(const GemmParams& p, HopperTile tile) {
  return is_dense(p) && !p.gated && !p.transposed && tile.cluster == 1 && tile.width % 16 == 0 &&
         tile.tokens >= 64 && ceil_div(p.num_rows, tile.rows) % 2 == 0;
}

template <class F>
void for_each_tile(const GemmParams& p, const DeviceInfo& device, F f) {
  for_each_shape(p, [&](HopperTile shape) {
    if (is_dense(p) && !p.transposed && shape.cluster == 1) shape.width = even_width(p, shape);
    for_each_height(p, shape, device, [&](HopperTile tile) {
      f(tile);
      if (can_share_weights(p, tile)) {
        HopperTile pair = tile;
        pair.cluster = 2, pair.shares_weights = true;
        f(pair);
      }
      HopperTile narrow = tile;
      if (is_dense(p) && (narrow.width = narrowest_width(p, tile, device)) < tile.width) f(narrow);
      // The widest, and the powers of two below it, which divide most K.
      for (tile.split_k = widest_split_k(p, tile, device); tile.split_k > 1;
           tile.split_k = static_cast<int>(next_power_of_two(tile.split_k)) / 2)
        f(tile);
    });
  });
}

}  // namespace

std::vector<HopperTile> hopper_tiles(const GemmParams& p, const DeviceInfo& device) {
  std::vector<HopperTile> tiles;
  for_each_tile(p, device, [&](HopperTile tile) { tiles.push_back(tile); });
  return tiles;
}

HopperTile choose_hopper_tile(const GemmParams& p, const DeviceInfo& device) {
  HopperTile best{};
  double least_cost = std::numeric_limits<double>::infinity();
  for_each_tile(p, device, [&](HopperTile tile) {
    const double own = is_dense(p) ? dense_cost(p, tile, device) : cost(p, tile, device);
    if (own < least_cost) best = tile, least_cost = own;
  });
  return best;
}

bool prefers_fp8_tokens(const GemmParams& p, const DeviceInfo& device) {
  if (p.grouped()) return true;
  const auto cycles = [&](bool quantizes) {
    GemmParams way = p;
    way.weight.quantizes_activations = quantizes;
    return fourth_root(cost(way, choose_hopper_tile(way, device), device));
  };
  const double launch = p.fp8_adds_no_launch ? 0 : kDenseFp8.quantising_launch;
  return cycles(true) + kDenseFp8.quantising + launch <
         cycles(false) * kDenseFp8.dequantising_share;
}

bool can_gather(const GemmParams& p) {
  return p.x_rows * std::max<int64_t>(p.x.row_stride, p.k) < (int64_t{1} << 35);
}

bool has_even_rows(const GemmParams& p) {
  return p.out.vector >= 8 && p.n % 8 == 0 && in_range(p.out.row_stride, int64_t{1} << 31);
}

bool gathers_tokens(const GemmParams& p, HopperTile tile) {
  return p.gather || (p.grouped() && tile.cluster == 1 && typical_rows(p) <= kTiles.gathered_rows &&
                      can_gather(p));
}

bool draws_tickets(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  return p.grouped() && tile.split_k == 1 && waves_of(p, tile, device) > kTiles.most_dealt_waves;
}

int lone_tile_rows(const GemmParams& p, HopperTile tile) {
  // The L2 fetches 256 bytes at once, and would drop what a shallower stage leaves to the next.
  const int tile_k = tile_k_of(p.weight.format, tile.weight_rows, tile.tokens);
  const bool is_deep = p.weight.bytes_of(tile_k) >= 256;
  return is_deep && p.grouped() && busy_rows(p) <= tile.rows ? tile.rows * kTiles.lone_eighths / 8
                                                             : 0;
}

EarlyWeights early_weights(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const bool has_one_tile_each =
      p.num_rows >= int64_t{2} * p.num_groups && busy_rows(p) <= tile.rows;
  const bool pays = p.grouped() ? has_one_tile_each : p.num_rows <= kTiles.most_prefetching_rows;
  // A GEMM that scatters follows another, which keeps memory busy to its end.
  if (!device.dependent_launch || !pays || p.scatter.present || p.transposed) return {};
  const int sharers = tile.split_k * std::max(raster_group_of(p, tile, device), 1);
  const int64_t rows = std::min(int64_t{p.num_groups} * p.weight_rows(),
                                int64_t{ceil_div(device.num_units, sharers)} * tile.width);
  const int64_t budget = device.l2_bytes / kTiles.l2_per_prefetch;
  const int64_t share = budget / std::max<int64_t>(rows * tile.split_k, 1) / 256 * 256;
  return {static_cast<int>(rows),
          static_cast<int>(std::min<int64_t>(share, p.weight.bytes_of(p.k)))};
}

int raster_group_of(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  const int down = ceil_div(busy_rows(p), tile.rows);
  const int64_t across = ceil_div(p.weight_rows(), tile.width);
  // If all of a group's tiles run at once, it is enough that neighbours share their weights.
  if (p.grouped())
    return std::min(down, down * across <= device.num_units / 2 ? kTiles.small_raster_group
                                                                : kTiles.raster_group);
  if (neighbours_share_tokens(p, tile)) return 1;
  const bool is_small_square =
      down > 4 && 2 * down >= across && down * across <= device.num_units && tile.width > 64;
  return is_small_square ? kTiles.small_raster_group : std::min(down, kTiles.raster_group);
}

}  // namespace opforge
