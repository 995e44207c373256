#include "core/scales.h"

#include "core/call.h"

namespace opforge {

HeadScales head_scales(Call& call, const char* name, const OptionalTensor& scale,
                       const Tensor& cache) {
  call.input(name, scale).dtype(DType::float32).rank(0, 1);
  if (!scale) return {};
  const bool per_head = scale->numel() != 1;
  call.require(cache.dtype == DType::float8_e4m3, name,
               " must come with a float8_e4m3fn cache, got ", name_of(cache.dtype));
  call.require(!per_head || scale->numel() == cache.size(-2), name, " must have 1 or ",
               cache.size(-2), " elements, got ", scale->numel());
  return {static_cast<const float*>(scale->data), per_head ? scale->stride(0) : 0};
}

}  // namespace opforge
