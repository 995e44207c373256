// The router, token by token: scores, the best groups if there are any, and then top-k.
#include <algorithm>

#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "core/online_softmax.h"
#include "ops/moe/params.h"
#include "ops/moe/scoring.h"

namespace opforge::OPFORGE_ISA {
namespace {

void drop_losing_groups(const TopkParams& p, uint32_t* keys) {
  const int64_t size = p.num_experts / p.num_groups;
  uint32_t group_keys[kMaxExperts];
  for (int group = 0; group < p.num_groups; ++group) {
    group_keys[group] =
        group_key(keys + group * size, static_cast<int>(size), p.bias.data != nullptr);
  }
  for (int group = 0; group < p.num_groups; ++group) {
    if (group_rank(group_keys, p.num_groups, group) >= p.top_groups) {
      std::fill_n(keys + group * size, size, 0);
    }
  }
}

/// Keeps the best so far in order. Most experts lose to the last of them at once.
void select(const TopkParams& p, const uint32_t* keys, int32_t* ids) {
  int found = 0;
  uint32_t to_beat = 0;
  for (int expert = 0; expert < p.num_experts; ++expert) {
    if (keys[expert] <= to_beat) continue;
    int place = found < p.top_k ? found++ : found - 1;
    for (; place > 0 && keys[ids[place - 1]] < keys[expert]; --place) ids[place] = ids[place - 1];
    ids[place] = expert;
    if (found == p.top_k) to_beat = keys[ids[found - 1]];
  }
}

OnlineSoftmax softmax_of(const float* logits, int count) {
  OnlineSoftmax state{
      reduce_row(logits, count, -kInfinity, [](Vec a, Vec b) { return a > b ? a : b; })};
  Vec sum{};
  sweep(0, count, [&](int64_t i, auto n) {
    sum += Math::exp(load(logits + i, n, -kInfinity) - state.origin());
  });
  state.sum = sum_lanes(sum);
  return state;
}

template <class T>
void route_token(const TopkParams& p, int64_t token) {
  const int count = p.num_experts;
  const T* row = p.logits.row<T>(token);
  alignas(Vec) float logits[kMaxExperts];
  alignas(Vec) float scores[kMaxExperts];
  uint32_t keys[kMaxExperts];
  sweep(0, count, [&](int64_t i, auto n) { store(scores + i, load(row + i, n)); });
  for (int i = 0; i < count; ++i) logits[i] = tame(scores[i]);

  // What divides a score: 1 for a sigmoid, and the sum over all experts for a softmax.
  OnlineSoftmax state{0, 1};
  if (!p.is_sigmoid && (p.bias.data || !p.renormalize)) state = softmax_of(logits, count);
  // Without a bias, logits order as their scores do, and no rounding makes them tie.
  if (p.bias.data) {
    sweep(0, count, [&](int64_t i, auto n) {
      const Vec x = load(logits + i, n);
      const Vec score = p.is_sigmoid ? 1.0f / (1.0f + Math::exp(-x))
                                     : Math::exp(x - state.origin()) * state.normalizer();
      store(scores + i, score + load<T>(p.bias, i, n));
    });
  }
  std::transform(scores, scores + count, keys, [](float score) { return key_of(score); });
  if (p.top_groups < p.num_groups) drop_losing_groups(p, keys);

  auto* ids = p.ids.row<int32_t>(token);
  auto* weights = p.weights.row<float>(token);
  select(p, keys, ids);
  for (int k = 0; k < p.top_k; ++k) scores[k] = log_score(logits[ids[k]], p.is_sigmoid);
  if (p.renormalize) state = softmax_of(scores, p.top_k);
  sweep(0, p.top_k, [&](int64_t k, auto n) {
    store(weights + k, Math::exp(load(scores + k, n) - state.origin()) * state.normalizer(), n);
  });
  for (int k = 0; k < p.top_k; ++k) weights[k] *= p.scale_of<T>(ids[k]);
}

}  // namespace

void topk_cpu(const TopkParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    parallel_for(launch, p.num_tokens, int64_t{p.num_experts} * 4,
                 [&](int64_t token) { route_token<type_of<decltype(type)>>(p, token); });
  });
}

}  // namespace opforge::OPFORGE_ISA
