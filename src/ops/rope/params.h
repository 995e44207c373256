#pragma once

#include "core/kernel.h"
#include "core/views.h"
#include "ops/cache/params.h"

namespace opforge {

/// The angles of each token.
struct Rotary {
  bool is_neox;
  int64_t num_frequencies, max_position, num_axes;
  Coefficients table;
  Indices positions;      ///< [num_axes, num_tokens]
  Indices position_axes;  ///< Absent with one axis.

  /// The offset of a frequency's cosine in the table, or -1 if the pair is not to rotate.
  /// position_on(axis) is the token's.
  OPFORGE_EITHER_SIDE
  template <class F>
  OPFORGE_INLINE int64_t cosine_offset_at(F position_on, int64_t frequency) const {
    const int64_t axis = position_axes.present ? position_axes(frequency) : 0;
    const int64_t position = in_range(axis, num_axes) ? position_on(axis) : -1;
    return in_range(position, max_position) ? position * table.row_stride + frequency : -1;
  }

  OPFORGE_INLINE int64_t cosine_offset(int64_t token, int64_t frequency) const {
    return cosine_offset_at([&](int64_t axis) { return positions(axis, token); }, frequency);
  }
};

struct RopeParams : Rotary {
  DType dtype;
  int64_t num_tokens, num_query_heads, num_key_heads;
  Rows query, key;  ///< One row per token and head.

  OPFORGE_INLINE int64_t num_heads() const { return num_query_heads + num_key_heads; }

  /// Query heads come first.
  template <class T>
  OPFORGE_INLINE T* head(int64_t token, int64_t index) const {
    return index < num_query_heads ? query.row<T>(token * num_query_heads + index)
                                   : key.row<T>(token * num_key_heads + index - num_query_heads);
  }
};

/// The queries, the keys or the values, as they are projected.
struct PrologueSide {
  Heads source;
  int num_heads, width;
  Coefficients weight;  ///< Without one, there is no norm.
};

/// Of qk_norm_rope_cache.
struct PrologueParams {
  static constexpr int kQueries = 0, kKeys = 1, kValues = 2;

  Rotary rotary;
  CacheWriteParams cache;
  Heads out;
  PrologueSide sides[3];
  int vector;  ///< That suits every tensor.
  float eps, weight_offset;
};

OPFORGE_DECLARE_PORTABLE(rope, RopeParams);
OPFORGE_DECLARE_PORTABLE(prologue, PrologueParams);

}  // namespace opforge
