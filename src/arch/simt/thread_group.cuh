// Kernels that reduce rows give each row a thread group of blockDim.x threads: part of a warp for
// short rows, with blockDim.y groups in a CTA, or a whole CTA. A group reads a row in *spans* of
// kVectors vectors per thread.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"

namespace opforge::simt {

inline constexpr int kMaxThreadGroup = 512;

// Measured on an H100.
inline constexpr int kFillingVectorsPerSm = 4096;
/// On a card that is so filled: the shortest row for two vectors a thread, and the largest group.
inline constexpr int kLeastPairedRow = 8, kMaxBusyThreadGroup = 256;
inline constexpr int kSharedCtaThreads = 128;  ///< Of a CTA with several groups.

struct ThreadGroups {
  Grid grid;
  int vectors;  ///< Per thread and span: 1, 2 or 4.
};

/// Few rows get as many threads as they can use, for latency. Many rows get more vectors per
/// thread, which keeps more bytes in flight.
inline ThreadGroups plan_thread_groups(int64_t num_rows, int64_t vectors_per_row,
                                       const DeviceInfo& device) {
  // Under batch invariance, rows of a warp or more are summed as in norm_linear's prologue.
  const bool fills_device =
      device.batch_invariant
          ? vectors_per_row < kWarpSize
          : num_rows * vectors_per_row >= int64_t{device.num_units} * kFillingVectorsPerSm;
  int vectors = fills_device && vectors_per_row >= kLeastPairedRow ? 2 : 1;
  while (vectors < 4 &&
         vectors_per_row > vectors * (fills_device ? kMaxBusyThreadGroup : kMaxThreadGroup))
    vectors *= 2;
  const int64_t wanted = least<int64_t>(ceil_div(vectors_per_row, vectors), kMaxThreadGroup);
  if (wanted > kWarpSize) {
    return {{num_rows, dim3(static_cast<unsigned>(round_up(wanted, kWarpSize)))}, vectors};
  }
  const auto size = static_cast<unsigned>(next_power_of_two(wanted));
  const unsigned per_cta = kSharedCtaThreads / size;
  return {{ceil_div(num_rows, per_cta), dim3(size, per_cta)}, vectors};
}

/// Calls f(Type<T>, Constant<N>, Constant<kVectors>, grid) for rows of `width` elements.
template <class F>
void dispatch_thread_groups(DType dtype, int64_t num_rows, int64_t width, int vector,
                            const DeviceInfo& device, F&& f) {
  dispatch_float(dtype, [&](auto type) {
    constexpr int kFull = kFullVector<type_of<decltype(type)>>;
    if (vector < kFull) {
      f(type, Constant<1>{}, Constant<4>{}, plan_thread_groups(num_rows, width, device).grid);
    } else {
      const ThreadGroups groups = plan_thread_groups(num_rows, width / kFull, device);
      dispatch_value<1, 2, 4>(
          groups.vectors, [&](auto vectors) { f(type, Constant<kFull>{}, vectors, groups.grid); });
    }
  });
}

/// The number of this thread's group in the grid.
OPFORGE_DEVICE int64_t thread_group_index() {
  return int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
}

/// Combines `value` over the thread group; all get the result. Each call in a kernel needs its own
/// kSite.
template <int kSite = 0, class Op>
OPFORGE_DEVICE float thread_group_reduce(float value, Op op, float identity) {
  if (blockDim.x <= kWarpSize) return warp_reduce(value, op, blockDim.x);
  __shared__ float partials[kMaxThreadGroup / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_reduce(value, op);
  if (lane == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarpSize ? partials[lane] : identity, op);
}

/// One thread's share of the span that starts at column `begin` of a row that ends at `end`.
template <int N, int kVectors>
struct Span {
  /// plan_thread_groups() gives fewer vectors only to rows that fit in one span.
  static constexpr bool kRepeats = kVectors == 4;

  int64_t begin, end;

  OPFORGE_DEVICE bool empty() const { return begin >= end; }
  OPFORGE_DEVICE Span next() const { return {begin + blockDim.x * (N * kVectors), end}; }

  /// Calls f(i, column) for each of this thread's vectors that lies in the row.
  template <class F>
  OPFORGE_DEVICE void for_each(F f) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int64_t column = begin + (i * blockDim.x + threadIdx.x) * N;
      if (column < end) f(i, column);
    }
  }

  /// Vectors outside the row hold `fill`.
  template <class T>
  OPFORGE_DEVICE Vector<Vector<T, N>, kVectors> read(const T* row, float fill = 0) const {
    Vector<float, N> filler;
#pragma unroll
    for (int j = 0; j < N; ++j) filler[j] = fill;
    Vector<Vector<T, N>, kVectors> vectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = round_to<T>(filler);
    for_each([&](int i, int64_t column) { vectors[i] = load<N>(row + column); });
    return vectors;
  }
};

/// Folds every element of `vectors` into `value` with f(value, element).
template <class T, int N, int kVectors, class F>
OPFORGE_DEVICE float fold(const Vector<Vector<T, N>, kVectors>& vectors, float value, F f) {
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const Vector<float, N> values = as_float(vectors[i]);
#pragma unroll
    for (int j = 0; j < N; ++j) value = f(value, values[j]);
  }
  return value;
}

}  // namespace opforge::simt
