#pragma once

#include "core/dispatch.h"
#include "core/kernel.h"
#include "core/views.h"

namespace opforge {

enum class NormKind : uint8_t {
  plain,     ///< out = norm(x)
  residual,  ///< residual_out = x + bias + residual; out = norm(residual_out)
  gated,     ///< out = norm(x) * silu(gate)
};

struct NormParams {
  NormKind kind;
  DType dtype;
  int64_t num_rows, width;
  Rows out, x;
  Coefficients weight;
  float eps, weight_offset;
  Rows residual_out{}, residual{}, gate{};
  Coefficients bias{};
};

template <class F>
void dispatch_norm(NormKind kind, F&& f) {
  dispatch_value<NormKind::plain, NormKind::residual, NormKind::gated>(kind, f);
}

OPFORGE_DECLARE_PORTABLE(norm, NormParams);

}  // namespace opforge
