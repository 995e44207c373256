// The residual add and RMSNorm of one token, by each CTA of a GEMV for itself.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/gemm/gemv/tuning.h"

namespace opforge::simt {

/// A thread has eight channels, if they are inside the row, and leaves them at `to` for its warp.
template <class T>
OPFORGE_DEVICE void normalize_token(const NormLinearParams& p, T* to, bool is_inside,
                                    Vector<T, 8> sum, Vector<T, 8> residual, Vector<T, 8> factors) {
  __shared__ float partials[kMaxGemvWarps];
  const int lane = threadIdx.x % 32;
  Vector<float, 8> values = as_float(sum);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] += as_float(residual[i]);
  values = as_float(sum = round_to<T>(values));
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
  squares = warp_reduce(is_inside ? squares : 0, Plus{});
  if (lane == 0) partials[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = lane % kMaxGemvWarps < blockDim.x / 32 ? partials[lane % kMaxGemvWarps] : 0;
  const float scale = rsqrtf(__fdividef(warp_reduce(squares, Plus{}, kMaxGemvWarps), p.k) + p.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = values[i] * scale * (as_float(factors[i]) + p.weight_offset);
  store_floats(to, values);
  if (blockIdx.x == 0 && is_inside) {
    store_floats(static_cast<T*>(p.normed.data) + 8 * threadIdx.x, values);
    store(static_cast<T*>(p.sum.data) + 8 * threadIdx.x, sum);
  }
  __syncwarp();
}

}  // namespace opforge::simt
