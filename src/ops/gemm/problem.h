// What the tuning rules ask about a GEMM. A grouped one's counts are on the device, so they guess.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/gemm/params.h"

namespace opforge {

/// The rows that an average group with any rows has.
inline int typical_rows(const GemmParams& p) {
  return std::max(p.grouped() ? ceil_div(p.num_rows, p.num_groups) : p.num_rows, 1);
}

/// The rows that few groups exceed, if rows fall to groups at random: two deviations more.
inline int busy_rows(const GemmParams& p) {
  const int rows = typical_rows(p);
  return p.grouped() ? std::min(rows + static_cast<int>(2 * std::sqrt(rows)), p.num_rows) : rows;
}

/// The most groups that can have rows.
inline int64_t active_groups(const GemmParams& p) {
  return p.grouped() ? std::min(p.num_groups, p.num_rows) : p.num_groups;
}

/// 16-bit operands whose rows can be read 16 bytes at a time.
inline bool suits_tensor_cores(const GemmParams& p) {
  return p.dtype != DType::float32 && p.k > 0 && p.x.vector >= 8 && p.weight.is_aligned(p.k);
}

}  // namespace opforge
