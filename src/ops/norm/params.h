#pragma once

#include <algorithm>

#include "core/dispatch.h"
#include "core/kernel.h"
#include "core/views.h"

namespace opforge {

enum class NormKind : uint8_t {
  plain,     ///< out = norm(x)
  residual,  ///< residual_out = x + bias + other; out = norm(residual_out)
  gated,     ///< out = norm(x) * silu(other)
  adding,    ///< out = (norm(x) + other) * factor
};

struct NormParams {
  NormKind kind;
  DType dtype;
  int64_t num_rows, width;
  Rows out, x;
  Coefficients weight;
  float eps, weight_offset;
  Rows residual_out{}, other{};
  Coefficients bias{}, factor{};
  /// On Hopper, of a residual norm that can_quantize(): `out` once more, as quantize_fp8 gives it.
  Rows quantized{}, scales{};

  template <class T>
  OPFORGE_INLINE float last_factor() const {
    return factor.data ? factor.at<T>(0) : 1;
  }
};

template <class F>
void dispatch_norm(NormKind kind, F&& f) {
  dispatch_value<NormKind::plain, NormKind::residual, NormKind::gated, NormKind::adding>(kind, f);
}

OPFORGE_DECLARE_PORTABLE(norm, NormParams);
inline constexpr Kernel<NormParams> kNormKernels[] = {OPFORGE_PORTABLE(norm)};

/// Whether whole warps take whole blocks of channels.
inline bool can_quantize(const NormParams& p) {
  return p.width >= 512 && p.width % 256 == 0 &&
         std::min({p.out.vector, p.x.vector, p.weight.vector, p.residual_out.vector,
                   p.other.vector}) >= 8;
}

}  // namespace opforge
