// The Hopper GEMM of kernel.cuh on quantised weights and 16-bit tokens.
#include "ops/gemm/hopper/kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_dequant_sm90(const GemmParams& p, const Launch& launch) {
  const HopperTile tile = p.hopper;
  if (p.weight.format == Format::fp8) {
    return dispatch_value<128, 256>(tile.tokens, [&](auto tokens) {
      launch_gemm<Tiling<128, tokens, Operands::dequantized_fp8>>(p, launch);
    });
  }
  dispatch_value<32, 128, 256>(tile.tokens, [&](auto tokens) {
    launch_gemm<Tiling<128, tokens, Operands::dequantized_int4>>(p, launch);
  });
}

}  // namespace opforge
