// All that differs between GPU vendors and generations in the simt tier. Each helper has a portable
// form, or compiles to nothing.
#pragma once

#include <cuda_runtime.h>

#include "core/number.h"
#include "opforge/runtime.h"

// A vendor's compiler may define its macro for device code alone, so the build names the vendor
// too.
#if defined(__ILUVATAR__) || defined(OPFORGE_COREX)
#define OPFORGE_NVIDIA 0
#define OPFORGE_WARP_SIZE 64
#define OPFORGE_EVERY_LANE 0xffffffffu
#elif defined(__MACA_ARCH__) || defined(OPFORGE_MACA)
#define OPFORGE_NVIDIA 0
#define OPFORGE_WARP_SIZE 64
#define OPFORGE_EVERY_LANE 0xffffffffffffffffull
#else
#if defined(__NVCC__)
#define OPFORGE_NVIDIA 1
#else
#define OPFORGE_NVIDIA 0
#endif
#define OPFORGE_WARP_SIZE 32
#define OPFORGE_EVERY_LANE 0xffffffffu
#endif

#if OPFORGE_NVIDIA
#define OPFORGE_GRID_CONSTANT __grid_constant__
#else
#define OPFORGE_GRID_CONSTANT
#endif

// The compute capability that device code is being compiled for, if NVIDIA's. Others' numbers
// say nothing about their instructions.
#if OPFORGE_NVIDIA && defined(__CUDA_ARCH__)
#define OPFORGE_SM __CUDA_ARCH__
#else
#define OPFORGE_SM 0
#endif

#define OPFORGE_DEVICE __device__ __forceinline__

