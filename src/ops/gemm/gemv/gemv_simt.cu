// GEMV for any dtype, size and alignment, on float32 multiply-adds.
//
//   Tile      Per warp, two weight rows by up to four tokens, with the lanes sharing K
//   Pipeline  None
#include "ops/gemm/epilogue.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 128;
constexpr int kGemvWarps = kThreads / kWarpSize;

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
    if (lane == r) write_pair(p, tile.group, output_row<T>(p, tile, r), column, kGemvWarps, a, b);
  }
}

}  // namespace

void gemv_simt(const GemmParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_vector<T>(common_vector(p.k, p.x, p.weight), [&](auto n) {
      constexpr int kVector = decltype(n)::value;
      launch_grid(p.weight.format == Format::plain ? gemv_kernel<T, kVector, Format::plain>
                                                   : gemv_kernel<T, kVector, kAnyQuantised>,
                  {count_ctas(p, 2 * kGemvWarps), kThreads}, launch, p);
    });
  });
}

}  // namespace opforge
