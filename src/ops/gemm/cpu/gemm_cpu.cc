// GEMM on the CPU, after Goto and van de Geijn (2008). Rows of x are packed once, transposed into
// panels of kLanes rows, so that a vector spans rows and the weights are broadcast from the layout
// that they come in. Tiles of a few rows are a GEMV of dot products instead.
//
//   Tile      Per task, up to 256 tokens by 96 weight rows, 256 words of K at a time. The
//             micro-kernel has two panels by 6 weight rows, or by 12 with 32 registers
//   Pipeline  Software prefetch of the next weights
#include <array>

#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "arch/cpu/words.h"
#include "ops/elementwise/activation.h"
#include "ops/gemm/cpu/int4_lines.h"
#include "ops/gemm/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr int kBlock = 96;   ///< Weight rows of one task; when gated, half of them gate rows.
constexpr int kTileK = 256;  ///< Words along k whose weights are staged at once.
constexpr int kStripe = kRegisters == 32 ? 12 : 6;  ///< Weight rows of the panel micro-kernel.
constexpr int kDotRows = kRegisters == 32 ? 4 : 2;  ///< Rows of x of the dot micro-kernel.
constexpr int kPrefetched = 16;  ///< kStripe, rounded up to the words in a cache line.
constexpr int kDotStripe = 4;
constexpr int kDotSpacing = kBlock / kDotStripe;
constexpr int kMostDotRows = kLanes / 2 + 2;
constexpr int kPrefetchBytes = 2048;     ///< Ahead of each row that the dot micro-kernel streams,
constexpr int kPrefetchedScaleRows = 4;  ///< and of its scales.

/// Of one task: [kBlock weight rows][panels of the tile].
struct Accumulators {
  int panels;
  Vec values[kBlock * kCpuTileRows / kLanes];

  explicit Accumulators(int panels) : panels(panels) {
    memset(values, 0, sizeof(Vec) * kBlock * panels);
  }
  Vec* row(int weight_row) { return values + int64_t{weight_row} * panels; }
};

template <class W, Format kFormat = Format::plain>
class Gemm {
  using T = typename W::Element;

 public:
  Gemm(const GemmParams& p, const DeviceInfo& device)
      : p_(p),
        most_dot_rows_(p.transposed || device.batch_invariant ? 0 : kMostDotRows),
        has_lines_(has_int4_lines(p.weight, p.k)),
        has_pairs_(device.isa == Isa::avx512_bf16),
        vectors_(ceil_div(p.k, W::kValues)),
        columns_(p.gated ? kBlock / 2 : kBlock) {}

  /// Works in waves of as many tiles as the packing buffer holds.
  void run(const Launch& launch) const {
    constexpr int kMostTiles = 256;
    const int blocks = ceil_div(p_.n, columns_);
    for (int first = 0; first < p_.num_tiles();) {
      int64_t first_panel[kMostTiles + 1] = {0};
      int count = 0;
      for (; count < kMostTiles && first + count < p_.num_tiles(); ++count) {
        const int64_t end = first_panel[count] + ceil_div(p_.tile(first + count).rows, kLanes);
        if (end * panel_size() * kLanes > p_.packed_floats) break;
        first_panel[count + 1] = end;
      }
      parallel_for(launch, first_panel[count], int64_t{p_.k} * 4, [&](int64_t panel) {
        int i = 0;
        while (first_panel[i + 1] <= panel) ++i;
        pack(p_.tile(first + i), static_cast<int>(panel - first_panel[i]) * kLanes, packed(panel));
      });
      parallel_tasks(launch, int64_t{count} * blocks, int64_t{p_.k} * kBlock, [&](int64_t task) {
        const auto i = static_cast<int>(task / blocks);
        multiply(p_.tile(first + i), packed(first_panel[i]),
                 static_cast<int>(task % blocks) * columns_);
      });
      first += count;
    }
  }

 private:
  int64_t panel_size() const { return int64_t{vectors_} * kLanes; }
  Vec* packed(int64_t panel) const {
    return reinterpret_cast<Vec*>(p_.packed) + panel * panel_size();
  }

  /// The vectors in a *run* of a row of weights, which shares a scale and is at most a cache line.
  int run_length() const {
    if (kFormat == Format::plain) return 1;
    return least(kLineBytes * kPacking<kFormat> / 2, 1 << p_.weight.column_shift) / kLanes;
  }

  /// A function that reads those vectors of the run at `first` that lie wholly inside the row.
  OPFORGE_INLINE auto reader(WeightRow row, int first) const {
    if constexpr (kFormat == Format::plain) {
      return [row](int v) { return W::whole(row.as<T>() + int64_t{v} * W::kValues); };
    } else {
      const Dequantizer<kFormat> dequantize(p_.weight, row, first * kLanes);
      return [dequantize](int v) { return dequantize(v * kLanes); };
    }
  }

