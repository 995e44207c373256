#pragma once

#include "core/common.h"
#include "opforge/tensor.h"

namespace opforge {

class Call;

/// What the stored values of an e4m3 cache are multiplied by, for each KV head.
struct HeadScales {
  const float* data = nullptr;  ///< Null for 1.
  int64_t stride = 0;

  OPFORGE_INLINE float operator()(int64_t head) const { return data ? data[head * stride] : 1; }
};

/// Checks the scale of `cache` [..., num_kv_heads, head_dim].
HeadScales head_scales(Call& call, const char* name, const OptionalTensor& scale,
                       const Tensor& cache);

}  // namespace opforge
