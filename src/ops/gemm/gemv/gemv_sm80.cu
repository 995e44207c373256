// GEMV for up to 32 tokens and every weight format. A CTA reads 16 whole rows of weights, so that
// even one expert spreads over the card. Its warps share K, as row_sums.cuh says.
//
//   Tile      16 weight rows by 8, 16 or 32 tokens; per warp and step, 256 of K; swap-AB mma.sync
//   Pipeline  None: a warp has a whole tile in flight, in registers
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/row_sums.cuh"
#include "ops/gemm/gemv/tuning.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

struct GemvParams : GemmParams {
  Prefetch prefetch;
  int repeats;  ///< Runs of 16 weight rows that a CTA takes in turn.
};

/// For tiles of 8 * kFragments rows.
template <class T, Format kFormat, int kFragments, bool kWhole, bool kRepeats,
          bool kOrdered = false>
__global__ __maxnreg__(kFragments == 1
                           ? FormatTraits<kFormat>::kGemvRegisters
                           : 255) void gemv_kernel(const __grid_constant__ GemvParams p) {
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
    RowSums<kOrdered, kFragments> sums;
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

}  // namespace

void gemv_sm80(const GemmParams& p, const Launch& launch) {
  const int repeats = gemv_repeats(p, launch.device);
  const int64_t ctas = count_ctas(p, kWarpTileRows * repeats);
  const int warps = gemv_warps(launch.device, p.weight.format, ctas, p.k, p.tile_rows / 8);
  const GemvParams params{p, plan_prefetch(p, launch, warps), repeats};
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2, 4>(p.tile_rows / 8, [&](auto fragments) {
      using T = type_of<decltype(type)>;
      Formats::dispatch(p.weight.format, [&](auto format) {
        constexpr int kFragments = decltype(fragments)::value;
        auto kernel = p.k % kWarpTileK == 0 ? gemv_kernel<T, format, kFragments, true, false>
                                            : gemv_kernel<T, format, kFragments, false, false>;
        if (params.repeats > 1) kernel = gemv_kernel<T, format, 1, true, true>;
        launch_grid(kernel, gemv_grid(ctas, warps, kFragments), launch, params);
      });
    });
  });
}

void gemv_ordered_sm80(const GemmParams& p, const Launch& launch) {
  const int64_t ctas = count_ctas(p, kWarpTileRows);
  const int warps = gemv_warps(launch.device, Format::plain, ctas, p.k, p.tile_rows / 8);
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2>(p.tile_rows / 8, [&](auto fragments) {
      launch_grid(gemv_kernel<type_of<decltype(type)>, Format::plain, fragments, true, false, true>,
                  gemv_grid(ctas, warps, fragments), launch,
                  GemvParams{p, plan_prefetch(p, launch, warps), 1});
    });
  });
}

}  // namespace opforge
