// Warpgroup MMAs on operands in shared memory, over CuTe's atoms.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cute/layout.hpp>
// The atoms need the layouts first.
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "arch/sm80/mma.cuh"

namespace opforge::sm90 {

inline constexpr int kWarpgroup = 128;

using sm80::SwizzledTile;

/// For the rows from `row`, a multiple of 8. A transposed operand that is wider than 64 goes on in
/// the tiles that follow this one.
template <int kRows>
OPFORGE_DEVICE uint64_t descriptor(const SwizzledTile<kRows>& tile, int row = 0) {
  constexpr auto kSwizzle = static_cast<uint64_t>(cute::SM90::GMMA::LayoutType::B128);
  constexpr uint64_t kEightRows = 8 * sizeof(tile.chunks[0]) / 16;
  constexpr uint64_t kNextTile = sizeof(tile) / 16;
  return kSwizzle << 62 | kEightRows << 32 | kNextTile << 16 |
         (sm80::shared_address(tile.chunks[row]) & 0x3ffff) >> 4;
}

/// For matrices of 8 x 8 that each lie in one piece, so many runs of 16 bytes apart.
OPFORGE_DEVICE uint64_t unswizzled_descriptor(const uint4* first, uint64_t down, uint64_t across) {
  return down << 32 | across << 16 | (sm80::shared_address(first) & 0x3ffff) >> 4;
}

/// For rows that are stored 16 bytes at a time, one below the other, from the `first` such column.
template <int kColumns, int kRows>
OPFORGE_DEVICE uint64_t unswizzled_descriptor(const uint4 (&columns)[kColumns][kRows], int first) {
  return unswizzled_descriptor(columns[first], 8, kRows);
}

// What to add to a descriptor to move it on.
inline constexpr uint64_t kNext16Columns = 2;
inline constexpr uint64_t kNext16Rows = 128;

/// Adding in 32 bits takes fewer instructions.
OPFORGE_DEVICE uint64_t moved(uint64_t descriptor, uint32_t distance) {
  return descriptor >> 32 << 32 | (static_cast<uint32_t>(descriptor) + distance);
}

template <class T>
using CuteType = std::conditional_t<std::is_same_v<T, Half>, cute::half_t, cute::bfloat16_t>;

template <class T, int kN, bool kTransposedA>
using MmaAtom =
    decltype(cute::SM90::GMMA::ss_op_selector<
             CuteType<T>, CuteType<T>, float, cute::Shape<cute::_64, cute::Int<kN>, cute::_16>,
             kTransposedA ? cute::SM90::GMMA::Major::MN : cute::SM90::GMMA::Major::K>());

template <class Atom, int kSize, int... kIndex>
OPFORGE_DEVICE void issue(float (&acc)[kSize], uint64_t a, uint64_t b, bool accumulate,
                          std::integer_sequence<int, kIndex...>) {
  Atom::fma(a, b, acc[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(accumulate));
}

/// Starts acc[64, kN] (+)= a[64, 16] * b[kN, 16]^T in the first kN / 2 of `acc`. With g = lane / 4
/// and t = lane % 4, acc[4j + 2h + i] is row 16 * warp + 8h + g, column 8j + 2t + i.
template <class T, int kN, bool kTransposedA, int kSize>
OPFORGE_DEVICE void wgmma(float (&acc)[kSize], uint64_t a, uint64_t b, bool accumulate) {
  issue<MmaAtom<T, kN, kTransposedA>>(acc, a, b, accumulate,
                                      std::make_integer_sequence<int, kN / 2>{});
}

template <int kN>
using Fp8MmaAtom =
    decltype(cute::SM90::GMMA::ss_op_selector<cute::float_e4m3_t, cute::float_e4m3_t, float,
                                              cute::Shape<cute::_64, cute::Int<kN>, cute::_32>>());

/// As wgmma(), for a[64, 32] and b[kN, 32] in e4m3. Its accumulators keep only about 14 bits.
template <int kN, int kSize>
OPFORGE_DEVICE void wgmma_fp8(float (&acc)[kSize], uint64_t a, uint64_t b, bool accumulate) {
  issue<Fp8MmaAtom<kN>>(acc, a, b, accumulate, std::make_integer_sequence<int, kN / 2>{});
}

template <class T, int kN, bool kTransposedB>
using RegisterMmaAtom =
    decltype(cute::SM90::GMMA::rs_op_selector<
             CuteType<T>, CuteType<T>, float, cute::Shape<cute::_64, cute::Int<kN>, cute::_16>,
             cute::SM90::GMMA::Major::K,
             kTransposedB ? cute::SM90::GMMA::Major::MN : cute::SM90::GMMA::Major::K>());

template <class Atom, int kSize, int... kIndex>
OPFORGE_DEVICE void issue(float (&acc)[kSize], uint4 a, uint64_t b, bool accumulate,
                          std::integer_sequence<int, kIndex...>) {
  Atom::fma(a.x, a.y, a.z, a.w, b, acc[kIndex]...,
            static_cast<cute::SM90::GMMA::ScaleOut>(accumulate));
}

/// Starts acc[64, n] (+)= a[64, 16] * b[n, 16]^T, or with kTransposedB a * b[16, n]. Each warp
/// holds its rows of `a` as for mma.sync.
template <class T, bool kTransposedB, int kSize>
OPFORGE_DEVICE void wgmma_from_registers(float (&acc)[kSize], uint4 a, uint64_t b,
                                         bool accumulate = true) {
  issue<RegisterMmaAtom<T, 2 * kSize, kTransposedB>>(acc, a, b, accumulate,
                                                     std::make_integer_sequence<int, kSize>{});
}

/// As wgmma(), with `a` in registers.
template <class T, int kN, int kSize>
OPFORGE_DEVICE void wgmma(float (&acc)[kSize], uint4 a, uint64_t b, bool accumulate) {
  issue<RegisterMmaAtom<T, kN, false>>(acc, a, b, accumulate,
                                       std::make_integer_sequence<int, kN / 2>{});
}

/// As wgmma_fp8(), with `a` in registers.
template <int kN, int kSize>
OPFORGE_DEVICE void wgmma_fp8(float (&acc)[kSize], uint4 a, uint64_t b, bool accumulate) {
  using Atom = decltype(cute::SM90::GMMA::rs_op_selector<
                        cute::float_e4m3_t, cute::float_e4m3_t, float,
                        cute::Shape<cute::_64, cute::Int<kN>, cute::_32>>());
  issue<Atom>(acc, a, b, accumulate, std::make_integer_sequence<int, kN / 2>{});
}

/// Keeps the compiler from moving uses of the first `count` accumulators across this point.
template <int kSize>
OPFORGE_DEVICE void pin(float (&acc)[kSize], int count = kSize) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < count) cute::warpgroup_fence_operand(acc[i]);
  }
}

template <int kSize>
OPFORGE_DEVICE void pin(uint4 (&operands)[kSize]) {
#pragma unroll
  for (uint4& a : operands) asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
}

}  // namespace opforge::sm90
