#include "ops/gemm/quantize/pack_fp4.h"

#include "core/call.h"

namespace opforge {
namespace {

constexpr Kernel<PackFp4Params> kPackKernels[] = {OPFORGE_PORTABLE(pack_fp4)};

}  // namespace

void pack_fp4(const Context& ctx, const Tensor& data, const Tensor& scale, const Tensor& codes,
              const Tensor& scales, const OptionalTensor& global_scale) {
  Call call(ctx, "pack_fp4");
  call.input("codes", codes).dtype(DType::uint8).rank(2).rows();
  const int64_t n = codes.size(0), k = 2 * codes.size(1);
  call.require(k % 32 == 0, "codes must have a K that 32 divides, got ", k);
  call.input("global_scale", global_scale).dtype(DType::float32).shape({n});
  call.input("scales", scales)
      .dtype(global_scale ? DType::float8_e4m3 : DType::uint8)
      .shape({n, k / (global_scale ? 16 : 32)})
      .rows();
  call.output("data", data).like(codes).rows();
  call.require(vector_of(data) >= 4, "data must have rows that are aligned to 4 bytes");
  call.output("scale", scale)
      .dtype(global_scale ? DType::int32 : DType::uint8)
      .shape({n, fp4_scale_count(k, global_scale.has_value())})
      .rows();
  call.launch(
      kPackKernels,
      PackFp4Params{n, k / 32, Matrices(data), Matrices(scale), Matrices(codes), Matrices(scales),
                    global_scale ? static_cast<const float*>(global_scale->data) : nullptr,
                    global_scale ? global_scale->stride(0) : 0});
}

}  // namespace opforge
