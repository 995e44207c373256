// The combine and the shared expert's second GEMM in one launch.
#pragma once

#include "ops/gemm/params.h"
#include "ops/moe/params.h"

namespace opforge {

inline constexpr int kCombineGemmTile = 128;  ///< Both tokens and channels.

struct CombineGemmParams {
  GemmParams gemm;        ///< As planned for gemm_sm90 or gemm_fp8_sm90. Its `out` is not used.
  CombineParams combine;  ///< Its rows can be moved 16 bytes at a time, and shared_y is not used.
};

void combine_gemm_sm90(const CombineGemmParams&, const Launch&);

}  // namespace opforge
