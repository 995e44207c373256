// The causal depthwise convolution, with a thread for each vector of channels and run of tokens. A
// sequence's first kHistory tokens need its old state, so one thread computes them and then writes
// the new state. All later tokens need only x, and are computed in tiles that ignore the sequences'
// bounds.
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/elementwise/activation.h"
#include "ops/gdn/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kTile = 8, kFewStarts = 16;
static_assert(kHistory + kTile >= kLongestRecurrent, "a start and a tile cover a short run");

/// The filter of N channels.
template <class T, int N>
class Filter {
 public:
  OPFORGE_DEVICE Filter(const ConvParams& p, int64_t channel) : p_(p), channel_(channel) {
    bias_ = p.bias.data ? load_floats<N, T>(p.bias, channel) : Vector<float, N>{};
    if (p.taps == kMaxTaps && p.weight.row_stride == kMaxTaps && p.weight.vector >= kMaxTaps) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        taps_[i] = load_floats<kMaxTaps, T>(p.weight, (channel + i) * kMaxTaps);
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t first = (channel + i) * p.weight.row_stride + p.taps - kMaxTaps;
#pragma unroll
      for (int tap = 0; tap < kMaxTaps; ++tap)
        taps_[i][tap] = has(tap) ? p.weight.at<T>(first + tap) : 0;
    }
  }

  /// Writes the result for `token`, the last of the kMaxTaps inputs in `window`.
  OPFORGE_DEVICE void apply(const Vector<T, N>* window, int token, bool is_padding) const {
    Vector<float, N> sums = bias_;
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      if (!has(tap)) continue;
      const Vector<float, N> x = as_float(window[tap]);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += x[i] * taps_[i][tap];
    }
#pragma unroll
    for (int i = 0; i < N && p_.activates; ++i) sums[i] = activate<Activation::silu, Math>(sums[i]);
    store(p_.out.row<T>(token) + channel_, is_padding ? Vector<T, N>{} : round_to<T>(sums));
  }

 private:
  /// A narrow filter lacks the first taps.
  OPFORGE_DEVICE bool has(int tap) const { return tap >= 2 || tap >= kMaxTaps - p_.taps; }

  const ConvParams& p_;
  int64_t channel_;
  Vector<float, kMaxTaps> taps_[N];
  Vector<float, N> bias_;
};

template <class T, int N>
struct Convolve {
  static constexpr int kVector = N;
  ConvParams p;

  /// `row` counts the runs, and then the tiles.
  OPFORGE_DEVICE void operator()(int64_t row, int64_t channel) const {
    const Filter<T, N> filter(p, channel);
    if (row < p.batch.num_runs()) return start(filter, p.batch.run(row), channel);
    const auto index = static_cast<int>(row - p.batch.num_runs());
    int first = index * kTile;
    if (p.only_starts) {
      const Run run = p.batch.run(index);
      if (run.length <= kHistory || run.length > kLongestRecurrent) return;
      first = run.begin + kHistory;
    }
    tile(filter, first, channel);
  }

  OPFORGE_DEVICE void start(const Filter<T, N>& filter, const Run& run, int64_t channel) const {
    if (run.length == 0) return;
    const auto input = [&](int position) {
      if (in_range(position, run.length))
        return load<N>(p.x.row<T>(run.begin + position) + channel);
      Vector<T, N> vec{};
      if (position >= 0 || -position >= p.taps || run.slot < 0 || !p.remembers(run, -position))
        return vec;
      const T* from = p.history<T>(run.slot, run.position + position, channel);
      if (p.state_vector >= N) return load<N>(from);
#pragma unroll
      for (int i = 0; i < N; ++i) vec[i] = from[i * p.channel_stride];
      return vec;
    };
    Vector<T, N> window[2 * kHistory], latest[kHistory];
#pragma unroll
    for (int i = 0; i < 2 * kHistory; ++i) window[i] = input(i - kHistory);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) latest[i] = input(run.length - 1 - i);
    const int kept = run.slot < 0 ? 0 : p.kept_of(run);
    const auto keep = [&](int age, const Vector<T, N>& vec) {
      T* to = p.history<T>(run.slot, p.end_of(run) - age, channel);
      if (p.state_vector >= N) return store(to, vec);
#pragma unroll
      for (int j = 0; j < N; ++j) to[j * p.channel_stride] = vec[j];
    };
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (i < run.length) filter.apply(window + i, run.begin + i, run.slot < 0);
      if (i < kept) keep(i + 1, latest[i]);
    }
    for (int age = kMaxTaps; age <= kept; ++age)
      keep(age, load<N>(p.x.row<T>(run.end() - age) + channel));
  }

  OPFORGE_DEVICE void tile(const Filter<T, N>& filter, int first, int64_t channel) const {
    const int last = p.batch.num_tokens - 1;
    Vector<T, N> window[kHistory + kTile];
#pragma unroll
    for (int i = 0; i < kHistory + kTile; ++i) {
      window[i] = load<N>(p.x.row<T>(least(greatest(first + i - kHistory, 0), last)) + channel);
    }
    uint32_t wanted = 0, padding = 0;  // A bit per token.
    for (int index = p.batch.find(first); index < p.batch.num_runs(); ++index) {
      const Run run = p.batch.run(index);
      const auto before = [&](int token) {
        return (1u << least(greatest(token - first, 0), kTile)) - 1;
      };
      const uint32_t tokens = before(run.end()) & ~before(run.begin + kHistory);
      wanted |= tokens;
      if (run.slot < 0) padding |= tokens;
      if (run.end() >= first + kTile) break;
    }
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      if (wanted >> i & 1) filter.apply(window + i, first + i, padding >> i & 1);
    }
  }
};

}  // namespace

void conv_simt(const ConvParams& p, const Launch& launch) {
  const bool has_tiles = p.batch.cu_seqlens.present || p.batch.run_length > kHistory;
  const int tiles = p.only_starts ? p.batch.num_runs()
                    : has_tiles   ? ceil_div(p.batch.num_tokens, kTile)
                                  : 0;
  // A few starts take as long as fetching their code, and the narrowest variant has the least.
  const bool are_few = p.only_starts && p.batch.num_runs() <= kFewStarts;
  map_float_vectors<Convolve>(launch, p.batch.num_runs() + tiles, p.channels,
                              are_few ? 1 : common_vector(p.channels, p.out, p.x, p.bias), p);
}

}  // namespace opforge
