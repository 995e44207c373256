// A vector of floats. Each *_cpu.cc file is compiled once per instruction set, into the namespace
// that OPFORGE_ISA names; this is the only header that knows which.
#pragma once

#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "core/number.h"
#include "core/views.h"

namespace opforge::OPFORGE_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

inline constexpr int kLineBytes = 64;

template <class T>
struct Lanes {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));  // NOLINT(modernize-use-using)
};

using Vec = Lanes<float>::type;
using Bits = Lanes<uint32_t>::type;
using Ints = Lanes<int32_t>::type;
using Shorts = Lanes<uint16_t>::type;

/// A lane count that is known to be kLanes. A partial vector has an int instead.
using Full = std::integral_constant<int, kLanes>;

OPFORGE_INLINE Vec broadcast(float value) { return value - Vec{}; }

OPFORGE_INLINE Bits lane_numbers() {
  Bits lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

template <class V>
OPFORGE_INLINE V load_raw(const void* from) {
  V value;
  memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
OPFORGE_INLINE void store_raw(void* to, V value) {
  memcpy(to, &value, sizeof(V));
}

/// Each byte fills 16 bits, its sign extended.
OPFORGE_INLINE Shorts load_signed_bytes(const void* from) {
#if defined(__AVX512F__)
  return Shorts(_mm256_cvtepi8_epi16(load_raw<__m128i>(from)));
#elif defined(__AVX2__)
  return Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_raw<int64_t>(from))));
#else
  return __builtin_convertvector(load_raw<Lanes<int8_t>::type>(from), Shorts);
#endif
}

template <class T>
OPFORGE_INLINE Vec load(const T* from, Full = {}, float /*fill*/ = 0) {
  if constexpr (std::is_same_v<T, float>) {
    return load_raw<Vec>(from);
  } else if constexpr (std::is_same_v<T, Fp8>) {
    return bits_to_float<T, Vec>(
        __builtin_convertvector(load_raw<Lanes<uint8_t>::type>(from), Bits));
  } else {
    [[maybe_unused]] constexpr bool kHalf = std::is_same_v<T, Half>;
#if defined(__AVX512F__)
    const auto bits = load_raw<__m256i>(from);
    return kHalf ? Vec(_mm512_cvtph_ps(bits)) : Vec(Bits(_mm512_cvtepu16_epi32(bits)) << 16);
#elif defined(__AVX2__)
    const auto bits = load_raw<__m128i>(from);
    return kHalf ? Vec(_mm256_cvtph_ps(bits)) : Vec(Bits(_mm256_cvtepu16_epi32(bits)) << 16);
#else
    return bits_to_float<T, Vec>(__builtin_convertvector(load_raw<Shorts>(from), Bits));
#endif
  }
}

template <class T>
OPFORGE_INLINE void store(T* to, Vec value, Full = {}) {
  if constexpr (std::is_same_v<T, float>) {
    store_raw(to, value);
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, Half>) {
    store_raw(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_raw(to, _mm512_cvtepi32_epi16(__m512i(float_to_bits<T, Bits>(value))));
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, Half>) {
    store_raw(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = __m256i(float_to_bits<T, Bits>(value));
    store_raw(to,
              _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
#endif
  } else {
    using Narrow = typename Lanes<decltype(T::bits)>::type;
    store_raw(to, __builtin_convertvector(float_to_bits<T, Bits>(value), Narrow));
  }
}

/// Reads `count` elements; the other lanes are `fill`.
template <class T>
inline Vec load(const T* from, int count, float fill = 0) {
  T buffer[kLanes];
  store(buffer, broadcast(fill));
  memcpy(buffer, from, count * sizeof(T));
  return load(buffer);
}

template <class T>
inline void store(T* to, Vec value, int count) {
  T buffer[kLanes];
  store(buffer, value);
  memcpy(to, buffer, count * sizeof(T));
}

template <class T, class Count>
OPFORGE_INLINE Vec load(const Coefficients& from, int64_t offset, Count count) {
  return from.is_float ? load(static_cast<const float*>(from.data) + offset, count)
                       : load(static_cast<const T*>(from.data) + offset, count);
}

/// Brings the line `bytes` ahead into the L2. Hardware prefetchers stop at every page's end, and
/// a request for the L1 holds one of its few buffers all the way to memory.
OPFORGE_INLINE void prefetch_ahead(const void* from, int64_t bytes = 4096) {
  __builtin_prefetch(static_cast<const char*>(from) + bytes, 0, 2);
}

/// As load(), for rows that stream from memory.
template <class T, class Count>
OPFORGE_INLINE Vec load_streaming(const T* from, Count count) {
  prefetch_ahead(from);
  return load(from, count);
}

/// Stores that pass the caches by do not read the lines that they overwrite.
enum class Stores : uint8_t { cached, bypassing };

/// Only stores that start at a line can.
OPFORGE_INLINE bool can_bypass(const void* to, Stores stores) {
  return stores == Stores::bypassing && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0;
}

/// `to` is aligned to its vector. The thread must call publish_stores() before others read it.
template <class T>
OPFORGE_INLINE void store_bypassing(T* to, Vec value) {
#if defined(__AVX2__)
  T narrow[kLanes];
  store(narrow, value);
  if constexpr (sizeof(narrow) == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), load_raw<__m128i>(narrow));
  } else if constexpr (sizeof(narrow) == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), load_raw<__m256i>(narrow));
  } else {
#if defined(__AVX512F__)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), load_raw<__m512i>(narrow));
#endif
  }
