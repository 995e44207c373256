#pragma once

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

}  // namespace opforge
