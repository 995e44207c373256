// The arithmetic of moe_topk that the CPU and the GPU share. Key 0 marks an expert that is out.
#pragma once

#include <cmath>

#include "core/order.h"

namespace opforge {

/// The log of an expert's score, up to a term that is the same for the whole token. Renormalising
/// is a softmax over these, so scores too small for a float still get their share.
OPFORGE_INLINE float log_score(float logit, bool is_sigmoid) {
  return is_sigmoid ? least(logit, 0.0f) - log1pf(expf(-fabsf(logit))) : logit;
}

/// The key of a group: its best key, or with `two_best` that of the sum of its two best scores.
OPFORGE_INLINE uint32_t group_key(const uint32_t* keys, int size, bool two_best) {
  uint32_t best = 0;
  uint32_t second = 0;
  for (int i = 0; i < size; ++i) {
    second = greatest(second, least(best, keys[i]));
    best = greatest(best, keys[i]);
  }
  return two_best && size > 1 ? key_of(score_of(best) + score_of(second)) : best;
}

/// How many groups beat `group`, ties going to the lower one.
OPFORGE_INLINE int group_rank(const uint32_t* keys, int num_groups, int group) {
  int rank = 0;
  for (int i = 0; i < num_groups; ++i) {
    rank += keys[i] > keys[group] || (keys[i] == keys[group] && i < group);
  }
  return rank;
}

}  // namespace opforge
