// The epilogue of every GPU kernel but Hopper's: bias and gated activation, one element at a time.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/elementwise/activation.h"
#include "ops/gemm/params.h"

namespace opforge::simt {

/// Calls f(Constant<kind>).
template <class F>
OPFORGE_DEVICE auto with_activation(Activation kind, F f) {
  if (kind == Activation::silu) return f(Constant<Activation::silu>{});
  if (kind == Activation::gelu) return f(Constant<Activation::gelu>{});
  if (kind == Activation::gelu_tanh) return f(Constant<Activation::gelu_tanh>{});
  return f(Constant<Activation::clamped_swiglu>{});
}

OPFORGE_DEVICE float gated(Activation activation, float gate, float up) {
  return with_activation(activation, [&](auto kind) { return act_and_mul<kind, Math>(gate, up); });
}

template <class T>
OPFORGE_DEVICE float bias_at(const GemmParams& p, int group, int column, bool second_half = false) {
  if (!p.bias.data || column >= p.n) return 0;
  return p.bias.at<T>(group * p.bias.row_stride + column + (second_half ? p.n : 0));
}

/// Where row `r` of a tile goes, or null.
template <class T>
OPFORGE_DEVICE T* output_row(const GemmParams& p, RowTile tile, int r) {
  const int to = r < tile.rows ? p.destination(tile.begin + r) : -1;
  return to < 0 ? nullptr : p.out.row<T>(tile.group, to);
}

/// Row `r` of a tile; past its end, the last row.
template <class T>
OPFORGE_DEVICE const T* input_row(const GemmParams& p, RowTile tile, int r) {
  return p.x.row<T>(tile.group, p.source(tile.begin + least(r, tile.rows - 1)));
}

/// Kernels hold accumulators in pairs: a gate and its up product, or else two columns `distance`
/// apart.
template <class T>
OPFORGE_DEVICE float paired_bias(const GemmParams& p, int group, int column, int distance,
                                 bool second) {
  return bias_at<T>(p, group, column + (second && !p.gated ? distance : 0), second && p.gated);
}

template <class T>
OPFORGE_DEVICE void write_pair(const GemmParams& p, int group, T* row, int column, int distance,
                               float first, float second) {
  if (row == nullptr || column >= p.n) return;
  if (p.bias.data) {
    first += paired_bias<T>(p, group, column, distance, false);
    second += paired_bias<T>(p, group, column, distance, true);
  }
  if (p.gated) {
    row[column] = round_to<T>(gated(p.activation, first, second));
    return;
  }
  const auto write = [&](int at, float value) {
    if (p.has_float_out) {
      reinterpret_cast<float*>(row)[at] = value;
    } else {
      row[at] = round_to<T>(value);
    }
  };
  write(column, first);
  if (column + distance < p.n) write(column + distance, second);
}

/// The weight row behind one sum of such a pair.
template <class T, Format kFormat = Format::plain>
OPFORGE_DEVICE WeightRow paired_weights(const GemmParams& p, int group, int column, int distance,
                                        bool second) {
  return p.weight_row<T, kFormat>(group, column + (second && !p.gated ? distance : 0),
                                  second && p.gated);
}

/// The output columns that `weight_rows` rows of weights give.
OPFORGE_INLINE int columns_of(const GemmParams& p, int weight_rows) {
  return p.gated ? weight_rows / 2 : weight_rows;
}

/// For kernels with one CTA per row tile and run of `weight_rows`, the runs counting fastest.
inline int64_t count_ctas(const GemmParams& p, int weight_rows) {
  return int64_t{p.max_tiles} * ceil_div(p.n, columns_of(p, weight_rows));
}

struct CtaPlace {
  int tile, column;
};

OPFORGE_DEVICE CtaPlace place_cta(const GemmParams& p, int weight_rows) {
  const unsigned across = ceil_div(p.n, columns_of(p, weight_rows));
  return {static_cast<int>(blockIdx.x / across),
          static_cast<int>(blockIdx.x % across) * columns_of(p, weight_rows)};
}

}  // namespace opforge::simt
