// Tuning rules of the GEMV kernels: plain functions of a problem and a device.
#pragma once

#include "ops/gemm/params.h"

namespace opforge {

/// The weights that a warp takes in one step.
inline constexpr int kWarpTileRows = 16, kWarpTileK = 256;
inline constexpr int kMaxGemvWarps = 16;

/// With e4m3 tokens, four warps take a step together, and all of a row's terms stay in shared
/// memory.
inline constexpr int kFp8SumsStep = 4 * kWarpTileK, kLongestFp8Sums = 22 * kFp8SumsStep;

/// The 4-bit kernel's shared memory for the stages of a warp and for the rest, its warps, and its
/// registers.
inline constexpr int kFourBitStageBytes = 7680, kFourBitStaticBytes = 2048, kMostFourBitWarps = 12;
constexpr int four_bit_registers(int tile_rows) { return tile_rows == 8 ? 96 : 128; }

/// Whether a GEMV, which spreads few rows over every SM, beats tiles in shared memory.
bool prefers_gemv(const GemmParams& p, const DeviceInfo& device);
bool prefers_simt_gemv(const GemmParams& p, const DeviceInfo& device);

/// The tokens that one CTA takes: 8, 16 or 32.
int gemv_tile_rows(const GemmParams& p);

/// The warps that share rows of `k` weights, in each of `ctas` with `fragments` times 8 tokens.
int gemv_warps(const DeviceInfo& device, Format format, int64_t ctas, int64_t k, int fragments);

/// The runs of 16 weight rows that one CTA takes, so as to look up its tile only once. More than
/// one is for groups, with tiles of 8 rows and a K that 256 divides.
int gemv_repeats(const GemmParams& p, const DeviceInfo& device);

/// What the first CTAs fetch while the preceding kernel finishes.
struct Prefetch {
  int ctas;
  int skipped, bytes;  ///< Of each of their rows, into the L2.
  bool loads_early;    ///< They load their first step, and may let dependents start at once.
  bool triggers_first;
};

/// For CTAs of so many warps.
Prefetch plan_prefetch(const GemmParams& p, const Launch& launch, int warps);

/// Whether a GEMV can walk rows of `k` such weights in order, and so give a tiled GEMM's bits.
bool can_keep_order(const Weights& weights, int k, const DeviceInfo& device);

/// Under batch invariance, where no other GEMV and no split-K may run.
bool prefers_ordered_gemv(const GemmParams& p, const DeviceInfo& device);
int ordered_tile_rows(const GemmParams& p);

bool suits_4bit_gemv(const GemmParams& p, const DeviceInfo& device);

/// Whether the weights are enough to pay for that kernel's slower start.
bool prefers_4bit_gemv(const GemmParams& p, const DeviceInfo& device);

/// The tokens that one of its CTAs takes at once: 8 or 16.
int four_bit_tile_rows(const GemmParams& p);

struct FourBitGrid {
  int64_t ctas;
  int warps;
  int runs_per_block;  ///< Of 16 weight rows, between two sums over the warps.
};

FourBitGrid four_bit_grid(const GemmParams& p, const DeviceInfo& device);

/// Whether norm_linear's one launch beats a norm and a GEMV.
bool prefers_fused_norm(const GemmParams& p, const DeviceInfo& device);

}  // namespace opforge
