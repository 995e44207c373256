// Gumbel-max sampling without a sort, by the rule of rule.h. One kernel summarises every segment of
// 256 tokens, with a warp each. Then a CTA of 1,024 threads per row applies the rule, with a radix
// select for top-k, and reads again only those segments that hold a token still in the running.
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/sampling/rank.cuh"
#include "ops/sampling/rule.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kPerLane = kSegment / kWarpSize;

OPFORGE_DEVICE int lane() { return threadIdx.x % kWarpSize; }

/// A lane's tokens of one segment.
struct Tokens {
  int first;
  float logits[kPerLane];

  template <class T>
  OPFORGE_DEVICE Tokens(const T* row, int vocabulary, int segment)
      : first(segment * kSegment + lane()) {
    const T* from = row + first;
    T raw[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      raw[i] = token(i) < vocabulary ? from[i * kWarpSize] : round_to<T>(-kInfinity);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      logits[i] = fminf(fmaxf(as_float(raw[i]), -kInfinity), FLT_MAX);
  }

  OPFORGE_DEVICE int token(int i) const { return first + i * kWarpSize; }
};

/// The leader of a draw so far. Equal scores go to the better token.
struct Leader {
  float score = -kInfinity;
  Rank rank = 0;

  OPFORGE_DEVICE void meet(float other_score, Rank other) {
    if (other_score > score || (other_score == score && other > rank)) *this = {other_score, other};
  }

  OPFORGE_DEVICE Leader of_warp() const {
    const uint32_t best = warp_max(key_of(score));
    return {score_of(best), best_of_warp(key_of(score) == best ? rank : 0)};
  }
};

constexpr int kSummaryThreads = 256;
constexpr int kSummaryWarps = kSummaryThreads / kWarpSize;

template <class T>
__global__ __launch_bounds__(kSummaryThreads) void summarize_kernel(
    const OPFORGE_GRID_CONSTANT SampleParams p) {
  const int ctas_per_row = ceil_div(p.num_segments, kSummaryWarps);
  const int row = blockIdx.x / ctas_per_row;
  const int index = blockIdx.x % ctas_per_row * kSummaryWarps + threadIdx.x / kWarpSize;
  pdl_wait_and_launch();
  if (index >= p.num_segments) return;
  const Tokens tokens(p.logits.row<T>(row), p.vocabulary, index);
  const bool draws = Rule::draws_from_all(p, row);

  int best = 0;
  float logit = tokens.logits[0];
#pragma unroll
  for (int i = 1; i < kPerLane; ++i) {
    if (tokens.logits[i] > logit) logit = tokens.logits[i], best = i;
  }
  const Rank own = rank_of(key_of(logit), tokens.token(best));
  Segment segment{best_of_warp(own)};
  if (!draws) {
    segment.winner = best_of_warp(own == segment.best ? 0 : own);
  } else {
    const Rule rule(p, row);
    const float peak = fmaxf(logit_of(segment.best), -FLT_MAX);
    float lead = -kInfinity;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float log_weight = rule.log_weight(tokens.logits[i], peak);
      const float score = log_weight + rule.noise(tokens.token(i));
      segment.mass += Math::exp(log_weight);
      if (score > lead) lead = score, logit = tokens.logits[i], best = i;
    }
    const Leader leader = Leader{lead, rank_of(key_of(logit), tokens.token(best))}.of_warp();
    segment = {segment.best, leader.rank, leader.score, warp_reduce(segment.mass, Plus{})};
  }
  if (lane() == 0) p.segments[int64_t{row} * p.num_segments + index] = segment;
}

constexpr int kRowThreads = 1024;
constexpr int kMostSorted = 256, kMostListed = 4096;
constexpr int kSpareSegments = 64;  ///< Reading so many more is faster than another digit.
constexpr int kRowWarps = kRowThreads / kWarpSize;

/// Combines `value` over the CTA, given of_warp(value) which does so over a warp.
template <class Value, class OfWarp>
OPFORGE_DEVICE Value over_cta(Value value, OfWarp of_warp) {
  __shared__ Word<sizeof(Value)> partials[kRowWarps];
  value = of_warp(value);
  __syncthreads();
  if (lane() == 0) partials[threadIdx.x / kWarpSize] = bit_cast<Word<sizeof(Value)>>(value);
  __syncthreads();
  return of_warp(lane() < kRowWarps ? bit_cast<Value>(partials[lane()]) : Value{});
}

