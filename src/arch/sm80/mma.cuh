// The instructions of the sm80 tier.
#pragma once

#include "arch/simt/vendor.cuh"

namespace opforge::sm80 {

/// acc[16, 8] += a[16, 16] * b[8, 16]^T. With g = lane / 4 and t = lane % 4, a lane holds the
/// accumulators of rows g and g + 8 at columns 2t and 2t + 1.
template <class T>
OPFORGE_DEVICE void mma(float* acc, uint4 a, uint32_t b0, uint32_t b1) {
#define OPFORGE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    OPFORGE_MMA("f16");
  } else {
    OPFORGE_MMA("bf16");
  }
#undef OPFORGE_MMA
}

template <class T>
OPFORGE_DEVICE void mma(float4& acc, uint4 a, uint32_t b0, uint32_t b1) {
  mma<T>(&acc.x, a, b0, b1);
}

/// Columns 16n to 16n + 15 of some accumulators, rounded to be the `a` of a further MMA.
template <class T, int N>
OPFORGE_DEVICE uint4 as_operand(const float (&acc)[N], int n = 0) {
  const auto pair = [&](int i) {
    return simt::convert_pair<T>(acc[8 * n + i], acc[8 * n + i + 1]);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

/// Of this lane's row h of some accumulators, times `factor`: the eight results from column
/// 8 * (j + lane % 4). The four lanes of a row trade them by a transposition.
template <class T, int N>
OPFORGE_DEVICE uint4 chunk_of_row(const float (&acc)[N], int j, int h, float factor = 1) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* s = &acc[4 * (j + i) + 2 * h];
    pairs[i] = simt::convert_pair<T>(s[0] * factor, s[1] * factor);
  }
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = simt::shuffle_xor(upper ? pairs[i] : pairs[i + bit], bit);
      pairs[i] = upper ? got : pairs[i];
      pairs[i + bit] = upper ? pairs[i + bit] : got;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/// Rows of 64 16-bit values, permuted as TMA's 128-byte swizzle does, so that the same chunk of
/// eight rows spans all banks. Rows of 2 or 4 chunks have the swizzles of 32 and 64 bytes.
template <int kRows, int kChunks = 8>
struct alignas(1024) SwizzledTile {
  static constexpr int kWidth = 8 * kChunks;
  uint4 chunks[kRows][kChunks];

  static OPFORGE_INLINE constexpr int place(int row, int chunk) {
    return chunk ^ (row % 8 / (8 / kChunks));
  }
  OPFORGE_DEVICE uint4* at(int row, int chunk) { return &chunks[row][place(row, chunk)]; }
};

/// dynamic_shared() at a multiple of 1,024 bytes, for kernels without static shared memory.
template <class T>
OPFORGE_DEVICE T* aligned_shared() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return reinterpret_cast<T*>(memory);
}

OPFORGE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
OPFORGE_DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

