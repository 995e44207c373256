// Quantises activations to e4m3 with a scale for each 128 channels, as in DeepSeek-V3 (DeepSeek-AI,
// 2024). Eight lanes hold such a block in registers, so it is read once.
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/gemm/quantize/quantize.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 256;
constexpr int kLanes = 8;  ///< For each block of channels.

template <class T, int N>
__global__ __launch_bounds__(kThreads) void quantize_kernel(
    const OPFORGE_GRID_CONSTANT QuantizeParams p) {
  constexpr int kVectors = kFp8Block / kLanes / N;
  // From the end, since that is what its producer has left in the L2.
  const int64_t index = (int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  const int64_t per_row = ceil_div(p.width, kFp8Block);
  const int64_t row = quotient(index, per_row), block = index - row * per_row;
  const int64_t first = block * kFp8Block + threadIdx.x % kLanes * N;
  const int64_t end = row < p.num_rows ? p.width : 0;
  const T* x = p.x.row<T>(row);
  pdl_wait_and_launch();

  Vector<T, N> vectors[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    vectors[i] =
        first + i * kLanes * N < end ? load<N>(x + first + i * kLanes * N) : Vector<T, N>{};
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kVectors * N; ++i)
    largest = fmaxf(largest, fabsf(as_float(vectors[i / N])[i % N]));
  const float scale = QuantizeParams::scale_for(warp_reduce(largest, Larger{}, kLanes));
  if (threadIdx.x % kLanes == 0 && first < end) p.scale.row<float>(row)[block] = scale;
  const float inverse = 1 / scale;
  Fp8* out = p.out.row<Fp8>(row);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    Vector<float, N> values = as_float(vectors[i]);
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
    const bool is_aligned = common_vector(p.width, p.x, p.out) >= kFullVector<T>;
    launch_grid(is_aligned ? quantize_kernel<T, kFullVector<T>> : quantize_kernel<T, 1>, grid,
                launch, p);
  });
}

}  // namespace opforge
