// Where constant weights let a GEMV stream them through a ring in shared memory, and how.
#pragma once

#include <optional>

#include "ops/gemm/params.h"

namespace opforge {

inline constexpr int kRingTokens = 8, kMostRingStages = 8;
inline constexpr int kRingRowBytes = 256;  ///< Of each of a stage's 16 rows.
inline constexpr int kMostRingSharedBytes = 200 * 1024;

/// Shared memory holds the warps' accumulators, then the tokens, and then each warp's stages.
struct RingPlan {
  int ctas, warps, stages;
  int token_stride;  ///< In values. Its padding spreads the tokens over the banks.
  int tokens_offset, stages_offset, shared_bytes;
  bool triggers_first;  ///< And otherwise as the last weights are asked for.
  bool evicts_first;
};

/// `runs` of 16 weight rows, each `k` long, with `warps` sharing every one.
struct RingWork {
  enum Kind { linear, up, down } kind;
  Format format;
  int64_t runs;
  int k, tokens, warps;
  int cta_multiple = 1;      ///< Of the grid, whose CTAs then keep to one token each.
  bool evicts_first = true;  ///< Where no weights are read twice.
};

/// A ring takes whole warp tiles, of 16 bits or of FP8 with float32 scales.
bool suits_ring(const Weights& weights, int k);

std::optional<RingPlan> plan_ring(const RingWork& work, const Launch& launch);

struct RingGemvParams : NormLinearParams {
  RingPlan ring;
};

/// Without a norm weight, x is used as it is.
void gemv_ring_sm90(const RingGemvParams&, const Launch&);

/// In place of a GEMV kernel of so many warps. Returns false if it does not apply.
bool try_ring_gemv(const NormLinearParams& p, int warps, const Launch& launch);

}  // namespace opforge