/// The same, with each matrix transposed.
OPFORGE_DEVICE uint4 load_transposed(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

/// Transposes each of four 8 x 8 matrices. An `a` becomes the `b` of two MMAs that multiply by it.
OPFORGE_DEVICE uint4 transpose_matrices(uint4 m) {
  const auto transpose = [](uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
  };
  return {transpose(m.x), transpose(m.y), transpose(m.z), transpose(m.w)};
}

/// Data that is read once can leave the L2 first, which keeps code and small tensors there.
enum class Reuse : bool { likely, none };

OPFORGE_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Starts copying 4, 8 or 16 bytes to shared memory, or writing zeros there unless `valid`. A miss
/// in the L2 fetches the 64, 128 or 256 bytes around them, which should all be wanted.
template <int kBytes = 16, int kFetched = 128, Reuse kReuse = Reuse::likely>
OPFORGE_DEVICE void copy_async(void* to, const void* from, bool valid) {
#define OPFORGE_COPY(how)                                                                    \
  if constexpr (kReuse == Reuse::none) {                                                     \
    asm volatile("cp.async." how ".L2::cache_hint [%0], [%1], %2, %3, %4;"                   \
                 :                                                                           \
                 : "r"(shared_address(to)), "l"(from), "n"(kBytes), "r"(valid ? kBytes : 0), \
                   "l"(evict_first())                                                        \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("cp.async." how " [%0], [%1], %2, %3;"                                      \
                 :                                                                           \
                 : "r"(shared_address(to)), "l"(from), "n"(kBytes), "r"(valid ? kBytes : 0)  \
                 : "memory");                                                                \
  }
  if constexpr (kBytes == 16 && kFetched == 256) {
    OPFORGE_COPY("cg.shared.global.L2::256B")
  } else if constexpr (kBytes == 16) {
    OPFORGE_COPY("cg.shared.global.L2::128B")
  } else if constexpr (kFetched == 64) {
    OPFORGE_COPY("ca.shared.global")
  } else {
    OPFORGE_COPY("ca.shared.global.L2::128B")
  }
#undef OPFORGE_COPY
}

/// If `wanted`, copy_async() of from[index] in three instructions.
OPFORGE_DEVICE void copy_async_if(bool wanted, uint32_t to, const uint4* from, uint32_t index,
                                  bool valid) {
  asm volatile(
      "{.reg .pred p, q; .reg .u64 a; setp.ne.u32 p, %0, 0; setp.eq.u32 q, %4, 0;"
      "mad.wide.u32 a, %3, 16, %2; @p cp.async.cg.shared.global.L2::128B [%1], [a], 16, q;}" ::"r"(
          int{wanted}),
      "r"(to), "l"(from), "r"(index), "r"(int{valid})
      : "memory");
}

/// If `wanted`, stores a chunk `row` rows down. It takes no branch, which a warp would wait for.
OPFORGE_DEVICE void store_if(bool wanted, void* top, uint32_t row, uint32_t row_bytes,
                             uint4 chunk) {
  asm volatile(
      "{.reg .pred p; .reg .u64 a; setp.ne.u32 p, %0, 0; mad.wide.u32 a, %2, %3, %1;"
      "@p st.global.v4.u32 [a], {%4, %5, %6, %7};}" ::"r"(int{wanted}),
      "l"(top), "r"(row), "r"(row_bytes), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
      : "memory");
}

OPFORGE_DEVICE void store_if(bool wanted, void* top, uint32_t row, uint32_t row_bytes, uint2 half) {
  asm volatile(
      "{.reg .pred p; .reg .u64 a; setp.ne.u32 p, %0, 0; mad.wide.u32 a, %2, %3, %1;"
      "@p st.global.v2.u32 [a], {%4, %5};}" ::"r"(int{wanted}),
      "l"(top), "r"(row), "r"(row_bytes), "r"(half.x), "r"(half.y)
      : "memory");
}

/// The two e4m3 values in the low half of `bytes`, as two T. That is exact.
template <class T>
OPFORGE_DEVICE uint32_t dequantize_fp8_pair(uint32_t bytes) {
#if OPFORGE_SM >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(bytes)));
  if (std::is_same_v<T, Half>) return halves;
  const auto half = [&](int shift) {
    return simt::as_float(Half{static_cast<uint16_t>(halves >> shift)});
  };
  return simt::convert_pair<T>(half(0), half(16));
#else
  return simt::convert_pair<T>(bits_to_float<Fp8, float>(bytes & 0xff),
                               bits_to_float<Fp8, float>(bytes >> 8 & 0xff));
#endif
}

template <class T>
OPFORGE_DEVICE uint4 dequantize_fp8_eight(uint2 bytes) {
  return {dequantize_fp8_pair<T>(bytes.x), dequantize_fp8_pair<T>(bytes.x >> 16),
          dequantize_fp8_pair<T>(bytes.y), dequantize_fp8_pair<T>(bytes.y >> 16)};
}

OPFORGE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
OPFORGE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

OPFORGE_DEVICE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// 16 bytes that are read once, and so kept out of the L1. Any L2 policy is slower than none.
OPFORGE_DEVICE uint4 load_once(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

}  // namespace opforge::sm80
