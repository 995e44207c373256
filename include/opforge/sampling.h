#pragma once

#include "opforge/context.h"

namespace opforge {

/// One value for all rows, or a tensor with one for each: float32 for a float, or else an index
/// type.
template <class T>
struct PerRow {
  PerRow(T all) : value(all) {}
  PerRow(const Tensor& each) : values(each) {}

  T value{};
  OptionalTensor values;
};

/// The filters apply in this order, each to what the one before has left.
struct SamplingOptions {
  PerRow<float> temperature = 1;  ///< 0 takes the best token.
  PerRow<int64_t> top_k = 0;      ///< Keeps exactly so many tokens. 0 or less keeps all.
  PerRow<float> top_p = 1;        ///< Keeps the fewest of the best whose mass reaches this share.
  PerRow<float> min_p = 0;        ///< Keeps those that are at least this likely beside the best.
};

/// Draws `out` [num_rows], int64, from `logits` [num_rows, vocabulary]. Ties rank the lower token
/// first, NaN counts as -inf, and a row with nothing else gives token 0. A draw depends only on its
/// row's logits, options, seed and step. `seeds` and `steps` are [num_rows]; steps default to 0.
OPFORGE_API void sample(const Context& ctx, const Tensor& out, const Tensor& logits,
                        const Tensor& seeds, const OptionalTensor& steps = {},
                        const SamplingOptions& options = {});

}  // namespace opforge
