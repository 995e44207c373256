// The Hopper GEMM of kernel.cuh on quantised weights and 16-bit tokens.
#include "ops/gemm/hopper/kernel.cuh"

namespace opforge {

using namespace sm90;

void gemm_dequant_sm90(const GemmParams& p, const Launch& launch) {
  QuantisedFormats::dispatch(p.weight.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    dispatch_value<least_dequant_tokens(kFormat), 128, 256>(p.hopper.tokens, [&](auto tokens) {
      launch_gemm<Tiling<128, tokens, kFormat>>(p, launch);
    });
  });
}

}  // namespace opforge
