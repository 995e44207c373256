// The GEMV of gemv.cuh, whose warps split K.
#include "ops/gemm/gemv/gemv.cuh"

namespace opforge {

using namespace sm80;

void gemv_sm80(const GemmParams& p, const Launch& launch) {
  const int repeats = gemv_repeats(p, launch.device);
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2, 4>(p.tile_rows / 8, [&](auto fragments) {
      using T = type_of<decltype(type)>;
      using Sums = SplitSums<decltype(fragments)::value>;
      Formats::dispatch(p.weight.format, [&](auto format) {
        auto kernel = p.k % kWarpTileK == 0 ? gemv_kernel<T, format, Sums, true>
                                            : gemv_kernel<T, format, Sums, false>;
        if (repeats > 1) kernel = gemv_kernel<T, format, SplitSums<1>, true, true>;
        launch_gemv<Sums>(kernel, p, launch, repeats);
      });
    });
  });
}

}  // namespace opforge
