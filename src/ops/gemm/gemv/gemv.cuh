// GEMV for up to 32 tokens and every weight format. A CTA reads 16 whole rows of weights, so that
// even one expert spreads over the card. Its warps share K, as row_sums.cuh says.
//
//   Tile      16 weight rows by 8, 16 or 32 tokens; per warp and step, 256 of K; swap-AB mma.sync
//   Pipeline  None: a warp has a whole tile in flight, in registers
#pragma once

#include "ops/gemm/gemv/row_sums.cuh"

namespace opforge::sm80 {

struct GemvParams : GemmParams {
  Prefetch prefetch;
  int repeats;  ///< Runs of 16 weight rows that a CTA takes in turn.
};

template <class T, Format kFormat, class Sums, bool kWhole = true, bool kRepeats = false>
__global__ __maxnreg__(Sums::kFragments == 1
                           ? FormatTraits<kFormat>::kGemvRegisters
                           : 255) void gemv_kernel(const __grid_constant__ GemvParams p) {
  using namespace simt;
  constexpr int kFragments = Sums::kFragments;
  const CtaPlace place = place_cta(p, kWarpTileRows * (kRepeats ? p.repeats : 1));
  RowTile tile = find_tile(p, place.tile);
  if (tile.rows == 0) return pdl_wait_and_launch();
  const T* tokens[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) tokens[i] = input_row<T>(p, tile, 8 * i + fragment_row());

#pragma unroll 1
  for (int column = place.column + fragment_row(), left = p.repeats;;) {
    const WeightRow low = paired_weights<T, kFormat>(p, tile.group, column, 8, false);
    const WeightRow high = paired_weights<T, kFormat>(p, tile.group, column, 8, true);
    if (!kRepeats && !p.grouped()) {
      if (p.prefetch.triggers_first) pdl_launch_dependents();
      prefetch_rows(low, high, p.prefetch);
      if (!p.prefetch.loads_early) pdl_wait_and_launch();
    }
    Sums sums;
#pragma unroll 1
    for (int k = threadIdx.x / 32 * kWarpTileK; k < p.k; k += blockDim.x / 32 * kWarpTileK) {
      const WarpTile<T, kFormat, kWhole> warp_tile(p.weight, low, high, k, p.k);
      pdl_wait_and_launch();  // With awaits_only_x or loads_early, for the first time.
      sums.add(warp_tile, tokens, k);
    }
    // Or the compiler keeps what it works out from the tile in registers, which the warp tile
    // needs.
    if (kRepeats) asm volatile("" : "+r"(tile.group), "+r"(tile.begin), "+r"(tile.rows));
    sums.finish(p.k,
                [&](int i, float4 total) { write_fragment<T>(p, tile, 8 * i, column, total); });
    if (!kRepeats || --left == 0) return;
    column += columns_of(p, kWarpTileRows);
    __syncthreads();
  }
}

template <class Sums>
void launch_gemv(void (*kernel)(GemvParams), const GemmParams& p, const Launch& launch,
                 int repeats = 1) {
  const int64_t ctas = simt::count_ctas(p, kWarpTileRows * repeats);
  const simt::Grid grid = Sums::grid(
      ctas, gemv_warps(launch.device, p.weight.format, ctas, p.k, Sums::kFragments), p.k);
  simt::launch_grid(kernel, grid, launch,
                    GemvParams{p, plan_prefetch(p, launch, grid.threads.x / 32), repeats});
}

}  // namespace opforge::sm80
