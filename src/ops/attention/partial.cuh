// Attention over a part of the keys, and how such parts add up.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/attention/params.h"

namespace opforge::simt {

/// With the bits of sigmoid_gate().
template <class T, int N>
OPFORGE_DEVICE Vector<T, N> gated(const Vector<T, N>& results, const Vector<T, N>& gates) {
  Vector<float, N> values = as_float(results);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = sigmoid<Math>(as_float(gates)[i], values[i]);
  return round_to<T>(values);
}

/// A weighted sum of four channels, that other such sums can be added to.
struct Partial {
  OnlineSoftmax state;
  Vector<float, 4> acc{};

  /// Of `parts` over the lanes that are a multiple of `spacing` apart.
  template <int kCount>
  static OPFORGE_DEVICE Partial sum_of(const Partial (&parts)[kCount], int spacing = 32) {
    Partial total;
#pragma unroll
    for (const Partial& part : parts) total.state.max = fmaxf(total.state.max, part.state.max);
    for (int d = spacing; d < 32; d *= 2)
      total.state.max = fmaxf(total.state.max, shuffle_xor(total.state.max, d));
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = fast_exp2(part.state.max - total.state.origin());
      total.state.sum += part.state.sum * weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) total.acc[i] += part.acc[i] * weight;
    }
    for (int d = spacing; d < 32; d *= 2) {
      total.state.sum += shuffle_xor(total.state.sum, d);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.acc[i] += shuffle_xor(total.acc[i], d);
    }
    return total;
  }
};

/// Where four channels of a row go.
template <class T>
struct Target {
  int token, head, column;
  T* out;

  OPFORGE_DEVICE Target(const AttentionParams& p, const RowBlock& block, int row, int column)
      : token(p.token_of(block, row)),
        head(p.head_of(block, row)),
        column(column),
        out(p.out.at<T>(token, head) + column) {}

  OPFORGE_DEVICE void write(const AttentionParams& p, Partial total) const {
    const float factor = p.finish<T>(token, head, total.state, column == 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.acc[i] *= factor;
    const Vector<T, 4> results = round_to<T>(total.acc);
    store(out, p.gate.data ? gated(results, load<4>(p.gate.at<T>(token, head) + column)) : results);
  }
};

}  // namespace opforge::simt
