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

/// A team past the last segment gets an empty span, and still takes part in its warp's shuffles.
template <int N, int kPacks>
OPFORGE_DEVICE Span<N, kPacks> first_span(const Segments& s, int64_t segment) {
  return {s.begin(segment), segment < s.count() ? s.end(segment) : 0};
}

template <class T, int N, int kPacks, class Op>
__global__ __launch_bounds__(kMaxTeam) void reduce_kernel(
    const OPFORGE_GRID_CONSTANT ReduceParams p) {
  const int64_t segment = team_index();
  const T* x = p.x.row<T>(p.segments.row(segment));
  await_predecessor();

  float value = Op::kIdentity;
  for (auto span = first_span<N, kPacks>(p.segments, segment); !span.empty(); span = span.next()) {
    value = Op{}(value, fold(span.read(x, Op::kIdentity), Op::kIdentity, Op{}));
  }
  value = team_reduce(value, Op{}, Op::kIdentity);
  if (threadIdx.x == 0 && segment < p.segments.count()) p.write(segment, value);
}

/// `mass` with its maximum raised to at least `max`.
OPFORGE_DEVICE Mass raise(Mass mass, float max) {
  Mass raised{fmaxf(mass.max, max)};
  raised.sum = mass.sum * Math::exp(mass.max - raised.origin());
  return raised;
}

template <class Packs>
OPFORGE_DEVICE Mass absorb(Mass mass, const Packs& packs) {
  mass = raise(mass, fold(packs, -kInfinity, Larger{}));
  const float origin = mass.origin();
  mass.sum += fold(packs, 0, [=](float sum, float x) { return sum + Math::exp(x - origin); });
  return mass;
}

/// The first span stays in registers; a longer segment is read twice.
template <class T, int N, int kPacks>
__global__ __launch_bounds__(kMaxTeam) void softmax_kernel(
    const OPFORGE_GRID_CONSTANT SoftmaxParams p) {
  using Pass = SoftmaxParams::Pass;
  const int64_t segment = team_index();
  const int64_t row = p.segments.row(segment);
  const T* x = p.x.row<T>(row);
  T* out = p.out.row<T>(row);
  const auto first = first_span<N, kPacks>(p.segments, segment);
  await_predecessor();

  auto packs = first.read(x, -kInfinity);
  Mass mass;
  if (p.pass == Pass::write) {
    for (int64_t i = threadIdx.x; i < p.segments.per_row; i += blockDim.x) {
      const Mass part = p.masses[row * p.segments.per_row + i];
      mass = raise(mass, part.max);
      mass.sum += raise(part, mass.max).sum;
    }
  } else {
    mass = absorb(mass, packs);
    for (auto span = first.next(); span.kRepeats && !span.empty(); span = span.next()) {
      mass = absorb(mass, span.read(x, -kInfinity));
    }
  }
  mass = raise(mass, team_reduce<0>(mass.max, Larger{}, -kInfinity));
  mass.sum = team_reduce<1>(mass.sum, Plus{}, 0);
  if (p.pass == Pass::measure) {
    if (threadIdx.x == 0) p.masses[segment] = mass;
    return;
  }

  const float origin = mass.origin();
  const float scale = mass.normalizer();
  for (auto span = first;;) {
    span.for_each([&](int i, int64_t column) {
      Pack<float, N> values = widen(packs[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = Math::exp(values[j] - origin) * scale;
      store_floats(out + column, values);
    });
    span = span.next();
    if (!span.kRepeats || span.empty()) break;
    packs = span.read(x);
  }
}

}  // namespace

void reduce_simt(const ReduceParams& p, const Launch& launch) {
  const Segments& s = p.segments;
  dispatch_teams(p.dtype, s.count(), s.length, common_vector(s.width, p.x), launch.device,
                 [&](auto type, auto n, auto packs, const Grid& grid) {
                   using T = type_of<decltype(type)>;
                   launch_grid(
                       p.is_max ? reduce_kernel<T, n, packs, Max> : reduce_kernel<T, n, packs, Sum>,
                       grid, launch, p);
                 });
}

void softmax_simt(const SoftmaxParams& p, const Launch& launch) {
  const Segments& s = p.segments;
  dispatch_teams(p.dtype, s.count(), s.length, common_vector(s.width, p.x, p.out), launch.device,
                 [&](auto type, auto n, auto packs, const Grid& grid) {
                   launch_grid(softmax_kernel<type_of<decltype(type)>, n, packs>, grid, launch, p);
                 });
}

}  // namespace opforge