#else
  store(to, value);
#endif
}

OPFORGE_INLINE void publish_stores() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

/// As memcpy.
inline void move_bytes(void* to, const void* from, int64_t count, Stores stores) {
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
  int64_t done = 0;
  if (can_bypass(to, stores)) {
    for (; done + kLineBytes <= count; done += kLineBytes) {
      prefetch_ahead(in + done);
      for (int64_t i = done; i < done + kLineBytes; i += sizeof(Vec)) {
        store_bypassing(reinterpret_cast<float*>(out + i), load_raw<Vec>(in + i));
      }
    }
  }
  memcpy(out + done, in + done, count - done);
}

/// Calls f(i, count) for each vector of [begin, end). Only the last count can be other than Full.
template <class F>
OPFORGE_INLINE void sweep(int64_t begin, int64_t end, F f) {
  for (; begin + kLanes <= end; begin += kLanes) f(begin, Full{});
  if (begin < end) f(begin, static_cast<int>(end - begin));
}

/// Stores f(i, count) at out + i for each vector of [begin, end). Four are computed before any is
/// stored, which overlaps the latencies of a long formula.
template <class T, class F>
OPFORGE_INLINE void transform(T* out, int64_t begin, int64_t end, F f,
                              Stores stores = Stores::cached) {
  const bool bypasses = can_bypass(out + begin, stores);
  for (; begin + 4 * kLanes <= end; begin += 4 * kLanes) {
    Vec values[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) values[i] = f(begin + i * kLanes, Full{});
    if (bypasses) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) store_bypassing(out + begin + i * kLanes, values[i]);
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        prefetch_ahead(out + begin + i * kLanes, 2048);
        store(out + begin + i * kLanes, values[i]);
      }
    }
  }
  sweep(begin, end, [&](int64_t i, auto n) { store(out + i, f(i, n), n); });
}

/// The larger in each lane. Ignores NaN in `b`.
OPFORGE_INLINE Vec larger(Vec a, Vec b) { return b > a ? b : a; }

/// The same, but NaN if either is.
OPFORGE_INLINE Vec larger_or_nan(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_mask_max_ps(b, _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q), b, a);
#else
  return b != b ? b : larger(a, b);  // NOLINT(misc-redundant-expression): the test for NaN.
#endif
}

/// Each lane of x within [low, high]. NaN stays NaN.
OPFORGE_INLINE Vec clamp(Vec x, float low, float high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(broadcast(high), _mm512_max_ps(broadcast(low), x));
#elif defined(__AVX2__)
  return _mm256_min_ps(broadcast(high), _mm256_max_ps(broadcast(low), x));
#else
  return x < low ? broadcast(low) : (x > high ? broadcast(high) : x);
#endif
}

