// Loops over threads. No result depends on how the work is divided.
#pragma once

#include "arch/cpu/vec.h"
#include "core/kernel.h"

namespace opforge::OPFORGE_ISA {

/// Waking a thread pays from about this many elements.
inline constexpr int64_t kGrain = 16384;

inline int threads_for(const Launch& launch, int64_t count, int64_t cost) {
  const int64_t useful = least(count, count * cost / kGrain);
  return static_cast<int>(greatest<int64_t>(least<int64_t>(launch.device.num_units, useful), 1));
}

/// Calls f(i) for i in [0, count), where each call handles about `cost` elements.
template <class F>
void parallel_for(const Launch& launch, int64_t count, int64_t cost, F f) {
  const int threads = threads_for(launch, count, cost);
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) f(i);
    return publish_stores();
  }
#pragma omp parallel num_threads(threads) firstprivate(f)
  {
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < count; ++i) f(i);
    publish_stores();
  }
}

/// For an output that is written once, by a call that moves `bytes` in all. Where that is more than
/// the threads' share of a server's last cache, the output would not stay there anyway.
inline Stores stores_for(const Launch& launch, int64_t bytes) {
  constexpr int64_t kCachedPerThread = 4 << 20;
  return bytes >= kCachedPerThread * launch.device.num_units ? Stores::bypassing : Stores::cached;
}

/// As parallel_for, for a few long calls of unequal cost.
template <class F>
void parallel_tasks(const Launch& launch, int64_t count, int64_t cost, F f) {
  [[maybe_unused]] const int threads = threads_for(launch, count, cost);
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (threads > 1)
  for (int64_t i = 0; i < count; ++i) f(i);
}

/// Calls f(row, begin, end) over a matrix, with long rows in several parts.
template <class F>
void parallel_spans(const Launch& launch, int64_t num_rows, int64_t width, F f) {
  const int64_t parts = ceil_div(width, kGrain);
  parallel_for(launch, num_rows * parts, least(width, kGrain), [=](int64_t i) {
    const int64_t row = parts == 1 ? i : quotient(i, parts);
    const int64_t begin = (i - row * parts) * kGrain;
    f(row, begin, least(begin + kGrain, width));
  });
}

}  // namespace opforge::OPFORGE_ISA
