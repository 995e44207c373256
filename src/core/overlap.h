// Whether views share memory. Interleaved views, such as the slices of one projection, do not.
#pragma once

#include "opforge/tensor.h"

namespace opforge {

/// Whether each index gives the same address in both.
bool same_view(const Tensor& a, const Tensor& b);

/// Exact, except that layouts too tangled to search quickly count as overlapping.
bool may_overlap(const Tensor& a, const Tensor& b);

/// False if the dimensions nest, so that no two indices give one address.
bool may_overlap_itself(const Tensor& tensor);

}  // namespace opforge
