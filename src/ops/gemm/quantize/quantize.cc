#include "ops/gemm/plan.h"

namespace opforge {

void quantize_fp8(const Context& ctx, const Tensor& out, const Tensor& scale, const Tensor& x) {
  Call call(ctx, "quantize_fp8");
  call.input("x", x).floating().rows();
  std::vector<int64_t> shape = shape_of(x);
  call.output("out", out).dtype(DType::float8_e4m3).shape(shape).rows();
  shape.back() = ceil_div(x.size(-1), kFp8Block);
  call.output("scale", scale).dtype(DType::float32).shape(shape).rows();
  call.launch(kQuantizeKernels,
              QuantizeParams{x.dtype, count_rows(x), x.size(-1), Rows(out), Rows(scale), Rows(x)});
}

}  // namespace opforge
