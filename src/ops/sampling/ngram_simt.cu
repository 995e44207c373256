// Drafts by look-up in a sequence's own text, with a CTA for each sequence. Nearly every place
// fails on its last token, so a thread loads several of those at once.
#include "arch/simt/launch.cuh"
#include "ops/sampling/ngram.h"
#include "ops/sampling/rank.cuh"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize, kInFlight = 8;

__global__ __launch_bounds__(kThreads) void ngram_kernel(
    const OPFORGE_GRID_CONSTANT NgramParams p) {
  __shared__ Rank of_warps[kWarps];
  pdl_wait_and_launch();
  const NgramParams::Text text = p.text(blockIdx.x);
  Rank best = 0;
  for (int first = 1 + threadIdx.x; first < text.length; first += kInFlight * kThreads) {
    const int64_t last = p.history(text.slot, text.length - 1);
    int64_t tokens[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      tokens[i] = p.history(text.slot, least(first + i * kThreads, text.length) - 1);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int end = first + i * kThreads; end < text.length && tokens[i] == last)
        best = greatest(best, p.match(text, end));
    }
  }
  best = best_of_warp(best);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  best = best_of_warp(of_warps[threadIdx.x % kWarps]);
  for (int64_t i = threadIdx.x; i < p.count; i += kThreads)
    p.out.row<int64_t>(blockIdx.x)[i] = p.draft(text, best, i);
}

}  // namespace

void ngram_simt(const NgramParams& p, const Launch& launch) {
  launch_grid(ngram_kernel, {p.num_rows, kThreads}, launch, p);
}

}  // namespace opforge
