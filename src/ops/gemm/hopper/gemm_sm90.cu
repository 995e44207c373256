// The Hopper GEMM of kernel.cuh on 16-bit weights.
#include "ops/gemm/hopper/kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_sm90(const GemmParams& p, const Launch& launch) {
  const HopperTile tile = p.hopper;
  if (p.transposed)
    return launch_gemm<Tiling<128, 256, Format::plain, Operands::transposed>>(p, launch);
  if (tile.weight_rows == 256) return launch_gemm<Tiling<256, 160>>(p, launch);
  if (tile.weight_rows == 192) return launch_gemm<Tiling<192, 192>>(p, launch);
  if (tile.weight_rows == 128) {
    return dispatch_value<64, 128, 256>(
        tile.tokens, [&](auto tokens) { launch_gemm<Tiling<128, tokens>>(p, launch); });
  }
  dispatch_value<16, 32, 64, 128, 144>(
      tile.tokens, [&](auto tokens) { launch_gemm<Tiling<64, tokens>>(p, launch); });
}

}  // namespace opforge
