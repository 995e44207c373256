// Vectors: the few consecutive elements that one thread moves with one instruction.
#pragma once

#include "arch/simt/launch.cuh"
#include "core/dispatch.h"
#include "core/views.h"

namespace opforge::simt {

template <class T, int N>
struct alignas(least<size_t>(N * sizeof(T), kMaxVector)) Vector {
  T values[N];

  OPFORGE_DEVICE T& operator[](int i) { return values[i]; }
  OPFORGE_DEVICE const T& operator[](int i) const { return values[i]; }
};

/// The elements of T in the widest access.
template <class T>
inline constexpr int kFullVector = kMaxVector / sizeof(T);

/// The built-in type that moves `kBytes` at once.
template <size_t kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <int N, class T>
OPFORGE_DEVICE Vector<T, N> load(const T* from) {
  using W = Word<alignof(Vector<T, N>)>;
  Vector<W, sizeof(T) * N / sizeof(W)> words;
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(W); ++i)
    words[i] = reinterpret_cast<const W*>(from)[i];
  return bit_cast<Vector<T, N>>(words);
}

/// nvcc often takes the store of a uint2 or a uint4 apart, into one for each member.
template <class W>
OPFORGE_DEVICE void store_word(W* to, W word) {
  if constexpr (sizeof(W) < 8) {
    *to = word;
  } else if constexpr (sizeof(W) == 8) {
    *reinterpret_cast<uint64_t*>(to) = uint64_t{word.y} << 32 | word.x;
  } else {
    const uint64_t low = uint64_t{word.y} << 32 | word.x, high = uint64_t{word.w} << 32 | word.z;
    *reinterpret_cast<__uint128_t*>(to) = __uint128_t{high} << 64 | low;
  }
}

template <class T, int N>
OPFORGE_DEVICE void store(T* to, const Vector<T, N>& vec) {
  using W = Word<alignof(Vector<T, N>)>;
  const auto words = bit_cast<Vector<W, sizeof(T) * N / sizeof(W)>>(vec);
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(W); ++i)
    store_word(reinterpret_cast<W*>(to) + i, words[i]);
}

template <class T, int N>
OPFORGE_DEVICE Vector<float, N> as_float(const Vector<T, N>& vec) {
  Vector<float, N> result;
  if constexpr (std::is_same_v<T, BFloat16> && N % 2 == 0) {
    const auto pairs = bit_cast<Vector<uint32_t, N / 2>>(vec);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      result[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = as_float(vec[i]);
  }
  return result;
}

template <class T, int N>
OPFORGE_DEVICE Vector<T, N> round_to(const Vector<float, N>& vec) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = convert_pair<T>(vec[2 * i], vec[2 * i + 1]);
    return bit_cast<Vector<T, N>>(pairs);
  } else if constexpr (sizeof(T) == 1 && N % 2 == 0) {
    Vector<uint16_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = convert_fp8_pair(vec[2 * i], vec[2 * i + 1]);
    return bit_cast<Vector<T, N>>(pairs);
  } else {
    Vector<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = round_to<T>(vec[i]);
    return result;
  }
}

template <int N, class T>
OPFORGE_DEVICE Vector<float, N> load_floats(const T* from) {
  return as_float(load<N>(from));
}

template <int N, class T>
OPFORGE_DEVICE Vector<float, N> load_floats(const Coefficients& from, int64_t offset) {
  if (std::is_same_v<T, float> || from.is_float) {
    return load<N>(static_cast<const float*>(from.data) + offset);
  }
  return load_floats<N>(static_cast<const T*>(from.data) + offset);
}

template <class T, int N>
OPFORGE_DEVICE void store_floats(T* to, const Vector<float, N>& vec) {
  store(to, round_to<T>(vec));
}

/// An index before pdl_wait_and_launch(), to steer a prefetch. It may be stale, but leaves no stale
/// line in the L1.
OPFORGE_DEVICE int32_t peek(const Indices& indices, int64_t row, int64_t column = 0) {
  const int64_t offset = row * indices.row_stride + column * indices.column_stride;
  return static_cast<const volatile int32_t*>(indices.data)[offset * (indices.is_wide ? 2 : 1)];
}

/// The longest vector that suits rows of `width` elements in each of `views`.
template <class... Views>
int common_vector(int64_t width, const Views&... views) {
  int vector = vector_dividing(width);
  ((vector = least(vector, views.vector)), ...);
  return vector;
}

/// Calls f(Constant<N>) with the vector length for T: full, half or 1, as `vector` allows.
template <class T, class F>
void dispatch_vector(int vector, F&& f) {
  dispatch_value<kFullVector<T>, kFullVector<T> / 2, 1>(least(vector, kFullVector<T>), f);
}

template <class Op>
struct Mapped {
  Op op;
  int64_t num_vectors, vectors_per_row;
};

inline constexpr int kMapThreads = 256;

template <class Op>
__global__ __launch_bounds__(kMapThreads) void map_kernel(
    const OPFORGE_GRID_CONSTANT WithTrigger<Mapped<Op>> p) {
  const int64_t vec = int64_t{blockIdx.x} * kMapThreads + threadIdx.x;
  const int64_t row = quotient(vec, p.vectors_per_row);
  pdl_wait_and_launch(p.triggers_first);
  if (vec < p.num_vectors) p.op(row, (vec - row * p.vectors_per_row) * Op::kVector);
}

/// Runs op(row, column) in one thread for each vector of Op::kVector columns of a matrix.
template <class Op>
void map_vectors(const Launch& launch, int64_t num_rows, int64_t width, const Op& op) {
  const int64_t vectors_per_row = width / Op::kVector;
  const Mapped<Op> mapped{op, num_rows * vectors_per_row, vectors_per_row};
  launch_grid(map_kernel<Op>, {ceil_div(mapped.num_vectors, kMapThreads), kMapThreads}, launch,
              with_trigger(mapped, launch));
}

/// As map_vectors, for Op<T, N>{p} with the T of p.dtype and the vector length that `vector`
/// allows.
template <template <class, int> class Op, class Params>
void map_float_vectors(const Launch& launch, int64_t num_rows, int64_t width, int vector,
                       const Params& p) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_vector<T>(vector, [&](auto n) {
      map_vectors(launch, num_rows, width, Op<T, decltype(n)::value>{p});
    });
  });
}

}  // namespace opforge::simt
