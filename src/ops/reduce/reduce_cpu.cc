// Sums, maxima and softmax, over segments of a fixed length, so that the number of threads changes
// no bit.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/reduce/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

constexpr auto kAdd = [](Vec a, Vec b) { return a + b; };
constexpr auto kLarger = [](Vec a, Vec b) { return larger_or_nan(a, b); };

/// A thread reads this many segments by turns, far apart. The hardware prefetches each, which keeps
/// more lines in flight than one stream has with any help from software.
constexpr int kStreams = 4;

/// A segment on its way to one value, which does not depend on how its steps are grouped.
template <class T, class Op>
struct Stream {
  static constexpr int kStep = 2 * kLanes;

  const T* x;
  int64_t count;
  Vec even, odd;

  void step(int64_t i, Op op) {
    if (sizeof(T) == 2) prefetch_ahead(x + i, 1024);  // It gains nothing in float32.
    even = op(even, load(x + i));
    odd = op(odd, load(x + i + kLanes));
  }

  float finish(int64_t done, float identity, Op op) {
    for (; done + kStep <= count; done += kStep) step(done, op);
    sweep(done, count, [&](int64_t i, auto n) { even = op(even, load(x + i, n, identity)); });
    return fold(op(even, odd), op);
  }
};

template <class T, class Op>
void reduce_segments(const ReduceParams& p, const Launch& launch, float identity, Op op) {
  using S = Stream<T, Op>;
  const Segments& s = p.segments;
  const int64_t spacing = ceil_div(s.count(), kStreams);
  parallel_for(launch, spacing, kStreams * s.length, [&](int64_t first) {
    S streams[kStreams];
    int64_t shortest = s.length, done = 0;
#pragma GCC unroll 4
    for (int i = 0; i < kStreams; ++i) {
      const int64_t at = least(first + i * spacing, s.count() - 1);
      streams[i] = {p.x.row<T>(s.row(at)) + s.begin(at), s.end(at) - s.begin(at),
                    broadcast(identity), broadcast(identity)};
      shortest = least(shortest, streams[i].count);
    }
    for (; done + S::kStep <= shortest; done += S::kStep) {
#pragma GCC unroll 4
      for (S& stream : streams) stream.step(done, op);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kStreams; ++i) {
      const int64_t at = first + i * spacing;
      if (at < s.count()) p.write(at, streams[i].finish(done, identity, op));
    }
  });
}

/// Also leaves the exponentials in `kept`.
template <class T>
OnlineSoftmax measure(const T* x, int64_t count, float* kept) {
  OnlineSoftmax state{reduce_row(x, count, -kInfinity, kLarger)};
  transform(kept, 0, count, [=, origin = state.origin()](int64_t i, auto n) {
    prefetch_ahead(x + count + i, 0);  // Most often the next segment.
    return Math::exp(load(x + i, n) - origin);
  });
  state.sum = reduce_row(kept, count, 0, kAdd);
  return state;
}

OnlineSoftmax merge(const OnlineSoftmax* states, int64_t count) {
  OnlineSoftmax total;
  for (int64_t i = 0; i < count; ++i) total.max = greatest(total.max, states[i].max);
  for (int64_t i = 0; i < count; ++i) {
    total.sum += states[i].sum * Math::exp(states[i].max - total.origin());
  }
  return total;
}

template <class T>
void softmax_segment(const SoftmaxParams& p, int64_t segment, Stores stores) {
  const Segments& s = p.segments;
  const int64_t count = s.end(segment) - s.begin(segment);
  const T* x = p.x.row<T>(s.row(segment)) + s.begin(segment);
  T* out = p.out.row<T>(s.row(segment)) + s.begin(segment);
  if (p.pass == SoftmaxParams::Pass::write) {
    const OnlineSoftmax state = merge(p.states + s.row(segment) * s.per_row, s.per_row);
    return transform(out, 0, count,
                     [=, origin = state.origin(), scale = state.normalizer()](int64_t i, auto n) {
                       return Math::exp(load(x + i, n) - origin) * scale;
                     });
  }
  alignas(Vec) float kept[kFixedSegment];
  const OnlineSoftmax state = measure(x, count, kept);
  if (p.pass == SoftmaxParams::Pass::measure) {
    p.states[segment] = state;
  } else {
    const auto result = [&, scale = state.normalizer()](int64_t i, auto) {
      return load(kept + i) * scale;
    };
    transform(out, 0, count, result, stores);
  }
}

}  // namespace

void reduce_cpu(const ReduceParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    if (p.is_max) return reduce_segments<T>(p, launch, -kInfinity, kLarger);
    reduce_segments<T>(p, launch, 0, kAdd);
  });
}

void softmax_cpu(const SoftmaxParams& p, const Launch& launch) {
  const int64_t bytes = 2 * p.segments.count() * p.segments.length * size_of(p.dtype);
  const Stores stores = p.out.data == p.x.data ? Stores::cached : stores_for(launch, bytes);
  dispatch_float(p.dtype, [&](auto type) {
    parallel_for(launch, p.segments.count(), p.segments.length, [&](int64_t segment) {
      softmax_segment<type_of<decltype(type)>>(p, segment, stores);
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