/// A floor that leaves the best k of the ranks which for_each(floor, f) gives to f, by digits from
/// the top. Past the second digit, it may leave up to `spare` more.
template <class ForEach>
OPFORGE_DEVICE Rank select_best(int k, Rank floor, int spare, ForEach for_each) {
  constexpr int kDigitBits = 10;
  static_assert(1 << kDigitBits == kRowThreads);
  __shared__ int counts[kRowThreads], warp_counts[kRowWarps];
  __shared__ struct {
    int digit, above, count;
  } found;

  Rank prefix = 0;
  for (int top = 64; top > 0; top -= kDigitBits) {
    const int shift = greatest(top - kDigitBits, 0);
    const Rank last = ~Rank{0} >> (64 - top);
    counts[threadIdx.x] = 0;
    __syncthreads();
    for_each(greatest(floor, prefix), [&](Rank rank) {
      if (rank - prefix <= last) atomicAdd(&counts[(rank - prefix) >> shift], 1);
    });
    __syncthreads();

    const int digit = kRowThreads - 1 - threadIdx.x, count = counts[digit];
    int through = warp_scan(count);
    if (lane() == kWarpSize - 1) warp_counts[threadIdx.x / kWarpSize] = through;
    __syncthreads();
    through += warp_sum(lane() < threadIdx.x / kWarpSize ? warp_counts[lane()] : 0);
    const int above = through - count;
    if (above < k && (through >= k || digit == 0)) found = {digit, above, count};
    __syncthreads();
    prefix |= static_cast<Rank>(found.digit) << shift;
    k -= found.above;
    if (found.count <= k + (top < 64 ? spare : 0)) break;
  }
  return greatest(floor, prefix);
}

/// Puts the best first, by the whole CTA.
OPFORGE_DEVICE void sort_ranks(Rank* ranks, int count) {
  const Rank own = threadIdx.x < count ? ranks[threadIdx.x] : 0;
  int place = 0;
  for (int i = 0; i < count && threadIdx.x < count; ++i) place += ranks[i] > own;
  __syncthreads();
  if (threadIdx.x < count) ranks[place] = own;
  __syncthreads();
}

/// What Rule::choose() asks of a row, answered by a whole CTA.
template <class T>
class Row {
 public:
  OPFORGE_DEVICE Row(const SampleParams& p, const Rule& rule)
      : p_(p),
        rule_(rule),
        logits_(p.logits.row<T>(blockIdx.x)),
        segments_(p.segments + int64_t{blockIdx.x} * p.num_segments) {
    Rank best = 0;
    for (int i = threadIdx.x; i < p.num_segments; i += kRowThreads)
      best = greatest(best, segments_[i].best);
    best_ = over_cta(best, [](Rank rank) { return best_of_warp(rank); });
  }

  OPFORGE_DEVICE Rank best() const { return best_; }

  OPFORGE_DEVICE Rank kth(int k, Rank floor) {
    // The best k tokens are no worse than the best k that the summaries name.
    floor = select_best(k, floor, kSpareSegments, [&](Rank from, auto f) {
      for (int i = threadIdx.x; i < p_.num_segments; i += kRowThreads) {
        if (segments_[i].best >= from) f(segments_[i].best);
        if (k > kMostSorted / 2 && segments_[i].winner >= from) f(segments_[i].winner);
      }
    });
    const auto for_each = [&](Rank from, auto f) {
      visit(
          from, [](const Segment&) { return false; },
          [&](float logit, int token) { f(rank_of(key_of(logit), token)); });
    };

    // Usually that leaves few tokens. The list has them in any order, unless they are sorted.
    __shared__ Rank found[kMostListed];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for_each(floor, [&](Rank rank) {
      if (const int place = atomicAdd(&count, 1); place < kMostListed) found[place] = rank;
    });
    __syncthreads();
    if (count > kMostListed) return select_best(k, floor, 0, for_each);
    list_ = found, listed_ = count;
    if (count > kMostSorted) return select_best(k, floor, 0, for_each);
    sort_ranks(found, count);
    return found[least(k, count) - 1];
  }

