#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/gemm/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 256;
constexpr int kLanes = 8;  ///< For each block of channels.

template <class T, int N>
__global__ __launch_bounds__(kThreads) void quantize_kernel(
    const OPFORGE_GRID_CONSTANT QuantizeParams p) {
  constexpr int kPacks = kFp8Block / kLanes / N;
  // From the end, since that is what its producer has left in the L2.
  const int64_t index = (int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  const int64_t per_row = ceil_div(p.width, kFp8Block);
  const int64_t row = quotient(index, per_row), block = index - row * per_row;
  const int64_t first = block * kFp8Block + threadIdx.x % kLanes * N;
  const int64_t end = row < p.num_rows ? p.width : 0;
  const T* x = p.x.row<T>(row);
  await_predecessor();

  Pack<T, N> packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    packs[i] = first + i * kLanes * N < end ? load<N>(x + first + i * kLanes * N) : Pack<T, N>{};
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kPacks * N; ++i) largest = fmaxf(largest, fabsf(widen(packs[i / N])[i % N]));
  const float scale = QuantizeParams::scale_for(warp_reduce(largest, Larger{}, kLanes));
  if (threadIdx.x % kLanes == 0 && first < end) p.scale.row<float>(row)[block] = scale;
  const float inverse = 1 / scale;
  Fp8* out = p.out.row<Fp8>(row);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    Pack<float, N> values = widen(packs[i]);
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] *= inverse;
    if (first + i * kLanes * N < end) store_floats(out + first + i * kLanes * N, values);
  }
}

}  // namespace

void quantize_simt(const QuantizeParams& p, const Launch& launch) {
  const Grid grid{ceil_div(p.num_rows * ceil_div(p.width, kFp8Block) * kLanes, kThreads), kThreads};
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    const bool is_aligned = common_vector(p.width, p.x, p.out) >= kFullPack<T>;
    launch_grid(is_aligned ? quantize_kernel<T, kFullPack<T>> : quantize_kernel<T, 1>, grid, launch,
                p);
  });
}

}  // namespace opforge
