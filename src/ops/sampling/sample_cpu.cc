// Gumbel-max sampling without a sort, by the rule of rule.h.
#include <algorithm>
#include <functional>
#include <vector>

#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/sampling/rule.h"

namespace opforge::OPFORGE_ISA {
namespace {

/// What Rule::choose() asks of a row. A segment's summary is its largest logit.
template <class T>
class Row {
 public:
  Row(const SampleParams& p, int64_t row, const Rule& rule)
      : rule_(rule),
        logits_(p.logits.row<T>(row)),
        vocabulary_(p.vocabulary),
        peaks_(p.num_segments) {
    for (int i = 0; i < p.num_segments; ++i) {
      const int count = least(vocabulary_ - i * kSegment, kSegment);
      peaks_[i] = tame(reduce_row(logits_ + int64_t{i} * kSegment, count, -kInfinity, larger));
    }
    const auto peak = std::max_element(peaks_.begin(), peaks_.end());
    auto token = static_cast<int>(peak - peaks_.begin()) * kSegment;
    while (tame(to_float(logits_[token])) != *peak) ++token;
    best_ = rank_of(key_of(*peak), token);
  }

  Rank best() const { return best_; }

  Rank kth(int k, Rank floor) const {
    // The best k tokens lie in the best k segments.
    std::vector<Rank> ranks(peaks_.size());
    std::transform(peaks_.begin(), peaks_.end(), ranks.begin(), floor_of);
    floor = kth_of(ranks, k, floor);
    ranks.clear();
    visit(floor, [&](Vec logits, Bits tokens) {
      for (int i = 0; i < kLanes; ++i) {
        if (logits[i] != -kInfinity) ranks.push_back(rank_of(key_of(logits[i]), tokens[i]));
      }
    });
    return kth_of(ranks, k, floor);
  }

  float mass(Rank floor) const {
    double sum = 0;
    visit(floor, [&](Vec logits, Bits) { sum += sum_lanes(weights(logits)); });
    return static_cast<float>(sum);
  }

  Rank draw(Rank floor) const {
    Rank leader = best_;
    float lead = rule_.noise(token_of(best_));
    float bar = Math::exp(lead);
    visit(floor, [&](Vec logits, Bits tokens) {
      // exp(noise) is below 1 / uniform, which rules out nearly all without a logarithm.
      const auto high_bits = bit_cast<Ints>(rule_.hash(tokens) >> 8);
      const Vec margins =
          weights(logits) * (1.001f * 0x1p24f) - __builtin_convertvector(high_bits, Vec) * bar;
      if (fold(margins, larger) <= 0) return;
      for (int i = 0; i < kLanes; ++i) {
        if (margins[i] <= 0) continue;
        const float score = rule_.log_weight(logits[i], logit_of(best_)) + rule_.noise(tokens[i]);
        const Rank rank = rank_of(key_of(logits[i]), tokens[i]);
        if (score < lead || (score == lead && rank < leader)) continue;
        leader = rank;
        lead = score;
        bar = Math::exp(lead);
      }
    });
    return leader;
  }

 private:
  static Rank kth_of(std::vector<Rank>& ranks, int k, Rank floor) {
    if (ranks.size() < static_cast<size_t>(k)) return floor;
    std::nth_element(ranks.begin(), ranks.begin() + k - 1, ranks.end(), std::greater<>());
    return greatest(floor, ranks[k - 1]);
  }

  Vec weights(Vec logits) const { return Math::exp(rule_.log_weight(logits, logit_of(best_))); }

  /// Calls f(logits, tokens) for each vector that has a token from `floor` up. Others are -inf.
  template <class F>
  void visit(Rank floor, F f) const {
    const float lowest = logit_of(floor);
    const auto last_tied = static_cast<uint32_t>(token_of(floor));
    const Bits lanes = lane_numbers();
    for (int first = 0; first < vocabulary_; first += kSegment) {
      if (peaks_[first / kSegment] < lowest) continue;
      sweep(first, least(first + kSegment, vocabulary_), [&](int64_t i, auto n) {
        const Vec x = clamp(load(logits_ + i, n, -kInfinity), -kInfinity, FLT_MAX);
        const Bits tokens = lanes + static_cast<uint32_t>(i);
        const Vec kept =
            (x > lowest) | ((x == lowest) & (tokens <= last_tied)) ? x : broadcast(-kInfinity);
        if (fold(kept, larger) != -kInfinity) f(kept, tokens);
      });
    }
  }

  const Rule& rule_;
  const T* logits_;
  int vocabulary_;
  std::vector<float> peaks_;
  Rank best_;
};

}  // namespace

void sample_cpu(const SampleParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    parallel_tasks(launch, p.num_rows, p.vocabulary, [&](int64_t index) {
      const Rule rule(p, index);
      const Row<type_of<decltype(type)>> row(p, index, rule);
      p.out[index] = rule.choose(row, row.best());
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
