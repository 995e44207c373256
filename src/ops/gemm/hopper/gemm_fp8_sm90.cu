// The Hopper GEMM of kernel.cuh on e4m3 weights and tokens.
#include "ops/gemm/hopper/kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_fp8_sm90(const GemmParams& p, const Launch& launch) {
  dispatch_value<32, 64, 128, 256>(p.hopper.weight_rows, [&](auto weight_rows) {
    launch_gemm<Tiling<weight_rows, kFp8TileRows, Format::fp8, Operands::fp8>>(p, launch);
  });
}

}  // namespace opforge