  /// Sums in fixed point do not depend on their order.
  OPFORGE_DEVICE float mass_of_unsorted(Rank floor) const {
    constexpr float kOne = 0x1p40f;
    unsigned long long sum = 0;
    visit(
        floor, [](const Segment&) { return false; },
        [&](float logit, int) {
          sum += static_cast<unsigned long long>(Math::exp(log_weight(logit)) * kOne);
        });
    const auto of_warp = [](unsigned long long part) {
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        part += shuffle_xor(part, distance);
      return part;
    };
    return static_cast<float>(over_cta(sum, of_warp)) / kOne;
  }

  OPFORGE_DEVICE float mass(Rank floor) const {
    if (listed_ > kMostSorted) return mass_of_unsorted(floor);
    const bool is_summarised = !rule_.has_top_k() && floor == floor_of(-FLT_MAX);
    float sum = 0;
    visit(
        floor,
        [&](const Segment& segment) {
          if (is_summarised) sum += segment.mass * Math::exp(log_weight(logit_of(segment.best)));
          return is_summarised;
        },
        [&](float logit, int) { sum += Math::exp(log_weight(logit)); });
    return over_cta(sum, [](float part) { return warp_reduce(part, Plus{}); });
  }

  OPFORGE_DEVICE Rank draw(Rank floor) const {
    Leader leader;
    visit(
        floor,
        [&](const Segment& segment) {
          const bool stands = !rule_.has_top_k() && segment.winner >= floor;
          if (stands)
            leader.meet(log_weight(logit_of(segment.best)) + segment.score, segment.winner);
          return stands;
        },
        [&](float logit, int token) {
          leader.meet(log_weight(logit) + rule_.noise(token), rank_of(key_of(logit), token));
        });
    return over_cta(leader, [](const Leader& part) { return part.of_warp(); }).rank;
  }

 private:
  OPFORGE_DEVICE float log_weight(float logit) const {
    return rule_.log_weight(logit, logit_of(best_));
  }

  /// Calls f(logit, token) for each token from `floor` up, unless settle(segment) takes its
  /// segment.
  template <class Settle, class F>
  OPFORGE_DEVICE void visit(Rank floor, Settle settle, F f) const {
    if (list_) {
      for (int i = threadIdx.x; i < listed_; i += kRowThreads) {
        if (list_[i] >= floor) f(logit_of(list_[i]), token_of(list_[i]));
      }
      return;
    }
    const float lowest = logit_of(floor);
    const uint32_t last_tied = token_of(floor);
    for (int first = threadIdx.x / kWarpSize; first < p_.num_segments; first += kRowThreads) {
      const int own = first + lane() * kRowWarps;
      const bool is_open =
          own < p_.num_segments && segments_[own].best >= floor && !settle(segments_[own]);
      for (LaneMask open = ballot(is_open); open != 0; open &= open - 1) {
        const Tokens tokens(logits_, p_.vocabulary, first + first_lane(open) * kRowWarps);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          const float logit = tokens.logits[i];
          if (logit > lowest || (logit == lowest && tokens.token(i) <= last_tied))
            f(logit, tokens.token(i));
        }
      }
    }
  }

  const SampleParams& p_;
  const Rule& rule_;
  const T* logits_;
  const Segment* segments_;
  Rank best_;
  const Rank* list_ = nullptr;  ///< If there is one, it has every token in the running.
  int listed_ = 0;
};

template <class T>
__global__ __launch_bounds__(kRowThreads) void choose_kernel(
    const OPFORGE_GRID_CONSTANT SampleParams p) {
  pdl_wait_and_launch();
  const Rule rule(p, blockIdx.x);
  Row<T> row(p, rule);
  const int token = rule.choose(row, row.best());
  if (threadIdx.x == 0) p.out[blockIdx.x] = token;
}

}  // namespace

void sample_simt(const SampleParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    launch_grid(summarize_kernel<T>,
                {p.num_rows * ceil_div(p.num_segments, kSummaryWarps), kSummaryThreads}, launch, p);
    launch_grid(choose_kernel<T>, {p.num_rows, kRowThreads}, launch, p);
  });
}

}  // namespace opforge
