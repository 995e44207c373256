// GEMM on the CPU, after Goto and van de Geijn (2008). Rows of x are packed once, transposed into
// panels of kLanes rows, so that a vector spans rows and the weights are broadcast from the layout
// that they come in. Tiles of a few rows go to gemv.h instead.
//
//   Tile      Per task, up to 256 tokens by 96 weight rows, 256 words of K at a time. The
//             micro-kernel has two panels by 6 weight rows, or by 12 with 32 registers
//   Pipeline  Software prefetch of the next weights
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "arch/cpu/words.h"
#include "ops/elementwise/activation.h"
#include "ops/gemm/cpu/gemv.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr int kBlock = 96;   ///< Weight rows of one task; when gated, half of them gate rows.
constexpr int kTileK = 256;  ///< Words along k whose weights are staged at once.
constexpr int kStripe = kRegisters == 32 ? 12 : 6;  ///< Weight rows of the panel micro-kernel.
constexpr int kPrefetched = 16;  ///< kStripe, rounded up to the words in a cache line.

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
        weights_(p),
        gemv_(p, device),
        most_gemv_rows_(p.transposed || device.batch_invariant ? 0 : kMostGemvRows),
        vectors_(ceil_div(p.k, W::kValues)),
        columns_(p.gated ? kBlock / 2 : kBlock) {}

  /// Works in waves of as many tiles as the packing buffer holds.
  void run(const Launch& launch) const {
    constexpr int kMostTiles = 256;
    for (int first = 0; first < p_.num_tiles();) {
      int64_t first_panel[kMostTiles + 1] = {0};
      int count = 0;
      bool are_all_gemvs = true;
      for (; count < kMostTiles && first + count < p_.num_tiles(); ++count) {
        const int64_t end = first_panel[count] + ceil_div(p_.tile(first + count).rows, kLanes);
        if (end * panel_size() * kLanes > p_.packed_floats) break;
        first_panel[count + 1] = end;
        are_all_gemvs &= is_gemv(p_.tile(first + count));
      }
      parallel_for(launch, first_panel[count], int64_t{p_.k} * 4, [&](int64_t panel) {
        int i = 0;
        while (first_panel[i + 1] <= panel) ++i;
        pack(p_.tile(first + i), static_cast<int>(panel - first_panel[i]) * kLanes, packed(panel));
      });
      const int columns = are_all_gemvs ? gemv_columns(count, launch.device) : columns_;
      const int blocks = ceil_div(p_.n, columns);
      parallel_tasks(launch, int64_t{count} * blocks, int64_t{p_.k} * columns, [&](int64_t task) {
        const auto i = static_cast<int>(task / blocks),
                   column = static_cast<int>(task % blocks) * columns;
        const RowTile tile = p_.tile(first + i);
        const int width = least(columns, p_.n - column);
        is_gemv(tile) ? gemv_.multiply(tile, packed(first_panel[i]), column, width)
                      : multiply(tile, packed(first_panel[i]), column, width);
      });
      first += count;
    }
  }

 private:
  int64_t panel_size() const { return int64_t{vectors_} * kLanes; }
  Vec* packed(int64_t panel) const {
    return reinterpret_cast<Vec*>(p_.packed) + panel * panel_size();
  }

  bool is_gemv(RowTile tile) const { return tile.rows <= most_gemv_rows_; }

  /// Each stream starts cold, so they are as long as gives all threads as many tasks.
  int gemv_columns(int tiles, const DeviceInfo& device) const {
    const int64_t needed = int64_t{tiles} * ceil_div(p_.n, kMostGemvColumns);
    const int64_t blocks =
        ceil_div(round_up(needed, int64_t{device.num_units}), greatest(tiles, 1));
    return static_cast<int>(round_up(ceil_div(p_.n, blocks), kLanes));
  }

  /// One panel as [word][row].
  void pack(RowTile tile, int first_row, Vec* to) const {
    if (is_gemv(tile)) return gemv_.pack(tile, to);
    const T* rows[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      rows[r] =
          p_.x.row<T>(tile.group, p_.source(tile.begin + least(first_row + r, tile.rows - 1)));
    }
    for (int v = 0; v < vectors_; ++v) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) square[r] = W::read(rows[r], v, p_.k);
      transpose(square);
#pragma GCC unroll 16
      for (const Vec word : square) *to++ = word;
    }
  }

  void multiply(RowTile tile, const Vec* x, int first_column, int width) const {
    // The entries after the block's own are only prefetched.
    WeightRow weights[kBlock + kStripe];
    for (int j = 0; j < kBlock + kStripe; ++j) {
      const int column = first_column + j - (j >= columns_ ? kBlock - columns_ : 0);
      weights[j] = p_.weight_row<T, kFormat>(tile.group, column, j >= columns_ && j < kBlock);
    }
    Accumulators acc(ceil_div(tile.rows, kLanes));
    if (kFormat == Format::plain && p_.transposed) {
      multiply_transposed(acc, x, p_.weight.row<T>(tile.group, 0) + first_column, width);
    } else {
      multiply_panels(acc, x, weights, width);
    }
    dispatch_activation(p_.activation, [&](auto kind) {
      write<decltype(kind)::value>(acc, tile, first_column, width);
    });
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
          upcoming[i] = reinterpret_cast<const T*>(weights_.address(
              weights[(wraps ? 0 : j + kStripe) + i % kStripe], first + (wraps ? count : 0)));
        }
        for (int i = 0; i < kStripe; ++i) {
          for (int v = 0; v < count; ++v) {
            store(&staged[i][int64_t{v} * kLanes], weights_.read(weights[j + i], first + v));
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
  WeightReader<W, kFormat> weights_;
  Gemv<W, kFormat> gemv_;
  int most_gemv_rows_;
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