template <class Pick, int... kLane>
OPFORGE_INLINE Vec shuffle(Vec a, Vec b, Pick pick, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits{static_cast<uint32_t>(pick(kLane))...});
#endif
}

/// Lane i of the result is lane pick(i) of a and b laid end to end.
template <class Pick>
OPFORGE_INLINE Vec shuffle(Vec a, Vec b, Pick pick) {
  return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{});
}

#if defined(__AVX512F__)
/// Lane i of the result is lane indices[i] % 16 of the table. Needs 16 lanes.
OPFORGE_INLINE Vec look_up(Vec table, Bits indices) {
  return _mm512_permutexvar_ps(__m512i(indices), table);
}

/// The same for the 32 halves of the lanes.
OPFORGE_INLINE Bits look_up_halves(Bits table, Bits indices) {
  return Bits(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}
#else
Vec look_up(Vec table, Bits indices);
Bits look_up_halves(Bits table, Bits indices);
#endif

/// Half 0 or 1 of a0 b0 a1 b1 ...
template <int kHalf>
OPFORGE_INLINE Vec interleave(Vec a, Vec b) {
  return shuffle(a, b, [](int i) { return kHalf * kLanes / 2 + i / 2 + i % 2 * kLanes; });
}

/// Combines all lanes with `op`, as a tree.
template <int kDistance = kLanes / 2, class Op>
OPFORGE_INLINE float fold(Vec value, Op op) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    const Vec other = shuffle(value, value, [](int i) { return i ^ kDistance; });
    return fold<kDistance / 2>(op(value, other), op);
  }
}

OPFORGE_INLINE float sum_lanes(Vec value) {
  return fold(value, [](Vec a, Vec b) { return a + b; });
}

/// Reduces a row in four independent chains: `add(chain, vector)` extends one, and `op` joins two.
template <class T, class Op, class Add>
OPFORGE_INLINE float reduce_row(const T* x, int64_t count, float identity, Op op, Add add) {
  Vec chains[4] = {broadcast(identity), broadcast(identity), broadcast(identity),
                   broadcast(identity)};
  int64_t done = 0;
  for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      chains[i] = add(chains[i], load_streaming(x + done + i * kLanes, Full{}));
  }
  sweep(done, count,
        [&](int64_t i, auto n) { chains[0] = add(chains[0], load(x + i, n, identity)); });
  return fold(op(op(chains[0], chains[1]), op(chains[2], chains[3])), op);
}

template <class T, class Op>
OPFORGE_INLINE float reduce_row(const T* x, int64_t count, float identity, Op op) {
  return reduce_row(x, count, identity, op, op);
}

template <class T>
OPFORGE_INLINE float sum_squares(const T* x, int64_t count) {
  return reduce_row(
      x, count, 0, [](Vec a, Vec b) { return a + b; }, [](Vec sum, Vec v) { return sum + v * v; });
}

/// Transposes a square in place. Each step exchanges one bit of the row with that bit of the lane.
template <int kBit = 1>
OPFORGE_INLINE void transpose(Vec (&rows)[kLanes]) {
  if constexpr (kBit < kLanes) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if (row & kBit) continue;
      const Vec a = rows[row];
      const Vec b = rows[row + kBit];
      rows[row] = shuffle(a, b, [](int i) { return i & kBit ? kLanes + i - kBit : i; });
      rows[row + kBit] = shuffle(a, b, [](int i) { return i & kBit ? kLanes + i : i + kBit; });
    }
    transpose<kBit * 2>(rows);
  }
}

/// Lane i of the result is the sum of the lanes of rows[i].
OPFORGE_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  transpose(rows);
#pragma GCC unroll 16
  for (int i = kLanes - 1; i > 0; --i) rows[(i - 1) / 2] += rows[i];
  return rows[0];
}

#if defined(__AVX512F__)
inline constexpr bool kMayHavePairDot = true;
/// Adds to each lane the dot product of a pair of bfloat16 in a and in b. Needs Isa::avx512_bf16.
OPFORGE_INLINE Vec pair_dot(Vec sum, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
inline constexpr bool kMayHavePairDot = false;
Vec pair_dot(Vec sum, Vec a, Vec b);
#endif

}  // namespace opforge::OPFORGE_ISA
