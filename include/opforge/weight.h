#pragma once

#include "opforge/context.h"

namespace opforge {

/// The weights [..., N, K] of a GEMM. A plain tensor converts to it; with a scale they are
/// quantised, in the format that their dtypes name:
///
/// - float8_e4m3. `scale` is float32 or bfloat16, [..., ceil(N / 128) or N, ceil(K / 128)], and
///   multiplies each block.
/// - uint8 [..., N, K / 2]: int4 from pack_int4, or MXFP4 or NVFP4 from pack_fp4. The dtype of
///   their `scale` tells them apart. Their layout is private, so store the checkpoint and not them.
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

/// How a checkpoint holds int4 weights [N, K] in G groups of columns. Eight values share an int32.
///
///                      qweight      qzeros       scales
///   gptq, gptq_v2      [K / 8, N]   [G, N / 8]   [G, N]
///   awq                [K, N / 8]   [G, N / 8]   [G, N]
///   compressed_tensors [N, K / 8]   [N / 8, G]   [N, G]
enum class Int4Layout : uint8_t { gptq, gptq_v2, awq, compressed_tensors };

/// Repacks a checkpoint's tensors into the uint8 `data` [N, K / 2] and the float32 `scale` of a
/// Weight. `scale` is [N, ceil(K / g)] for the largest power of two g that divides `group_size`, or
/// [N, 1] for one group. 32 must divide K, and `group_size` unless it is K or more.
///
/// Without `qzeros` the weights are symmetric, with a zero point of 8. Leave it out wherever the
/// checkpoint's config says `sym`, since what such files store there varies.
///
/// For act-order, `order` [K] lists the columns group by group: it is the argsort of `g_idx`. The
/// weights then multiply gather_columns(x, order).
OPFORGE_API void pack_int4(const Context& ctx, const Tensor& data, const Tensor& scale,
                           const Tensor& qweight, const OptionalTensor& qzeros,
                           const Tensor& scales, Int4Layout layout, int64_t group_size,
                           const OptionalTensor& order = {});

/// Repacks e2m1 `codes`, uint8 [N, K / 2] with the low nibble first, into a Weight's `data` of that
/// shape and its `scale`. 32 must divide K.
///
///           scales                    global_scale   scale
///   MXFP4   uint8 [N, K / 32]         none           uint8 [N, K / 32]
///   NVFP4   float8_e4m3 [N, K / 16]   float32 [N]    int32 [N, 1 + ceil(K / 64)]
///
/// A weight is its code times 2^(its scale - 127), or times its scale and its row's global scale,
/// which must be below 256. One for all rows has a stride of 0.
OPFORGE_API void pack_fp4(const Context& ctx, const Tensor& data, const Tensor& scale,
                          const Tensor& codes, const Tensor& scales,
                          const OptionalTensor& global_scale = {});

}  // namespace opforge
