// norm_linear and norm_gated_linear for up to four tokens: a GEMV with the residual add and RMSNorm
// as its prologue. Every CTA normalises the tokens for itself while its weights are on their way.
//
//   Tile      16 weight rows; each warp has 256 of K, and normalises just those; swap-AB mma.sync
//   Pipeline  None: all of a CTA's weights are in flight at once, in registers
#pragma once

#include "ops/gemm/gemv/row_sums.cuh"

namespace opforge::sm80 {

template <int kTokens>
inline constexpr int kNormThreads = NormLinearParams::widest(kTokens) / 8;
inline constexpr int kPlainResidentThreads = 640;  ///< In an SM, by their registers.
static_assert(NormLinearParams::widest(1) == kMaxGemvWarps * kWarpTileK);

struct NormGemvParams : NormLinearParams {
  Prefetch prefetch;
  int early_ctas;  ///< That load their weights before the PDL wait.
};

/// Tokens past the last repeat it. With ordered sums, the norm has norm_simt's bits too.
template <class T, Format kFormat, int kTokens, class Sums, bool kWhole = true>
__global__ __launch_bounds__(
    kNormThreads<kTokens>,
    kFormat == Format::plain && kTokens == 1
        ? 1
        : 2) void norm_linear_kernel(const __grid_constant__ NormGemvParams p) {
  using namespace simt;
  constexpr bool kOrdered = Sums::kIsOrdered;
  __shared__ Vector<T, 8> token[kTokens][kNormThreads<kTokens>],
      residual[kTokens][kNormThreads<kTokens>], norm_weights[kNormThreads<kTokens>];
  __shared__ float partials[kTokens][kMaxGemvWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int column = blockIdx.x * columns_of(p, kWarpTileRows) + fragment_row();
  const WeightRow low = paired_weights<T, kFormat>(p, 0, column, 8, false);
  const WeightRow high = paired_weights<T, kFormat>(p, 0, column, 8, true);
  const bool is_inside = kWhole || 8 * threadIdx.x < p.k;
  const int channel = is_inside ? 8 * threadIdx.x : 0;
  const T* norm_weight = static_cast<const T*>(p.norm_weight.data) + channel;
  if (p.prefetch.triggers_first) pdl_launch_dependents();
  prefetch_rows(low, high, p.prefetch);
  if (blockIdx.x < p.prefetch.ctas && lane % 8 == 0) prefetch_line(norm_weight);

  // The compiler sinks the warp tile's loads as far as it can. It cannot take them past a barrier,
  // nor bring the norm up past one if the tokens come through shared memory.
  const auto load_tokens = [&] {
    pdl_wait_and_launch();
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int row = kTokens > 1 ? least(t, p.num_rows - 1) : 0;
      const T* x = p.x.row<T>(0, row) + channel;
      copy_async(&token[t][threadIdx.x], x, true);
      copy_async(&residual[t][threadIdx.x],
                 p.residual.data ? p.residual.row<T>(0, row) + channel : x,
                 p.residual.data != nullptr);
    }
    copy_async(&norm_weights[threadIdx.x], norm_weight, true);
  };
  // Later CTAs find the wait over, and their tokens should not queue behind the weights.
  const bool is_early = blockIdx.x < p.early_ctas;
  if (!is_early) load_tokens();
  const WarpTile<T, kFormat, kWhole> warp_tile(p.weight, low, high, warp * kWarpTileK, p.k);
  if (is_early) load_tokens();
  __syncthreads();
  await_all_copies();

  Vector<T, 8> sums[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    Vector<float, 8> values = load_floats<8>(token[t][threadIdx.x].values);
    const Vector<float, 8> added = load_floats<8>(residual[t][threadIdx.x].values);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = (kOrdered ? values[i] + 0 : values[i]) + added[i];  // No -0.
    values = as_float(sums[t] = round_to<T>(values));
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
    squares = warp_reduce(is_inside ? squares : 0, Plus{});
    if (lane == 0) partials[t][warp] = squares;
  }
  const Vector<float, 8> factors = load_floats<8>(norm_weights[threadIdx.x].values);
  __syncthreads();
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const float squares =
        lane % kMaxGemvWarps < blockDim.x / 32 ? partials[t][lane % kMaxGemvWarps] : 0;
    const float total = warp_reduce(squares, Plus{}, kMaxGemvWarps);
    const float scale = rsqrtf((kOrdered ? total / p.k : __fdividef(total, p.k)) + p.eps);
    Vector<float, 8> values = as_float(sums[t]);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = values[i] * scale * (factors[i] + p.weight_offset);
    store_floats(token[t][threadIdx.x].values, values);
    if (blockIdx.x == 0 && is_inside && t < p.num_rows) {
      store_floats(p.normed.row<T>(0, t) + channel, values);
      store(p.sum.row<T>(0, t) + channel, sums[t]);
    }
  }
  __syncwarp();

  Sums products;
  const T* const tokens[1] = {token[fragment_row() % kTokens]->values};
  products.add(warp_tile, tokens, warp * kWarpTileK);
  products.finish(p.k, [&](int, float4 total) {
    const int even = lane % 4 * 2;
    if (even < p.num_rows) write_pair(p, 0, p.out.row<T>(0, even), column, 8, total.x, total.z);
    if (kTokens > 1 && even + 1 < p.num_rows)
      write_pair(p, 0, p.out.row<T>(0, even + 1), column, 8, total.y, total.w);
  });
}

template <class Sums>
void launch_norm_linear(void (*kernel)(NormGemvParams), const NormLinearParams& p,
                        const Launch& launch) {
  const auto threads = static_cast<unsigned>(32 * ceil_div(p.k, kWarpTileK));
  const Prefetch prefetch = plan_prefetch(p, launch, threads / 32);
  const int resident_threads =
      p.weight.format == Format::plain ? kPlainResidentThreads : 2 * kNormThreads<1>;
  const int resident_ctas = launch.device.num_units * (resident_threads / threads);
  // With several waves of 16-bit weights, more than a CTA for each SM holds the preceding kernel
  // up.
  const bool takes_all =
      p.weight.format != Format::plain || ceil_div(p.weight_rows(), kWarpTileRows) <= resident_ctas;
  const int early_ctas = takes_all ? resident_ctas : launch.device.num_units;
  const NormGemvParams params{p, prefetch, prefetch.loads_early ? early_ctas : 0};
  const int64_t ctas = ceil_div(p.n, simt::columns_of(p, kWarpTileRows));
  simt::launch_grid(kernel, Sums::grid(ctas, threads / 32, p.k), launch, params);
}

}  // namespace opforge::sm80
