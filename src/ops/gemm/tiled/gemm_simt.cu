// GEMM for any dtype, size and alignment: register-blocked float32 multiply-adds, after Volkov and
// Demmel (2008).
//
//   Tile      64 tokens by 128 weight rows by 16 of K, with 8 x 8 accumulators a thread
//   Pipeline  One stage of shared memory, while the next waits in registers
#include "ops/gemm/epilogue.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 128;
constexpr int kWeightRows = 128;
constexpr int kTileK = 16;

template <class T, Format kFormat>
__global__ __launch_bounds__(kThreads) void tiled_kernel(const OPFORGE_GRID_CONSTANT GemmParams p) {
  constexpr int kHalf = kWeightRows / 2;
  constexpr int kLines = kSimtTileRows + kWeightRows;  // Rows of x, then of the weights.
  constexpr int kLinesAtOnce = kThreads / kTileK;
  __shared__ const T* rows[kSimtTileRows];
  __shared__ WeightRow weights[kWeightRows];
  alignas(16) __shared__ float staged[kTileK][kLines + 4];

  const CtaPlace place = place_cta(p, kWeightRows);
  pdl_wait_and_launch();
  const RowTile tile = p.tile(place.tile);
  if (tile.rows == 0) return;
  const int thread = threadIdx.x;
  if (thread < kSimtTileRows) rows[thread] = input_row<T>(p, tile, thread);
  weights[thread] = paired_weights<T, kFormat>(p, tile.group, place.column + thread % kHalf, kHalf,
                                               thread >= kHalf);
  __syncthreads();

  std::conditional_t<kFormat == Format::plain, T, float> fetched[kLines / kLinesAtOnce];
  const auto fetch = [&](int k) {
    k += thread % kTileK;
#pragma unroll
    for (int i = 0; i < kLines / kLinesAtOnce; ++i) {
      const int line = i * kLinesAtOnce + thread / kTileK;
      const bool is_x = i < kSimtTileRows / kLinesAtOnce;
      if constexpr (kFormat == Format::plain) {
        fetched[i] = k < p.k ? (is_x ? rows[line] : weights[line - kSimtTileRows].as<T>())[k] : T{};
      } else {
        fetched[i] = k >= p.k ? 0
                     : is_x   ? as_float(rows[line][k])
                              : p.weight.value_at(weights[line - kSimtTileRows], k);
      }
    }
  };

  const int row = thread / 16 * 8;
  const int column = thread % 16 * 4;
  float acc[8][2][4] = {};
  fetch(0);
  for (int k = 0; k < p.k; k += kTileK) {
#pragma unroll
    for (int i = 0; i < kLines / kLinesAtOnce; ++i) {
      staged[thread % kTileK][i * kLinesAtOnce + thread / kTileK] = as_float(fetched[i]);
    }
    __syncthreads();
    fetch(k + kTileK);
#pragma unroll 4
    for (int d = 0; d < kTileK; ++d) {
      const Vector<float, 8> x = load<8>(&staged[d][row]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Vector<float, 4> w = load<4>(&staged[d][kSimtTileRows + half * kHalf + column]);
#pragma unroll
        for (int i = 0; i < 8 * 4; ++i) acc[i / 4][half][i % 4] += x[i / 4] * w[i % 4];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < 8; ++r) {
    T* out = output_row<T>(p, tile, row + r);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      write_pair(p, tile.group, out, place.column + column + c, kHalf, acc[r][0][c], acc[r][1][c]);
    }
  }
}

}  // namespace

void gemm_simt(const GemmParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    dispatch_value<Format::plain, kAnyQuantised>(p.weight.format, [&](auto format) {
      launch_grid(tiled_kernel<type_of<decltype(type)>, format>,
                  {count_ctas(p, kWeightRows), kThreads}, launch, p);
    });
  });
}

}  // namespace opforge