namespace opforge::simt {

inline constexpr bool kIsNvidia = OPFORGE_NVIDIA;
inline constexpr int kWarpSize = OPFORGE_WARP_SIZE;

/// One bit per lane.
using LaneMask = std::conditional_t<kWarpSize == 64, uint64_t, uint32_t>;

/// The mask that shuffles take, which need not have a bit per lane.
inline constexpr auto kAllLanes = OPFORGE_EVERY_LANE;

/// The shared memory that the launch asked for, aligned to 16 bytes.
template <class T>
OPFORGE_DEVICE T* dynamic_shared() {
#if defined(OPFORGE_SIMT_ON_HOST)
  return static_cast<T*>(host_simt::dynamic_shared);
#else
  extern __shared__ uint4 dynamic_words[];
  return reinterpret_cast<T*>(dynamic_words);
#endif
}

template <class T>
OPFORGE_DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

template <class T>
OPFORGE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
OPFORGE_DEVICE T shuffle_up(T value, int distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}

OPFORGE_DEVICE LaneMask ballot(bool vote) {
  if (sizeof(kAllLanes) == sizeof(LaneMask)) return __ballot_sync(kAllLanes, vote);
  // Where masks are narrower than a warp, the built-in's result may be too.
  const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize;
  uint32_t half = uint32_t{vote} << lane % 32;
  for (int d = 16; d > 0; d /= 2) half |= shuffle_xor(half, d);
  return static_cast<LaneMask>(uint64_t{shuffle(half, kWarpSize - 1)} << 32 | shuffle(half, 0));
}

OPFORGE_DEVICE int count_lanes(LaneMask lanes) { return __popcll(lanes); }
OPFORGE_DEVICE int first_lane(LaneMask lanes) { return __ffsll(lanes) - 1; }

OPFORGE_DEVICE uint32_t warp_max(uint32_t value) {
#if OPFORGE_SM >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int d = kWarpSize / 2; d > 0; d /= 2) value = greatest(value, shuffle_xor(value, d));
  return value;
#endif
}

OPFORGE_DEVICE int warp_sum(int value) {
#if OPFORGE_SM >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int d = kWarpSize / 2; d > 0; d /= 2) value += shuffle_xor(value, d);
  return value;
#endif
}

/// __syncthreads() for warps that reach it at different places in the code.
OPFORGE_DEVICE void meet_at_barrier() {
#if OPFORGE_SM
  __barrier_sync(0);
#else
  __syncthreads();
#endif
}

/// The two halves of pdl_wait_and_launch(), for a kernel that must publish something in between.
OPFORGE_DEVICE void pdl_wait() {
#if OPFORGE_SM >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

OPFORGE_DEVICE void pdl_launch_dependents() {
#if OPFORGE_SM >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// With programmatic dependent launch (PDL) a kernel starts while its predecessor on the stream
/// still runs. Every kernel waits before it touches global memory. This one then lets its dependent
/// launch, which therefore finds all but this kernel finished. Only the kernels of one operator may
/// rely on that.
OPFORGE_DEVICE void pdl_wait_and_launch() {
  pdl_wait();
  pdl_launch_dependents();
}

/// A kernel that leaves the memory idle may let its dependents start first, to load constant
/// weights meanwhile. They then find nothing finished before their own wait.
OPFORGE_DEVICE void pdl_wait_and_launch(bool triggers_first) {
  if (triggers_first) pdl_launch_dependents();
  pdl_wait_and_launch();
}

/// For a kernel that reads, before its wait, what it knows to be finished: the L1 may still hold
/// those lines as earlier kernels saw them.
OPFORGE_DEVICE void forget_cached_lines() { __threadfence(); }

/// Starts bringing a line into the L2. Unlike a load, this is safe before pdl_wait_and_launch().
OPFORGE_DEVICE void prefetch_line([[maybe_unused]] const void* address) {
#if OPFORGE_SM >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/// Starts bringing a multiple of 16 bytes into the L2. Unlike a load, this is safe before
/// pdl_wait_and_launch(), which is its purpose; so it does nothing without PDL.
OPFORGE_DEVICE void prefetch_early([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if OPFORGE_SM >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/// Subnormal results may be flushed to zero.
OPFORGE_DEVICE float fast_exp2(float x) {
#if OPFORGE_SM
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

/// Within one rounding. Subnormal values may be flushed to zero.
OPFORGE_DEVICE float fast_reciprocal(float x) {
#if OPFORGE_SM
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return 1 / x;
#endif
}

template <class T>
OPFORGE_DEVICE float as_float(T value) {
#if OPFORGE_SM
  if constexpr (std::is_same_v<T, Half>) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
  }
#endif
  return to_float(value);
}

/// Two 16-bit values in one word, `low` first in memory.
template <class T>
OPFORGE_DEVICE uint32_t convert_pair(float low, float high) {
  static_assert(sizeof(T) == 2);
#if OPFORGE_SM >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return float_to_bits<T, uint32_t>(low) | float_to_bits<T, uint32_t>(high) << 16;
#endif
}

/// Two e4m3 values, `low` first in memory.
OPFORGE_DEVICE uint16_t convert_fp8_pair(float low, float high) {
#if OPFORGE_SM >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return from_float<Fp8>(low).bits | from_float<Fp8>(high).bits << 8;
#endif
}

template <class T>
OPFORGE_DEVICE T round_to(float value) {
  if constexpr (sizeof(T) == 2) {
    return T{static_cast<uint16_t>(convert_pair<T>(value, 0))};
  } else {
    return from_float<T>(value);
  }
}

/// The shape of a launch.
struct Grid {
  int64_t ctas;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster = 1;
};

#if OPFORGE_NVIDIA
/// A kernel's dynamic shared memory is limited at first to 48 KiB less its static memory. All host
/// threads share the limit, so it is raised once, to all that the device has.
template <class Params>
cudaError_t opt_in(void (*kernel)(Params), const Grid& grid, int64_t device_shared_bytes) {
  cudaError_t status = cudaSuccess;
  if (grid.shared_bytes > 0) {
    cudaFuncAttributes code;
    status = cudaFuncGetAttributes(&code, kernel);
    if (status == cudaSuccess &&
        static_cast<int>(grid.shared_bytes) > code.maxDynamicSharedSizeBytes) {
      status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(device_shared_bytes - code.sharedSizeBytes));
    }
  }
  if (status != cudaSuccess || grid.cluster <= 8) return status;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}
#endif

template <class Params>
cudaError_t start_kernel(void (*kernel)(Params), const Grid& grid, cudaStream_t stream,
                         [[maybe_unused]] const DeviceInfo& device, const Params& params) {
  const dim3 ctas(static_cast<unsigned>(grid.ctas));
#if OPFORGE_NVIDIA
  if (const cudaError_t status = opt_in(kernel, grid, device.shared_bytes)) return status;
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{ctas, grid.threads, grid.shared_bytes, stream, attributes, 0};
  if (device.dependent_launch) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  return cudaLaunchKernelEx(&config, kernel, params);
#elif defined(OPFORGE_SIMT_ON_HOST)
  (void)stream;
  return host_simt::launch([&] { kernel(params); }, ctas, grid.threads, grid.shared_bytes);
#else
  kernel<<<ctas, grid.threads, grid.shared_bytes, stream>>>(params);
  return cudaGetLastError();
#endif
}

}  // namespace opforge::simt