  /// Vector `v` of a row of weights, with zeros past its end.
  OPFORGE_INLINE Vec read(WeightRow row, int v) const {
    if constexpr (kFormat == Format::plain) {
      return W::read(row.as<T>(), v, p_.k);
    } else {
      if constexpr (FormatTraits<kFormat>::kStorage.k_multiple % kLanes != 0) {
        if ((v + 1) * kLanes > p_.k) return Dequantizer<kFormat>::last(p_.weight, row, v, p_.k);
      }
      return reader(row, v)(v);
    }
  }

  static const char* address(WeightRow row, int64_t v) {
    constexpr int kBits = kFormat == Format::plain ? 8 * sizeof(T) : FormatTraits<kFormat>::kBits;
    return row.data + v * (W::kValues * kBits / 8);
  }

  bool takes_dots(RowTile tile) const { return tile.rows <= most_dot_rows_; }

  /// Calls f(Int4Line) if dots take the weights in lines, and returns whether they do.
  template <class F>
  OPFORGE_INLINE bool with_lines(F f) const {
    if constexpr (kFormat == Format::int4) {
      constexpr bool kMayPair = kMayHavePairDot && std::is_same_v<T, BFloat16>;
      if (has_lines_) has_pairs_ ? f(Int4Line<kMayPair>{}) : f(Int4Line<false>{});
    }
    return has_lines_;
  }

