#pragma once

#include <cmath>

#include "core/kernel.h"
#include "core/views.h"
#include "opforge/moe.h"
#include "ops/gemm/grouped/tiles.h"

namespace opforge {

/// Weights of a later operator, for the L2 to take in while routing leaves the memory idle.
struct Upcoming {
  static constexpr int kPiece = 4096, kCtas = 128;

  const char* data = nullptr;  ///< Aligned to a piece.
  int pieces = 0;
};

struct TopkParams {
  DType dtype;
  int64_t num_tokens;
  int num_experts, top_k, num_groups, top_groups;
  bool is_sigmoid, renormalize;
  float scale;
  Rows weights, ids, logits;
  Coefficients bias, expert_scales;
  Upcoming upcoming = {};

  static constexpr int kMostInRegisters = 512;

  bool is_plain_softmax() const {
    return !is_sigmoid && !bias.data && num_groups == 1 && scale == 1 && !expert_scales.data;
  }

  /// What multiplies the weight of a choice last.
  template <class T>
  OPFORGE_INLINE float scale_of(int expert) const {
    return expert_scales.data ? scale * expert_scales.at<T>(expert) : scale;
  }
};

/// Which expert each slot takes.
struct Routing {
  Indices ids;  ///< [num_tokens, top_k]. Absent: every slot counts.
  int64_t expert_offset = 0;
  int top_k = 0, num_experts = 0;
  int map_size = 0;
  Indices map = {};  ///< From an id to its place, in place of the offset.

  /// The expert's place among the local ones, or -1.
  OPFORGE_INLINE int expert(int64_t token, int choice) const {
    return ids.present ? local(ids(token, choice)) : 0;
  }

  OPFORGE_INLINE int local(int64_t id) const { return past_offset(map_size > 0 ? mapped(id) : id); }

  // Its two steps.
  OPFORGE_INLINE int64_t mapped(int64_t id) const { return in_range(id, map_size) ? map(id) : -1; }
  OPFORGE_INLINE int past_offset(int64_t id) const {
    return id >= expert_offset && id - expert_offset < num_experts
               ? static_cast<int>(id - expert_offset)
               : -1;
  }

  /// Dropped slots sort last, in a bucket of their own.
  OPFORGE_INLINE int bucket(int32_t slot) const {
    const int place = expert(slot / top_k, slot % top_k);
    return place < 0 ? num_experts : place;
  }
};

/// The weights of the first experts that have slots, for the L2 to take in during the sort.
struct FirstExperts {
  static constexpr int kShare = 64 << 10;  ///< The bytes of one CTA.

  const char* data = nullptr;
  int64_t stride = 0;
  int bytes = 0;  ///< From the beginning of each expert.
  int ctas = 0;
};

struct SortParams {
  Routing routing;
  int32_t num_slots;
  int32_t* src_to_dst;  ///< May be null.
  int32_t* dst_to_src;
  int32_t* counts;

  /// A GPU gives each CTA one chunk of the slots.
  static constexpr int kChunkStep = 1024, kShortChunk = 256;
  int32_t num_chunks, chunk_slots;
  int32_t* histograms;  ///< [num_chunks, num_experts + 1], or null for few slots.
  /// For up to two GEMMs by expert, a further CTA each lists the tiles.
  Tiles lists[2] = {};
  FirstExperts first_experts = {};  ///< By the CTAs after those.

  OPFORGE_INLINE int num_lists() const { return lists[1].tiles ? 2 : lists[0].tiles ? 1 : 0; }
};

/// The weight of each slot, and that of each token's shared expert.
struct SlotWeights {
  Coefficients routed;  ///< [num_tokens, top_k]
  Coefficients shared;  ///< [num_tokens]. Absent for 1.
  bool has_shared_logits = false;

  template <class T>
  OPFORGE_INLINE float of_slot(int64_t token, int choice) const {
    return routed.at<T>(token * routed.row_stride + choice);
  }
  template <class T>
  OPFORGE_INLINE float of_shared(int64_t token) const {
    if (!shared.data) return 1;
    const float value = shared.at<T>(token * shared.row_stride);
    return has_shared_logits ? 1 / (1 + expf(-value)) : value;
  }
};

struct CombineParams {
  DType dtype;
  int64_t num_tokens, width;
  Rows out, y;
  Routing routing;  ///< The rows of dropped slots may hold anything.
  SlotWeights weights;
  Rows shared_y{};
};

OPFORGE_DECLARE_PORTABLE(topk, TopkParams);
OPFORGE_DECLARE_PORTABLE(sort_slots, SortParams);
OPFORGE_DECLARE_PORTABLE(combine, CombineParams);

}  // namespace opforge
