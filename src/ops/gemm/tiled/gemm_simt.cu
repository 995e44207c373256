// The portable GEMMs: any dtype, size and alignment, on float32 multiply-adds.
#include "ops/gemm/epilogue.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 128;
constexpr int kWeightRows = 128;
constexpr int kTileK = 16;

/// 64 rows by 128 weight rows per CTA, and 8 by 4 pairs of accumulators per thread. The next step's
/// operands wait in registers while this step's are multiplied.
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
      write_pair(p, out, place.column + column + c, kHalf, acc[r][0][c], acc[r][1][c]);
    }
  }
}

constexpr int kGemvWarps = kThreads / kWarpSize;

/// For few rows: each warp streams one pair of weight rows.
template <class T, int N, Format kFormat>
__global__ __launch_bounds__(kThreads) void gemv_kernel(const OPFORGE_GRID_CONSTANT GemmParams p) {
  const CtaPlace place = place_cta(p, 2 * kGemvWarps);
  const int column = place.column + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  pdl_wait_and_launch();
  const RowTile tile = p.tile(place.tile);
  if (tile.rows == 0) return;

  const WeightRow first = paired_weights<T, kFormat>(p, tile.group, column, kGemvWarps, false);
  const WeightRow second = paired_weights<T, kFormat>(p, tile.group, column, kGemvWarps, true);
  const T* rows[kSimtGemvRows];
#pragma unroll
  for (int r = 0; r < kSimtGemvRows; ++r) rows[r] = input_row<T>(p, tile, r);

  const auto read = [&](WeightRow row, int k) {
    if constexpr (kFormat == Format::plain) {
      return load_floats<N>(row.as<T>() + k);
    } else {
      Vector<float, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = p.weight.value_at(row, k / N * N + i);
      return values;
    }
  };

  float acc[kSimtGemvRows][2] = {};
#pragma unroll 2
  for (int k = lane * N; k < p.k; k += kWarpSize * N) {
    const Vector<float, N> w[2] = {read(first, k), read(second, k)};
#pragma unroll
    for (int r = 0; r < kSimtGemvRows; ++r) {
      if (r >= tile.rows) break;
      const Vector<float, N> x = load_floats<N>(rows[r] + k);
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) acc[r][i % 2] += x[i / 2] * w[i % 2][i / 2];
    }
  }
#pragma unroll
  for (int r = 0; r < kSimtGemvRows; ++r) {
    const float a = warp_reduce(acc[r][0], Plus{});
    const float b = warp_reduce(acc[r][1], Plus{});
    if (lane == r) write_pair(p, output_row<T>(p, tile, r), column, kGemvWarps, a, b);
  }
}

}  // namespace

// Here fp8 stands for both quantised formats.

void gemm_simt(const GemmParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    dispatch_value<Format::plain, Format::fp8>(p.weight.format, [&](auto format) {
      launch_grid(tiled_kernel<type_of<decltype(type)>, format>,
                  {count_ctas(p, kWeightRows), kThreads}, launch, p);
    });
  });
}

void gemv_simt(const GemmParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    const bool aligned = common_vector(p.k, p.x, p.weight) >= kFullVector<T>;
    dispatch_value<Format::plain, Format::fp8>(p.weight.format, [&](auto format) {
      launch_grid(aligned ? gemv_kernel<T, kFullVector<T>, format> : gemv_kernel<T, 1, format>,
                  {count_ctas(p, 2 * kGemvWarps), kThreads}, launch, p);
    });
  });
}

}  // namespace opforge
