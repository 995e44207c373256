// Reductions over the last dimension.
#pragma once

#include "opforge/context.h"

namespace opforge {

/// out [...] = the sum of x [..., width].
OPFORGE_API void reduce_sum(const Context& ctx, const Tensor& out, const Tensor& x);

/// out [...] = the maximum of x [..., width]. NaN propagates; an empty row gives -inf.
OPFORGE_API void reduce_max(const Context& ctx, const Tensor& out, const Tensor& x);

/// Softmax of each row. -inf gives exactly 0, also where the whole row is -inf.
OPFORGE_API void softmax(const Context& ctx, const Tensor& out, const Tensor& x);

}  // namespace opforge
