// Log probabilities without a sort. Each run of a row is summed, and the top tokens are taken one
// at a time from the best run, which is searched again.
#include <algorithm>

#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/sampling/rule.h"

namespace opforge::OPFORGE_ISA {
namespace {

using Run = LogprobsParams::Run;
constexpr int kRun = LogprobsParams::kRun;

template <class T>
Run summarize(const T* logits, int count) {
  OnlineSoftmax state{
      reduce_row(logits, count, -kInfinity, [](Vec a, Vec b) { return b > a ? b : a; })};
  Vec sum{};
  sweep(0, count, [&](int64_t i, auto n) {
    sum += Math::exp(load(logits + i, n, -kInfinity) - state.origin());
  });
  state.sum = sum_lanes(sum);
  return {state, 0};
}

template <class T>
Rank best_below(const T* logits, int first, int vocabulary, Rank limit) {
  Rank best = 0;
  for (int token = first; token < least(first + kRun, vocabulary); ++token) {
    if (const Rank rank = rank_of(key_of(to_float(logits[token])), token); rank < limit)
      best = greatest(best, rank);
  }
  return best;
}

template <class T>
void finish(const LogprobsParams& p, int64_t row) {
  const T* logits = p.logits.row<T>(row);
  Run *runs = p.runs + row * p.num_runs, *end = runs + p.num_runs;
  OnlineSoftmax total;
  for (const Run* run = runs; run < end; ++run) total.max = greatest(total.max, run->state.max);
  for (const Run* run = runs; run < end; ++run)
    total.sum += run->state.sum * Math::exp(run->state.max - total.origin());
  const int64_t asked = p.token_ids(row);
  p.logprobs[row] = asked < 0 ? 0 : p.logprob(to_float(logits[asked]), total);

  // Until a run is searched, its best token counts as its first.
  for (int i = 0; i < p.num_runs; ++i) runs[i].best = rank_of(key_of(runs[i].state.max), i * kRun);
  for (int place = 0; place < p.top;) {
    Run* run =
        std::max_element(runs, end, [](const Run& a, const Run& b) { return a.best < b.best; });
    const int first = static_cast<int>(run - runs) * kRun, token = token_of(run->best);
    const bool is_found = rank_of(key_of(to_float(logits[token])), token) == run->best;
    run->best = best_below(logits, first, p.vocabulary, run->best);
    if (!is_found) continue;
    p.top_ids.row<int64_t>(row)[place] = token;
    p.top_logprobs.row<float>(row)[place++] = p.logprob(to_float(logits[token]), total);
  }
}

}  // namespace

void logprobs_cpu(const LogprobsParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_for(launch, p.num_rows * p.num_runs, kRun, [&](int64_t i) {
      const auto first = static_cast<int>(i % p.num_runs) * kRun;
      p.runs[i] =
          summarize(p.logits.row<T>(i / p.num_runs) + first, least(kRun, p.vocabulary - first));
    });
    parallel_for(launch, p.num_rows, int64_t{p.top} * kRun + p.num_runs,
                 [&](int64_t row) { finish<T>(p, row); });
  });
}

}  // namespace opforge::OPFORGE_ISA
