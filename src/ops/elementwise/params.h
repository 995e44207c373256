#pragma once

#include "core/dispatch.h"
#include "core/kernel.h"
#include "core/views.h"
#include "opforge/elementwise.h"

namespace opforge {

struct MapParams {
  enum class Kind : uint8_t { add, relu, scale, sigmoid_gate, act_and_mul };

  Kind kind;
  float factor = 0;  ///< Of relu, for negative values.
  Activation activation = Activation::silu;
  float softcap = 0;  ///< 0 for none.
  DType dtype{};
  int64_t num_rows = 0, width = 0;
  Rows out{}, a{}, b{};  ///< relu and scale have no b.
};

/// Dimensions are ordered so that the columns are the ones closest together in `out`.
struct CopyParams {
  DType from, to;
  int64_t num_rows, width;
  Rows out, x;
  int64_t out_step, x_step;  ///< Between columns.
  bool transposes;           ///< Consecutive rows of x are adjacent, and its columns are not.
};

/// Row i of `out` is row indices[i] / divisor of x, or zeros if x has no such row.
struct GatherParams {
  int element_bytes;
  int64_t num_rows, width, num_sources, divisor;
  Rows out, x;
  Indices indices;
  Offsets index_offsets;
};

struct GatherColumnsParams {
  int element_bytes;
  int64_t num_rows, width, num_sources;
  Rows out, x;
  Indices indices;

  template <class T>
  OPFORGE_INLINE T pick(const T* sources, int64_t row, int64_t column) const {
    const int64_t index = indices(row, column);
    return in_range(index, num_sources) ? sources[index] : T{};
  }
};

/// Calls f(Type<From>, Type<To>). Equal types are moved as plain bits.
template <class F>
void dispatch_copy(const CopyParams& p, F&& f) {
  if (p.from == p.to) return dispatch_size(size_of(p.to), [&](auto bits) { f(bits, bits); });
  dispatch_float(p.from, [&](auto from) {
    dispatch_float(p.to, [&](auto to) {
      if constexpr (!std::is_same_v<decltype(from), decltype(to)>) f(from, to);
    });
  });
}

OPFORGE_DECLARE_PORTABLE(map, MapParams);
OPFORGE_DECLARE_PORTABLE(copy, CopyParams);
OPFORGE_DECLARE_PORTABLE(gather, GatherParams);
OPFORGE_DECLARE_PORTABLE(gather_columns, GatherColumnsParams);

}  // namespace opforge
