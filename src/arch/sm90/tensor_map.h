#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace opforge::sm90 {

struct TensorMapDim {
  int64_t size;
  int64_t stride;  ///< In elements. Any value for the first dimension, or where the size is 1.
  int box;
};

/// Describes 16-bit elements to TMA, innermost dimension first. Boxes are 16, 32 or 64 wide, and
/// land as a SwizzledTile, with zeros for what lies outside the tensor. `data` must be mapped
/// memory even if no box holds it.
CUtensorMap make_tensor_map(const void* data, std::initializer_list<TensorMapDim> dims);

}  // namespace opforge::sm90
