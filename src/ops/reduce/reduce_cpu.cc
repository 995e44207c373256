#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/reduce/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

template <class T>
float sum_of(const T* x, int64_t count) {
  return reduce_row(x, count, 0.0f, [](Vec a, Vec b) { return a + b; });
}

template <class T>
float max_of(const T* x, int64_t count) {
  // NOLINTNEXTLINE(misc-redundant-expression): b != b is the test for NaN.
  const auto larger = [](Vec a, Vec b) { return b != b ? b : (b > a ? b : a); };
  return reduce_row(x, count, -kInfinity, larger);
}

/// Also leaves the exponentials in `kept`.
template <class T>
Mass measure(const T* x, int64_t count, float* kept) {
  Mass mass{max_of(x, count)};
  transform(kept, 0, count, [=, origin = mass.origin()](int64_t i, auto n) {
    prefetch_ahead(x + count + i, 0);  // Most often the next segment.
    return Math::exp(load(x + i, n) - origin);
  });
  mass.sum = sum_of(kept, count);
  return mass;
}

Mass merge(const Mass* masses, int64_t count) {
  Mass total;
  for (int64_t i = 0; i < count; ++i) total.max = greatest(total.max, masses[i].max);
  for (int64_t i = 0; i < count; ++i) {
    total.sum += masses[i].sum * Math::exp(masses[i].max - total.origin());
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
    const Mass mass = merge(p.masses + s.row(segment) * s.per_row, s.per_row);
    return transform(out, 0, count,
                     [=, origin = mass.origin(), scale = mass.normalizer()](int64_t i, auto n) {
                       return Math::exp(load(x + i, n) - origin) * scale;
                     });
  }
  alignas(Vec) float kept[kCpuSegment];
  const Mass mass = measure(x, count, kept);
  if (p.pass == SoftmaxParams::Pass::measure) {
    p.masses[segment] = mass;
  } else {
    const auto result = [&, scale = mass.normalizer()](int64_t i, auto) {
      return load(kept + i) * scale;
    };
    transform(out, 0, count, result, stores);
  }
}

}  // namespace

void reduce_cpu(const ReduceParams& p, const Launch& launch) {
  const Segments& s = p.segments;
  dispatch_float(p.dtype, [&](auto type) {
    parallel_for(launch, s.count(), s.length, [&](int64_t segment) {
      const auto* x = p.x.row<type_of<decltype(type)>>(s.row(segment)) + s.begin(segment);
      const int64_t count = s.end(segment) - s.begin(segment);
      p.write(segment, p.is_max ? max_of(x, count) : sum_of(x, count));
    });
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
