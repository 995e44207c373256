// The weights of QK-norm and the angles of RoPE, folded into two factors for each channel.
#pragma once

#include "arch/simt/vector.cuh"
#include "ops/rope/params.h"

namespace opforge::simt {

/// What becomes of N channels, but for the norm's factor: own * x + mate * x[partner].
template <class T, int N>
struct Mixer {
  int partner;
  uint32_t rotating = 0;  ///< A bit per channel.
  Vector<float, N> own, mate;

  template <class F>
  OPFORGE_DEVICE Mixer(const PrologueParams& p, const Coefficients& weight, bool rotates,
                       F position_on, int column)
      : partner(column) {
    const Rotary& rotary = p.rotary;
    const auto half = static_cast<int>(rotary.num_frequencies);
    rotates &= column < 2 * half;
    if (rotates)
      partner =
          rotary.is_neox ? (column < half ? column + half : column - half) : column ^ (N == 1);
    const auto factors = [&](int at) {
      Vector<float, N> values = weight.data ? load_floats<N, T>(weight, at) : Vector<float, N>{};
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += weight.data ? p.weight_offset : 1;
      return values;
    };
    own = mate = factors(column);
    if (!rotates) return;
    mate = facing(factors(partner), rotary.is_neox);

    Vector<float, N> cos{}, sin{};
    if (rotary.is_neox && !rotary.position_axes.present) {
      const int64_t at = rotary.cosine_offset_at(position_on, least(column, partner));
      if (at < 0) return;
      cos = load_floats<N, T>(rotary.table, at);
      sin = load_floats<N, T>(rotary.table, at + half);
      rotating = ~0u;
    } else {
      int64_t at[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        at[i] = rotary.cosine_offset_at(
            position_on, rotary.is_neox ? least(column, partner) + i : (column + i) / 2);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        cos[i] = at[i] < 0 ? 1 : rotary.table.at<T>(at[i]);
        sin[i] = at[i] < 0 ? 0 : rotary.table.at<T>(at[i] + half);
        rotating |= (at[i] >= 0) << i;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool is_first = rotary.is_neox ? column < half : (column + i) % 2 == 0;
      own[i] *= cos[i];
      mate[i] *= is_first ? -sin[i] : sin[i];
    }
  }

  /// Of the channels `x`, whose partners are `mates`, and the norm's factor.
  OPFORGE_DEVICE Vector<float, N> operator()(const Vector<T, N>& x, const Vector<T, N>& mates,
                                             bool is_neox, float factor) const {
    Vector<float, N> values = as_float(x);
    const Vector<float, N> others = facing(as_float(mates), is_neox);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] *= own[i];
      if (rotating >> i & 1) values[i] += others[i] * mate[i];
      values[i] *= factor;
    }
    return values;
  }

  /// The vector at `partner`, with each channel opposite its mate.
  static OPFORGE_DEVICE Vector<float, N> facing(const Vector<float, N>& vec, bool is_neox) {
    Vector<float, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = is_neox ? vec[i] : vec[(i ^ 1) % N];
    return result;
  }
};

}  // namespace opforge::simt
