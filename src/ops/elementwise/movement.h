// Data movement for other families to build on. The arguments are already checked.
#pragma once

#include "core/kernel.h"

namespace opforge {

void launch_copy(const Launch& launch, const Tensor& out, const Tensor& x);

/// out[i...] = x[indices[i...] / divisor], or zeros if x has no such row.
void launch_gather(const Launch& launch, const Tensor& out, const Tensor& x, const Tensor& indices,
                   int64_t divisor);

}  // namespace opforge
