#pragma once

#include "ops/attention/params.h"
#include "ops/rope/params.h"

namespace opforge {

/// qk_norm_rope_attention for one token of each sequence.
struct FusedDecodeParams : AttentionParams {
  /// A *head group* is up to so many of a KV head's query heads.
  static constexpr int kRows = 8;
  static constexpr int kTileKeys = 16, kStepKeys = 128;  ///< Of a warp, and of a CTA.
  static constexpr int kLanesPerHead = 16;               ///< In the prologue.
  static constexpr int kMostAxes = 3;
  static constexpr int kMostDealtSeqs = 32, kMostDealtClusters = 72;

  PrologueParams prologue;
  Divisor groups_per_kv_head, head_groups;

  int cluster_shift = 0;  ///< The log of a cluster's CTAs, from 1 to 4.
  /// Of each head group. With more than one for each sequence, they are *dealt* out by length, and
  /// leave partial results for a second launch.
  int clusters = 0;
  OnlineSoftmax* states = nullptr;  ///< [clusters, head_groups, kRows]
  float* acc = nullptr;             ///< [clusters, head_groups, kRows, head_dim]

  OPFORGE_INLINE bool is_dealt() const { return clusters > num_seqs; }
};

void fused_decode_sm90(const FusedDecodeParams&, const Launch&);

}  // namespace opforge
