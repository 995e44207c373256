#pragma once

#include "opforge/context.h"

namespace opforge {

/// The weights [..., N, K] of a product. A plain tensor converts to it; with a scale they are
/// quantised, in the format that the dtype names:
///
/// - float8_e4m3. `scale` is float32 or bfloat16, [..., ceil(N / 128) or N, ceil(K / 128)], and
///   multiplies each block.
/// - uint8: int4 [..., N, K / 2] with a float32 `scale`, as Python's Int4Weight packs them. That
///   layout is private.
///
/// With 16-bit activations, a weight and its scale may each be rounded to their dtype.
struct Weight : Tensor {
  Weight() = default;
  Weight(const Tensor& data, const OptionalTensor& scale = {}, bool quantize_activations = false)
      : Tensor(data), scale(scale), quantize_activations(quantize_activations) {}

  OptionalTensor scale;
  /// Beside float8_e4m3, permits passing the activations through quantize_fp8 where that is faster.
  bool quantize_activations = false;
};

/// Rounds x [..., K] to float8_e4m3 `out`, with a float32 `scale` [..., ceil(K / 128)] for each 128
/// channels that takes the largest of them to 448.
OPFORGE_API void quantize_fp8(const Context& ctx, const Tensor& out, const Tensor& scale,
                              const Tensor& x);

}  // namespace opforge
