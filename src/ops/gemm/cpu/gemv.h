// GEMV on the CPU: dot products, for tiles of a few rows.
//
//   Tile      Per task, up to 512 columns. The micro-kernel has a *stripe* of 4 weight rows by 2
//             tokens, or by 4 with 32 registers
//   Pipeline  Software prefetch. The rows of a stripe lie far apart, so that each goes on where the
//             last stripe's ended: four long *streams*, which the hardware prefetches too
#pragma once

#include <array>

#include "arch/cpu/math.h"
#include "ops/elementwise/activation.h"
#include "ops/gemm/cpu/int4_lines.h"
#include "ops/gemm/cpu/weight_reader.h"

namespace opforge::OPFORGE_ISA {

inline constexpr int kMostGemvRows = kLanes / 2 + 2, kMostGemvColumns = 512;

template <class W, Format kFormat>
class Gemv {
  using T = typename W::Element;
  static constexpr int kStreams = 4, kRowsAtOnce = kRegisters == 32 ? 4 : 2;
  static constexpr int kPrefetchBytes = 1024, kPrefetchedScaleBytes = 128;
  using Stripe = std::array<WeightRow, kStreams>;
  /// For each token, the products with the first weights and, when gated, with the second.
  using Sums = float[kMostGemvRows][2][kMostGemvColumns];

 public:
  Gemv(const GemmParams& p, const DeviceInfo& device)
      : p_(p),
        weights_(p),
        has_lines_(has_int4_lines(p.weight, p.k)),
        has_pairs_(device.isa == Isa::avx512_bf16),
        vectors_(ceil_div(p.k, W::kValues)) {}

  /// As [vector][row].
  void pack(RowTile tile, Vec* to) const {
    for (int r = 0; r < tile.rows; ++r) {
      const T* row = p_.x.row<T>(tile.group, p_.source(tile.begin + r));
      for (int64_t v = 0; v < vectors_; ++v)
        to[v * tile.rows + r] = W::read(row, static_cast<int>(v), p_.k);
      with_lines([&](auto line) {
        for (int64_t v = 0; v < vectors_; v += kLineVectors)
          line.order_token(to + v * tile.rows + r, tile.rows);
      });
    }
  }

  void multiply(RowTile tile, const Vec* x, int first_column, int width) const {
    alignas(Vec) Sums sums;
    const int per_half = p_.gated ? kStreams / 2 : kStreams, length = ceil_div(width, per_half);
    const auto half = [&](int stream) { return stream >= per_half; };
    const auto column = [&](int stream, int j) { return (stream & (per_half - 1)) * length + j; };
    for (int j = 0; j < length; ++j) {
      Stripe stripe;
      for (int i = 0; i < kStreams; ++i) {
        stripe[i] = p_.weight_row<T, kFormat>(tile.group, first_column + column(i, j), half(i));
        if (kFormat != Format::plain) __builtin_prefetch(stripe[i].scales + kPrefetchedScaleBytes);
        for (int byte = 0; j == 0 && byte < kPrefetchBytes; byte += kLineBytes)
          __builtin_prefetch(stripe[i].data + byte);
      }
      for (int first = 0; first < tile.rows; first += kRowsAtOnce) {
        const int left = least(kRowsAtOnce, tile.rows - first);
        dispatch_value<1, 2, kRowsAtOnce - 1, kRowsAtOnce>(left, [&](auto count) {
          constexpr int kRows = decltype(count)::value;
          Vec partial[kStreams][kRows] = {};
          const auto by_lines = [&](auto line) __attribute__((always_inline)) {
            dot_lines<decltype(line)>(partial, x + first, tile.rows, stripe);
          };
          if (!with_lines(by_lines)) dot(partial, x + first, tile.rows, stripe);
#pragma GCC unroll 16
          for (int n = 0; n < kStreams * kRows; ++n) {
            const int i = n / kRows, r = n % kRows;
            sums[first + r][half(i)][column(i, j)] = sum_lanes(partial[i][r]);
          }
        });
      }
    }
    dispatch_activation(p_.activation, [&](auto kind) {
      write<decltype(kind)::value>(sums, tile, first_column, width);
    });
  }

 private:
  /// Calls f(Int4Line) if the weights are taken in lines, and returns whether they are.
  template <class F>
  OPFORGE_INLINE bool with_lines(F f) const {
    if constexpr (kFormat == Format::int4) {
      constexpr bool kMayPair = kMayHavePairDot && std::is_same_v<T, BFloat16>;
      if (has_lines_) has_pairs_ ? f(Int4Line<kMayPair>{}) : f(Int4Line<false>{});
    }
    return has_lines_;
  }

  template <int kRows>
  OPFORGE_INLINE void dot(Vec (&partial)[kStreams][kRows], const Vec* x, int rows,
                          const Stripe& weights) const {
    const auto step = [&](int v, auto vector_of_row) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) {
        const Vec w = vector_of_row(j);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          partial[j][r] = W::multiply_add(partial[j][r], w, x[int64_t{v} * rows + r]);
        }
      }
    };
    const auto start_run = [&](int j, int first) __attribute__((always_inline)) {
      __builtin_prefetch(weights_.address(weights[j], first) + kPrefetchBytes);
      return weights_.reader(weights[j], first);
    };
    const int inside = p_.k / W::kValues;
    for (int first = 0, length = weights_.run_length(); first < inside; first += length) {
      const std::array<decltype(start_run(0, 0)), kStreams> readers = {
          start_run(0, first), start_run(1, first), start_run(2, first), start_run(3, first)};
      for (int v = first; v < first + least(length, inside - first); ++v) {
        step(v, [&](int j) { return readers[j](v); });
      }
    }
    if (inside < vectors_) {
      step(inside, [&](int j) { return weights_.read(weights[j], inside); });
    }
  }

  template <class Line, int kRows>
  OPFORGE_INLINE void dot_lines(Vec (&partial)[kStreams][kRows], const Vec* x, int rows,
                                const Stripe& weights) const {
    for (int first = 0; first < vectors_; first += kLineVectors) {
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) {
        const WeightRow row = weights[j];
        __builtin_prefetch(weights_.address(row, first) + kPrefetchBytes);
        Line::add(partial[j], p_.weight, row, first * kLanes, x + int64_t{first} * rows, rows);
      }
    }
  }

  template <Activation kKind>
  void write(const Sums& sums, RowTile tile, int first_column, int width) const {
    const int64_t biases = tile.group * p_.bias.row_stride + first_column;
    for (int r = 0; r < tile.rows; ++r) {
      const int to = p_.destination(tile.begin + r);
      if (to < 0) continue;
      const auto write_to = [&](auto* row) {
        sweep(0, width, [&](int64_t column, auto n) {
          const auto biased = [&](int64_t half) {
            const Vec sum = load(sums[r][half] + column, n);
            return p_.bias.data ? sum + load<T>(p_.bias, biases + half * p_.n + column, n) : sum;
          };
          store(row + first_column + column,
                p_.gated ? act_and_mul<kKind, Math>(biased(0), biased(1)) : biased(0), n);
        });
      };
      T* row = p_.out.row<T>(tile.group, to);
      p_.has_float_out ? write_to(reinterpret_cast<float*>(row)) : write_to(row);
    }
  }

  const GemmParams& p_;
  WeightReader<W, kFormat> weights_;
  bool has_lines_, has_pairs_;
  int vectors_;  ///< In a row of x or of the weights.
};

}  // namespace opforge::OPFORGE_ISA