  /// One panel as [word][row]; a tile of few rows as [vector][row].
  void pack(RowTile tile, int first_row, Vec* to) const {
    const T* rows[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      rows[r] =
          p_.x.row<T>(tile.group, p_.source(tile.begin + least(first_row + r, tile.rows - 1)));
    }
    for (int v = 0; v < vectors_; ++v) {
      if (takes_dots(tile)) {
        for (int r = 0; r < tile.rows; ++r) *to++ = W::read(rows[r], v, p_.k);
        if ((v + 1) % kLineVectors != 0) continue;
        with_lines([&](auto line) {
          for (int r = 0; r < tile.rows; ++r)
            line.order_token(to - int64_t{kLineVectors} * tile.rows + r, tile.rows);
        });
      } else {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) square[r] = W::read(rows[r], v, p_.k);
        transpose(square);
#pragma GCC unroll 16
        for (const Vec word : square) *to++ = word;
      }
    }
  }

  void multiply(RowTile tile, const Vec* x, int first_column) const {
    // The entries after the block's own are only prefetched.
    WeightRow weights[kBlock + kStripe];
    for (int j = 0; j < kBlock + kStripe; ++j) {
      const int column = first_column + j - (j >= columns_ ? kBlock - columns_ : 0);
      weights[j] = p_.weight_row<T, kFormat>(tile.group, column, j >= columns_ && j < kBlock);
    }
    const int width = least(columns_, p_.n - first_column);
    Accumulators acc(ceil_div(tile.rows, kLanes));
    if (kFormat == Format::plain && p_.transposed) {
      multiply_transposed(acc, x, p_.weight.row<T>(tile.group, 0) + first_column, width);
    } else if (takes_dots(tile)) {
      multiply_rows(acc, x, tile.rows, weights, width);
    } else {
      multiply_panels(acc, x, weights, width);
    }
    dispatch_activation(p_.activation, [&](auto kind) {
      write<decltype(kind)::value>(acc, tile, first_column, width);
    });
  }

  /// The rows of a stripe lie far apart, so that each stripe goes on where the last one ended. The
  /// hardware prefetches such streams, but not neighbouring rows that are read by turns.
  void multiply_rows(Accumulators& acc, const Vec* x, int rows, const WeightRow* weights,
                     int width) const {
    for (int j = 0; j < least(kDotSpacing, width); ++j) {
      for (int i = 0; i < kDotStripe && kFormat != Format::plain; ++i)
        __builtin_prefetch(weights[j + i * kDotSpacing + kPrefetchedScaleRows].scales);
      for (int r = 0; r < rows; r += kDotRows) {
        dispatch_value<1, 2, kDotRows - 1, kDotRows>(least(kDotRows, rows - r), [&](auto count) {
          constexpr int kRows = decltype(count)::value;
          const auto by_lines = [&](auto line) {
            dot_lines<decltype(line), kRows>(acc.row(j), r, x + r, rows, weights + j);
          };
          if (!with_lines(by_lines)) dot<kRows>(acc.row(j), r, x + r, rows, weights + j);
        });
      }
    }
  }

  template <int kRows>
  void dot(Vec* acc, int first_row, const Vec* x, int rows, const WeightRow* weights) const {
    Vec partial[kDotStripe][kRows] = {};
    const auto step = [&](int v, auto vector_of_row) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int j = 0; j < kDotStripe; ++j) {
        const Vec w = vector_of_row(j);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          partial[j][r] = W::multiply_add(partial[j][r], w, x[int64_t{v} * rows + r]);
        }
      }
    };
    const auto start_run = [&](int j, int first) __attribute__((always_inline)) {
      __builtin_prefetch(address(weights[j * kDotSpacing], first) + kPrefetchBytes);
      return reader(weights[j * kDotSpacing], first);
    };
    const int inside = p_.k / W::kValues;
    for (int first = 0, length = run_length(); first < inside; first += length) {
      const std::array<decltype(start_run(0, 0)), kDotStripe> readers = {
          start_run(0, first), start_run(1, first), start_run(2, first), start_run(3, first)};
      for (int v = first; v < first + least(length, inside - first); ++v) {
        step(v, [&](int j) { return readers[j](v); });
      }
    }
    if (inside < vectors_) {
      step(inside, [&](int j) { return read(weights[j * kDotSpacing], inside); });
    }
    finish_dots(acc, first_row, partial);
  }

  template <class Line, int kRows>
  void dot_lines(Vec* acc, int first_row, const Vec* x, int rows, const WeightRow* weights) const {
    Vec partial[kDotStripe][kRows] = {};
    for (int first = 0; first < vectors_; first += kLineVectors) {
#pragma GCC unroll 4
      for (int j = 0; j < kDotStripe; ++j) {
        const WeightRow row = weights[j * kDotSpacing];
        __builtin_prefetch(address(row, first) + kPrefetchBytes);
        Line::add(partial[j], p_.weight, row, first * kLanes, x + int64_t{first} * rows, rows);
      }
    }
    finish_dots(acc, first_row, partial);
  }

  template <int kRows>
  static OPFORGE_INLINE void finish_dots(Vec* acc, int first_row,
                                         const Vec (&partial)[kDotStripe][kRows]) {
#pragma GCC unroll 4
    for (int j = 0; j < kDotStripe; ++j) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r)
        acc[j * kDotSpacing][first_row + r] = sum_lanes(partial[j][r]);
    }
  }

  void multiply_panels(Accumulators& acc, const Vec* x, const WeightRow* weights, int width) const {
    alignas(Vec) float staged[kStripe][kTileK];
    for (int first = 0; first < vectors_; first += kTileK / kLanes) {
      const int count = least(kTileK / kLanes, vectors_ - first);
      for (int j = 0; j < kBlock; j += kStripe) {
        if (j % columns_ >= width) continue;
        // After a block's last stripe comes its first, one step further along k.
        const bool wraps = j + kStripe == kBlock;
        const T* upcoming[kPrefetched];
        for (int i = 0; i < kPrefetched; ++i) {
          upcoming[i] = reinterpret_cast<const T*>(address(
              weights[(wraps ? 0 : j + kStripe) + i % kStripe], first + (wraps ? count : 0)));
        }
        for (int i = 0; i < kStripe; ++i) {
          for (int v = 0; v < count; ++v) {
            store(&staged[i][int64_t{v} * kLanes], read(weights[j + i], first + v));
          }
        }
        multiply_stripe<kTileK, 1>(acc, j, x + int64_t{first} * kLanes, staged[0], count, upcoming);
      }
    }
  }

  /// For weights [k, n], which are staged as [word][column].
  void multiply_transposed(Accumulators& acc, const Vec* x, const T* weights, int width) const {
    constexpr int kWords = kTileK / 4;
    constexpr int kPerWord = W::kValues / kLanes;
    const auto row = [&](int k) { return weights + least(k, p_.k - 1) * p_.weight.row_stride; };
    alignas(Vec) float staged[kWords][kBlock];
    if (width < kBlock) memset(staged, 0, sizeof(staged));
    for (int first = 0; first < vectors_; first += kWords / kLanes) {
      const int count = least(kWords / kLanes, vectors_ - first);
      for (int word = 0; word < count * kLanes; ++word) {
        const int k = (first * kLanes + word) * kPerWord;
        sweep(0, width, [&](int64_t column, auto n) {
          const auto values = [&](int at) { return at < p_.k ? load(row(at) + column, n) : Vec{}; };
          store(&staged[word][column],
                kPerWord == 2 ? join_pairs(values(k), values(k + 1)) : values(k));
        });
      }
      for (int j = 0; j < width; j += kStripe) {
        // Each stripe prefetches its share of the next step's rows; wide rows take two entries.
        const T* upcoming[kPrefetched];
        for (int i = 0; i < kPrefetched; ++i) {
          const int half = j / kStripe * kPrefetched + i;
          upcoming[i] = row((first * kLanes + kWords) * kPerWord + half * kPerWord / 2) +
                        (kPerWord == 1 ? half % 2 * kBlock / 2 : 0);
        }
        multiply_stripe<1, kBlock>(acc, j, x + int64_t{first} * kLanes, staged[0] + j, count,
                                   upcoming);
      }
    }
  }

  /// Weight row j of the stripe has its word w at staged[j * kRowStep + w * kWordStep].
  template <int kRowStep, int kWordStep>
  void multiply_stripe(Accumulators& acc, int first, const Vec* x, const float* staged, int vectors,
                       const T* const* upcoming) const {
    for (int panel = 0; panel < acc.panels; panel += 2) {
      dispatch_value<1, 2>(acc.panels - panel, [&](auto panels) {
        outer<decltype(panels)::value, kRowStep, kWordStep>(acc.row(first) + panel, acc.panels,
                                                            x + panel * panel_size(), staged,
                                                            vectors, upcoming);
      });
    }
  }

  /// The register micro-kernel: kStripe weight rows by kPanels panels.
  template <int kPanels, int kRowStep, int kWordStep>
  __attribute__((noinline)) void outer(Vec* acc, int64_t stride, const Vec* x, const float* staged,
                                       int vectors, const T* const* upcoming) const {
    const int64_t next_panel = panel_size();
    Vec partial[kStripe][kPanels] = {};
    for (int64_t word = 0; word < vectors * kLanes; ++word) {
      // One row a step, in turn: each cache line of the upcoming weights at least once.
      __builtin_prefetch(upcoming[word % kPrefetched] + word * (W::kValues / kLanes), 0, 2);
      W::outer_product(
          partial, [&](int j) { return staged[j * kRowStep + word * kWordStep]; },
          [&](int i) { return x[i * next_panel + word]; });
    }
#pragma GCC unroll 12
    for (int j = 0; j < kStripe; ++j) {
#pragma GCC unroll 2
      for (int i = 0; i < kPanels; ++i) acc[j * stride + i] += partial[j][i];
    }
  }

  template <Activation kKind>
  void write(Accumulators& acc, RowTile tile, int first_column, int width) const {
    const int64_t biases = tile.group * p_.bias.row_stride + first_column;
    for (int panel = 0; panel < acc.panels; ++panel) {
      sweep(0, width, [&](int64_t column, auto n) {
        Vec square[kLanes];
        for (int j = 0; j < kLanes; ++j) {
          const int index = static_cast<int>(column) + j;
          square[j] = acc.row(index)[panel];
          if (p_.gated) {
            const auto biased = [&](Vec sum, int first_row) {
              return p_.bias.data && index < width ? sum + p_.bias.at<T>(biases + first_row + index)
                                                   : sum;
            };
            square[j] = act_and_mul<kKind, Math>(biased(square[j], 0),
                                                 biased(acc.row(index + columns_)[panel], p_.n));
          }
        }
        transpose(square);
        const Vec bias = p_.bias.data && !p_.gated ? load<T>(p_.bias, biases + column, n) : Vec{};
        for (int r = 0; r < least(kLanes, tile.rows - panel * kLanes); ++r) {
          const int to = p_.destination(tile.begin + panel * kLanes + r);
          if (to < 0) continue;
          const auto write_to = [&](auto* row) {
            store(row + first_column + column, square[r] + bias, n);
          };
          T* row = p_.out.row<T>(tile.group, to);
          p_.has_float_out ? write_to(reinterpret_cast<float*>(row)) : write_to(row);
        }
      });
    }
  }

  const GemmParams& p_;
  int most_dot_rows_;
  bool has_lines_, has_pairs_;
  int vectors_;  ///< In a row of x or of the weights.
  int columns_;  ///< Of the output, per task.
};

}  // namespace

void gemm_cpu(const GemmParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    if (p.weight.format != Format::plain) {
      return QuantisedFormats::dispatch(p.weight.format, [&](auto format) {
        Gemm<Words<T, false>, format>(p, launch.device).run(launch);
      });
    }
    if constexpr (kMayHavePairDot && std::is_same_v<T, BFloat16>) {
      if (launch.device.isa == Isa::avx512_bf16)
        return Gemm<Words<T, true>>(p, launch.device).run(launch);
    }
    Gemm<Words<T, false>>(p, launch.device).run(launch);
  });
}

}  // namespace opforge::OPFORGE_ISA
