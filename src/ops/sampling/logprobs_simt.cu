// Log probabilities without a sort, in two launches. First a warp sums each run of a row, and finds
// its best token. Then a warp for each row adds the runs up, and takes the top tokens one at a time
// from the best run, which it searches again.
#include "arch/simt/vector.cuh"
#include "ops/sampling/rank.cuh"
#include "ops/sampling/rule.h"

namespace opforge {
namespace {

using namespace simt;
using Params = LogprobsParams;

constexpr int kWarps = 4, kPerLane = Params::kRun / kWarpSize;

/// One run, spread over a warp.
struct Logits {
  int first, vocabulary;
  float values[kPerLane];

  template <class T>
  OPFORGE_DEVICE Logits(const T* row, int run, int vocabulary)
      : first(run * Params::kRun + threadIdx.x), vocabulary(vocabulary) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = as_float(row[least(token(i), vocabulary - 1)]);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = token(i) < vocabulary ? values[i] : -kInfinity;
  }

  OPFORGE_DEVICE int token(int i) const { return first + i * kWarpSize; }

  OPFORGE_DEVICE Rank best_below(Rank limit) const {
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const Rank rank = rank_of(key_of(values[i]), token(i));
      if (rank < limit && token(i) < vocabulary) best = greatest(best, rank);
    }
    return best_of_warp(best);
  }
};

template <class T>
__global__ __launch_bounds__(kWarps* kWarpSize) void summarize_kernel(
    const OPFORGE_GRID_CONSTANT Params p) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.y,
                row = quotient(index, p.num_runs);
  pdl_wait_and_launch();
  if (row >= p.num_rows) return;
  const Logits logits(p.logits.row<T>(row), static_cast<int>(index - row * p.num_runs),
                      p.vocabulary);
  OnlineSoftmax state;
#pragma unroll
  for (const float logit : logits.values) state.max = fmaxf(state.max, logit);
  state.max = warp_reduce(state.max, Larger{});
#pragma unroll
  for (const float logit : logits.values) state.sum += Math::exp(logit - state.origin());
  const Params::Run run{{state.max, warp_reduce(state.sum, Plus{})},
                        p.top > 0 ? logits.best_below(~Rank{0}) : 0};
  if (threadIdx.x == 0) p.runs[index] = run;
}

template <class T>
__global__ __launch_bounds__(kWarpSize) void finish_kernel(const OPFORGE_GRID_CONSTANT Params p) {
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x;  // It has every kWarpSize-th run.
  const T* logits = p.logits.row<T>(row);
  Params::Run* runs = p.runs + row * p.num_runs;
  pdl_wait_and_launch();

  OnlineSoftmax total;
  for (int i = lane; i < p.num_runs; i += kWarpSize)
    total.max = fmaxf(total.max, runs[i].state.max);
  total.max = warp_reduce(total.max, Larger{});
  for (int i = lane; i < p.num_runs; i += kWarpSize)
    total.sum += runs[i].state.sum * Math::exp(runs[i].state.max - total.origin());
  total.sum = warp_reduce(total.sum, Plus{});
  if (const int64_t token = p.token_ids(row); lane == 0)
    p.logprobs[row] = in_range(token, p.vocabulary) ? p.logprob(as_float(logits[token]), total) : 0;

  for (int place = 0; place < p.top; ++place) {
    Rank best = 0;
    for (int i = lane; i < p.num_runs; i += kWarpSize) best = greatest(best, runs[i].best);
    best = best_of_warp(best);
    const int token = token_of(best), run = token / Params::kRun;
    const Rank next = Logits(logits, run, p.vocabulary).best_below(best);
    if (lane != run % kWarpSize) continue;
    runs[run].best = next;
    p.top_ids.row<int64_t>(row)[place] = token;
    p.top_logprobs.row<float>(row)[place] = p.logprob(as_float(logits[token]), total);
  }
}

}  // namespace

void logprobs_simt(const LogprobsParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    launch_grid(summarize_kernel<T>,
                {ceil_div(p.num_rows * p.num_runs, kWarps), dim3(kWarpSize, kWarps)}, launch, p);
    launch_grid(finish_kernel<T>, {p.num_rows, kWarpSize}, launch, p);
  });
}

}  // namespace opforge
