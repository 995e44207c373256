// Packs: the few consecutive elements that one thread moves with one instruction.
#pragma once

#include "arch/simt/launch.cuh"
#include "core/dispatch.h"
#include "core/views.h"

namespace opforge::simt {

template <class T, int N>
struct alignas(least<size_t>(N * sizeof(T), kMaxVector)) Pack {
  T values[N];

  OPFORGE_DEVICE T& operator[](int i) { return values[i]; }
  OPFORGE_DEVICE const T& operator[](int i) const { return values[i]; }
};

/// The elements of T in the widest access.
template <class T>
inline constexpr int kFullPack = kMaxVector / sizeof(T);

/// The built-in type that moves `kBytes` at once.
template <size_t kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <int N, class T>
OPFORGE_DEVICE Pack<T, N> load(const T* from) {
  using W = Word<alignof(Pack<T, N>)>;
  Pack<W, sizeof(T) * N / sizeof(W)> words;
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(W); ++i)
    words[i] = reinterpret_cast<const W*>(from)[i];
  return bit_cast<Pack<T, N>>(words);
}

template <class T, int N>
OPFORGE_DEVICE void store(T* to, const Pack<T, N>& pack) {
  using W = Word<alignof(Pack<T, N>)>;
  const auto words = bit_cast<Pack<W, sizeof(T) * N / sizeof(W)>>(pack);
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(W); ++i) reinterpret_cast<W*>(to)[i] = words[i];
}

template <class T, int N>
OPFORGE_DEVICE Pack<float, N> widen(const Pack<T, N>& pack) {
  Pack<float, N> result;
  if constexpr (std::is_same_v<T, BFloat16> && N % 2 == 0) {
    const auto pairs = bit_cast<Pack<uint32_t, N / 2>>(pack);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      result[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = widen(pack[i]);
  }
  return result;
}

template <class T, int N>
OPFORGE_DEVICE Pack<T, N> narrow(const Pack<float, N>& pack) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair<T>(pack[2 * i], pack[2 * i + 1]);
    return bit_cast<Pack<T, N>>(pairs);
  } else if constexpr (sizeof(T) == 1 && N % 2 == 0) {
    Pack<uint16_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_fp8_pair(pack[2 * i], pack[2 * i + 1]);
    return bit_cast<Pack<T, N>>(pairs);
  } else {
    Pack<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = narrow<T>(pack[i]);
    return result;
  }
}

template <int N, class T>
OPFORGE_DEVICE Pack<float, N> load_floats(const T* from) {
  return widen(load<N>(from));
}

template <int N, class T>
OPFORGE_DEVICE Pack<float, N> load_floats(const Coefficients& from, int64_t offset) {
  if (std::is_same_v<T, float> || from.is_float) {
    return load<N>(static_cast<const float*>(from.data) + offset);
  }
  return load_floats<N>(static_cast<const T*>(from.data) + offset);
}

template <class T, int N>
OPFORGE_DEVICE void store_floats(T* to, const Pack<float, N>& pack) {
  store(to, narrow<T>(pack));
}

/// An index before await_predecessor(), to steer a prefetch. It may be stale, but leaves no stale
/// line in the L1.
OPFORGE_DEVICE int32_t peek(const Indices& indices, int64_t row) {
  return static_cast<const volatile int32_t*>(
      indices.data)[row * indices.row_stride * (indices.is_wide ? 2 : 1)];
}

/// The longest vector that suits rows of `width` elements in each of `views`.
template <class... Views>
int common_vector(int64_t width, const Views&... views) {
  int vector = vector_dividing(width);
  ((vector = least(vector, views.vector)), ...);
  return vector;
}

/// Calls f(Constant<N>) with the pack length for T: full, half or 1, as `vector` allows.
template <class T, class F>
void dispatch_pack(int vector, F&& f) {
  dispatch_value<kFullPack<T>, kFullPack<T> / 2, 1>(least(vector, kFullPack<T>), f);
}

template <class Op>
struct Mapped {
  Op op;
  int64_t num_packs, packs_per_row;
};

inline constexpr int kMapThreads = 256;

template <class Op>
__global__ __launch_bounds__(kMapThreads) void map_kernel(
    const OPFORGE_GRID_CONSTANT Mapped<Op> p) {
  const int64_t pack = int64_t{blockIdx.x} * kMapThreads + threadIdx.x;
  const int64_t row = quotient(pack, p.packs_per_row);
  await_predecessor();
  if (pack < p.num_packs) p.op(row, (pack - row * p.packs_per_row) * Op::kPack);
}

/// Runs op(row, column) in one thread for each pack of Op::kPack columns of a matrix.
template <class Op>
void map_packs(const Launch& launch, int64_t num_rows, int64_t width, const Op& op) {
  const int64_t packs_per_row = width / Op::kPack;
  const Mapped<Op> mapped{op, num_rows * packs_per_row, packs_per_row};
  launch_grid(map_kernel<Op>, {ceil_div(mapped.num_packs, kMapThreads), kMapThreads}, launch,
              mapped);
}

/// As map_packs, for Op<T, N>{p} with the T of p.dtype and the pack length that `vector` allows.
template <template <class, int> class Op, class Params>
void map_float_packs(const Launch& launch, int64_t num_rows, int64_t width, int vector,
                     const Params& p) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_pack<T>(
        vector, [&](auto n) { map_packs(launch, num_rows, width, Op<T, decltype(n)::value>{p}); });
  });
}

}  // namespace opforge::simt
