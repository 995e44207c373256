// The kernels of gemv.cuh and norm_linear.cuh, with the bits of a tiled GEMM.
#include "ops/gemm/gemv/gemv.cuh"
#include "ops/gemm/gemv/norm_linear.cuh"
#include "ops/gemm/gemv/ordered_sums.cuh"

namespace opforge {

using namespace sm80;

void gemv_ordered_sm90(const GemmParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    if (p.weight.format == Format::plain) {
      return dispatch_value<1, 2>(p.tile_rows / 8, [&](auto fragments) {
        using Sums = OrderedSums<decltype(fragments)::value>;
        launch_gemv<Sums>(gemv_kernel<T, Format::plain, Sums>, p, launch);
      });
    }
    dispatch_value<1, 4, 8>(p.num_rows == 1 ? 1 : round_up(p.num_rows, 4), [&](auto tokens) {
      using Sums = Fp8Sums<decltype(tokens)::value>;
      launch_gemv<Sums>(gemv_kernel<T, Format::fp8, Sums>, p, launch);
    });
  });
}

void norm_linear_ordered_sm90(const NormLinearParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_value<1, NormLinearParams::kMostTokens>(p.num_rows, [&](auto tokens) {
      using Plain = OrderedSums<>;
      using Fp8 = Fp8Sums<decltype(tokens)::value>;
      p.weight.format == Format::plain
          ? launch_norm_linear<Plain>(norm_linear_kernel<T, Format::plain, tokens, Plain>, p,
                                      launch)
          : launch_norm_linear<Fp8>(norm_linear_kernel<T, Format::fp8, tokens, Fp8>, p, launch);
    });
  });
}

}  // namespace opforge
