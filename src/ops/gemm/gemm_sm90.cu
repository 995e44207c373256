// The Hopper product on 16-bit weights.
#include "ops/gemm/hopper_kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_sm90(const GemmParams& p, const Launch& launch) {
  const HopperTile tile = choose_hopper_tile(p, launch.device);
  if (p.transposed) return start_product<Tiling<128, 256, Operands::transposed>>(p, tile, launch);
  if (tile.weight_rows == 256) return start_product<Tiling<256, 160>>(p, tile, launch);
  if (tile.weight_rows == 128) {
    return dispatch_value<64, 128, 256>(
        tile.tokens, [&](auto tokens) { start_product<Tiling<128, tokens>>(p, tile, launch); });
  }
  dispatch_value<16, 32, 64, 128>(
      tile.tokens, [&](auto tokens) { start_product<Tiling<64, tokens>>(p, tile, launch); });
}

}  // namespace opforge
