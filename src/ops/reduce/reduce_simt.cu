// Sums, maxima and the online softmax. A thread group takes a row, or a segment of a long one,
// whose partial results a second launch combines.
#include "arch/simt/thread_group.cuh"
#include "ops/reduce/params.h"

namespace opforge {
namespace {

using namespace simt;

struct Sum : Plus {
  static constexpr float kIdentity = 0;
};

struct Max {
  static constexpr float kIdentity = -kInfinity;
  OPFORGE_DEVICE float operator()(float a, float b) const { return a > b || a != a ? a : b; }
};

/// A thread group past the last segment gets an empty span, and still takes part in its warp's
/// shuffles.
template <int N, int kVectors>
OPFORGE_DEVICE Span<N, kVectors> first_span(const Segments& s, int64_t segment) {
  return {s.begin(segment), segment < s.count() ? s.end(segment) : 0};
}

template <class T, int N, int kVectors, class Op>
__global__ __launch_bounds__(kMaxThreadGroup) void reduce_kernel(
    const OPFORGE_GRID_CONSTANT ReduceParams p) {
  const int64_t segment = thread_group_index();
  const T* x = p.x.row<T>(p.segments.row(segment));
  pdl_wait_and_launch();

  float value = Op::kIdentity;
  for (auto span = first_span<N, kVectors>(p.segments, segment); !span.empty();
       span = span.next()) {
    value = Op{}(value, fold(span.read(x, Op::kIdentity), Op::kIdentity, Op{}));
  }
  value = thread_group_reduce(value, Op{}, Op::kIdentity);
  if (threadIdx.x == 0 && segment < p.segments.count()) p.write(segment, value);
}

/// `state` with its maximum raised to at least `max`.
OPFORGE_DEVICE OnlineSoftmax raise(OnlineSoftmax state, float max) {
  OnlineSoftmax raised{fmaxf(state.max, max)};
  raised.sum = state.sum * Math::exp(state.max - raised.origin());
  return raised;
}

template <class Vectors>
OPFORGE_DEVICE OnlineSoftmax absorb(OnlineSoftmax state, const Vectors& vectors) {
  state = raise(state, fold(vectors, -kInfinity, Larger{}));
  const float origin = state.origin();
  state.sum += fold(vectors, 0, [=](float sum, float x) { return sum + Math::exp(x - origin); });
  return state;
}

/// The first span stays in registers; a longer segment is read twice.
template <class T, int N, int kVectors>
__global__ __launch_bounds__(kMaxThreadGroup) void softmax_kernel(
    const OPFORGE_GRID_CONSTANT SoftmaxParams p) {
  using Pass = SoftmaxParams::Pass;
  const int64_t segment = thread_group_index();
  const int64_t row = p.segments.row(segment);
  const T* x = p.x.row<T>(row);
  T* out = p.out.row<T>(row);
  const auto first = first_span<N, kVectors>(p.segments, segment);
  pdl_wait_and_launch();

  auto vectors = first.read(x, -kInfinity);
  OnlineSoftmax state;
  if (p.pass == Pass::write) {
    for (int64_t i = threadIdx.x; i < p.segments.per_row; i += blockDim.x) {
      const OnlineSoftmax part = p.states[row * p.segments.per_row + i];
      state = raise(state, part.max);
      state.sum += raise(part, state.max).sum;
    }
  } else {
    state = absorb(state, vectors);
    for (auto span = first.next(); span.kRepeats && !span.empty(); span = span.next()) {
      state = absorb(state, span.read(x, -kInfinity));
    }
  }
  state = raise(state, thread_group_reduce<0>(state.max, Larger{}, -kInfinity));
  state.sum = thread_group_reduce<1>(state.sum, Plus{}, 0);
  if (p.pass == Pass::measure) {
    if (threadIdx.x == 0) p.states[segment] = state;
    return;
  }

  const float origin = state.origin();
  const float scale = state.normalizer();
  for (auto span = first;;) {
    span.for_each([&](int i, int64_t column) {
      Vector<float, N> values = as_float(vectors[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = Math::exp(values[j] - origin) * scale;
      store_floats(out + column, values);
    });
    span = span.next();
    if (!span.kRepeats || span.empty()) break;
    vectors = span.read(x);
  }
}

}  // namespace

void reduce_simt(const ReduceParams& p, const Launch& launch) {
  const Segments& s = p.segments;
  dispatch_thread_groups(p.dtype, s.count(), s.length, common_vector(s.width, p.x), launch.device,
                         [&](auto type, auto n, auto vectors, const Grid& grid) {
                           using T = type_of<decltype(type)>;
                           launch_grid(p.is_max ? reduce_kernel<T, n, vectors, Max>
                                                : reduce_kernel<T, n, vectors, Sum>,
                                       grid, launch, p);
                         });
}

void softmax_simt(const SoftmaxParams& p, const Launch& launch) {
  const Segments& s = p.segments;
  dispatch_thread_groups(p.dtype, s.count(), s.length, common_vector(s.width, p.x, p.out),
                         launch.device, [&](auto type, auto n, auto vectors, const Grid& grid) {
                           launch_grid(softmax_kernel<type_of<decltype(type)>, n, vectors>, grid,
                                       launch, p);
                         });
}

}  // namespace opforge
