// What the separate steps and fused_moe share.
#pragma once

#include "core/call.h"
#include "ops/moe/params.h"

namespace opforge {

inline constexpr Kernel<TopkParams> kTopkKernels[] = {OPFORGE_PORTABLE(topk)};
inline constexpr Kernel<SortParams> kSortKernels[] = {OPFORGE_PORTABLE(sort_slots)};
inline constexpr Kernel<CombineParams> kCombineKernels[] = {OPFORGE_PORTABLE(combine)};

/// Slots are numbered in 32 bits, with room to round up.
inline constexpr int64_t kMaxSlots = int64_t{1} << 30;

inline void require_num_experts(const Call& call, const char* what, int64_t num_experts) {
  call.require(num_experts >= 1 && num_experts <= kMaxExperts, what, " must be from 1 to ",
               kMaxExperts, ", got ", num_experts);
}

inline Routing routing_of(const Tensor& topk_ids, int64_t num_experts, int64_t expert_offset = 0) {
  return {Indices(topk_ids), expert_offset, static_cast<int>(topk_ids.size(1)),
          static_cast<int>(num_experts)};
}

/// All of moe_topk's inputs but the logits themselves.
void check_routing(Call& call, const Tensor& logits, int64_t top_k, const TopkOptions& options);

/// Of checked arguments.
TopkParams topk_params(const Tensor& topk_weights, const Tensor& topk_ids, const Tensor& logits,
                       const TopkOptions& options);

/// The outputs are contiguous and int32.
SortParams plan_sort(const Routing& routing, void* src_to_dst, const Tensor& dst_to_src,
                     const Tensor& counts, const DeviceInfo& device, Arena& arena);

}  // namespace opforge
