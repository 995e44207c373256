// Small helpers shared by host and device code.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__CUDACC__)
#define OPFORGE_INLINE __host__ __device__ __forceinline__
// Before a template whose arguments decide whether it is host or device code.
#define OPFORGE_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define OPFORGE_INLINE inline __attribute__((always_inline))
#define OPFORGE_EITHER_SIDE
#endif

namespace opforge {

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLog2E = 1.44269504f;

/// Lengths and rows stay below this, so that sums of two positions fit in 32 bits.
inline constexpr int kMaxLength = 1 << 30;

template <class A, class B>
OPFORGE_INLINE constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

template <class A, class B>
OPFORGE_INLINE constexpr A round_up(A a, B b) {
  return static_cast<A>(ceil_div(a, b) * b);
}

template <class T>
OPFORGE_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OPFORGE_INLINE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

constexpr int64_t next_power_of_two(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

/// Whether 0 <= index < limit.
OPFORGE_INLINE constexpr bool in_range(int64_t index, int64_t limit) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(limit);
}

/// a / b for operands that are not negative. Both CPUs and GPUs divide 32-bit numbers much faster.
OPFORGE_INLINE int64_t quotient(int64_t a, int64_t b) {
  if (((a | b) >> 32) == 0) return static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
  return a / b;
}

/// An int that divides numbers from 0 to 2^31 - 1 with one multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(static_cast<int32_t>(value)) {
    while ((int64_t{1} << (shift_ - 31)) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((uint64_t{1} << shift_) / greatest<int64_t>(value, 1) + 1);
  }

  OPFORGE_INLINE operator int32_t() const { return value_; }
  OPFORGE_INLINE int32_t divide(int32_t n) const {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(n)} * multiplier_ >> shift_);
  }
  OPFORGE_INLINE int32_t remainder(int32_t n) const { return n - divide(n) * value_; }

 private:
  int32_t value_ = 0;
  uint32_t multiplier_ = 0;
  int shift_ = 31;
};

template <class To, class From>
OPFORGE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace opforge
