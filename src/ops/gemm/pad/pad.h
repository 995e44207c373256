// Copies of 16-bit operands whose rows tensor-core kernels cannot read: K is no multiple of 8, or
// the rows are misaligned.
#pragma once

#include <optional>

#include "core/arena.h"
#include "ops/gemm/params.h"

namespace opforge {

inline constexpr int kPaddedMultiple = 8;

/// Rows of `k` values, followed by zeros up to that multiple.
struct PadParams {
  Matrices out, in;
  int32_t num_groups, num_rows, k;
};

void pad_rows_simt(const PadParams&, const Launch&);

class PaddedOperands {
 public:
  /// Where they pay, points `p` to copies in the workspace.
  PaddedOperands(GemmParams& p, const Call& call, Arena& arena);

  /// Makes the copies, and returns the launch for the GEMM.
  Launch copy(Launch launch) const;

 private:
  std::optional<PadParams> x_, weight_;
};

}  // namespace opforge
