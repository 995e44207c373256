// The kernel of norm_linear.cuh, whose warps split K.
#include "ops/gemm/gemv/norm_linear.cuh"

namespace opforge {

using namespace sm80;

void norm_linear_sm80(const NormLinearParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    using Sums = SplitSums<>;
    Formats::dispatch(p.weight.format, [&](auto format) {
      dispatch_value<1, NormLinearParams::kMostTokens>(p.num_rows, [&](auto tokens) {
        launch_norm_linear<Sums>(p.k % kWarpTileK == 0
                                     ? norm_linear_kernel<T, format, tokens, Sums, true>
                                     : norm_linear_kernel<T, format, tokens, Sums, false>,
                                 p, launch);
      });
    });
  });
}

}  // namespace opforge
