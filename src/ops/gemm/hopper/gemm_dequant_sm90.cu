// The Hopper product on quantised weights and 16-bit tokens.
#include "ops/gemm/hopper/kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_widening_sm90(const GemmParams& p, const Launch& launch) {
  const HopperTile tile = p.hopper;
  if (p.weight.format == Format::fp8) {
    return dispatch_value<128, 256>(tile.tokens, [&](auto tokens) {
      start_product<Tiling<128, tokens, Operands::widened_fp8>>(p, launch);
    });
  }
  dispatch_value<32, 128, 256>(tile.tokens, [&](auto tokens) {
    start_product<Tiling<128, tokens, Operands::widened_int4>>(p, launch);
  });
}

}  // namespace opforge
