// The causal depthwise convolution, with a vector across channels.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/elementwise/activation.h"
#include "ops/gdn/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr int kSpan = 512;  ///< The channels of one task.

template <class T, int kTaps>
void convolve_span(const ConvParams& p, int64_t first, int count) {
  float taps[kTaps][kSpan] = {};
  float bias[kSpan] = {};
  for (int i = 0; i < count; ++i) {
    for (int tap = 0; tap < kTaps; ++tap)
      taps[tap][i] = p.weight.at<T>((first + i) * p.weight.row_stride + tap);
    if (p.bias.data) bias[i] = p.bias.at<T>(first + i);
  }
  for (int index = 0; index < p.batch.num_runs(); ++index) {
    const Run run = p.batch.run(index);
    for (int token = run.begin; token < run.end() && run.slot < 0; ++token) {
      memset(p.out.row<T>(token) + first, 0, count * sizeof(T));
    }
    if (run.slot < 0 || run.length == 0) continue;

    T old[kTaps - 1][kSpan];
    for (int age = 1; age < kTaps; ++age) {
      const T* from = p.history<T>(run.slot, run.position - age, first);
      for (int i = 0; i < count; ++i)
        old[age - 1][i] = p.remembers(run, age) ? from[i * p.channel_stride] : T{};
    }
    const auto input = [&](int position) -> const T* {
      return position < 0 ? old[-position - 1] : p.x.row<T>(run.begin + position) + first;
    };
    for (int position = 0; position < run.length; ++position) {
      const T* window[kTaps];
      for (int tap = 0; tap < kTaps; ++tap) window[tap] = input(position + tap + 1 - kTaps);
      const T* ahead = input(least(position + 2, run.length - 1));
      transform(p.out.row<T>(run.begin + position) + first, 0, count, [&](int64_t i, auto n) {
        __builtin_prefetch(ahead + i);
        Vec sum = load(bias + i);
        for (int tap = 0; tap < kTaps; ++tap) sum += load(window[tap] + i, n) * load(taps[tap] + i);
        return p.activates ? activate<Activation::silu, Math>(sum) : sum;
      });
    }
    for (int age = 1; age <= p.kept_of(run); ++age) {
      const T* from = input(run.length - age);
      T* to = p.history<T>(run.slot, p.end_of(run) - age, first);
      for (int i = 0; i < count; ++i) to[i * p.channel_stride] = from[i];
    }
  }
}

}  // namespace

void conv_cpu(const ConvParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    dispatch_value<2, 3, 4>(p.taps, [&](auto taps) {
      const int64_t cost = int64_t{p.batch.num_tokens + kMaxTaps} * kSpan;
      parallel_for(launch, ceil_div(p.channels, kSpan), cost, [&](int64_t span) {
        const auto count = static_cast<int>(least<int64_t>(p.channels - span * kSpan, kSpan));
        convolve_span<type_of<decltype(type)>, decltype(taps)::value>(p, span * kSpan, count);
      });
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
