// The Hopper product on quantised weights.
#include "ops/gemm/hopper_kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_fp8_sm90(const GemmParams& p, const Launch& launch) {
  const HopperTile tile = choose_hopper_tile(p, launch.device);
  if (folds_scales(p))
    return start_product<Tiling<128, kFoldedFp8TileRows, Operands::folded_fp8>>(p, tile, launch);
  start_product<Tiling<128, kFp8TileRows, Operands::fp8>>(p, tile, launch);
}

void gemm_widening_sm90(const GemmParams& p, const Launch& launch) {
  const HopperTile tile = choose_hopper_tile(p, launch.device);
  if (p.weight.format == Format::fp8) {
    return dispatch_value<128, 256>(tile.tokens, [&](auto tokens) {
      start_product<Tiling<128, tokens, Operands::widened_fp8>>(p, tile, launch);
    });
  }
  dispatch_value<32, 128, 256>(tile.tokens, [&](auto tokens) {
    start_product<Tiling<128, tokens, Operands::widened_int4>>(p, tile, launch);
  });
}

}  // namespace opforge
