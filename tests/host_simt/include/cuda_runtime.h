// As much of CUDA 10.2 as the simt tier may use, for a host compiler. What is missing here is off
// limits there. HOST_SIMT_LANES is the width of a warp.
#pragma once

#include <cmath>
#include <cstring>

#include "cards.h"
#include "scheduler.h"

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static  // One CTA runs at a time.

// clang-format off
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
// clang-format on

using host_simt::blockDim;
using host_simt::blockIdx;
using host_simt::dim3;
using host_simt::gridDim;
using host_simt::threadIdx;

inline void __syncthreads() { host_simt::barrier(); }
inline void __threadfence() {}

#if defined(OPFORGE_MACA)
using HostSimtMask = uint64_t;
#else
using HostSimtMask = uint32_t;
#endif

template <class T>
T __shfl_sync(HostSimtMask mask, T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = host_simt::exchange(bits, mask == ~HostSimtMask{0}).values[lane & (HOST_SIMT_LANES - 1)];
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(HostSimtMask mask, T value, int distance) {
  return __shfl_sync(mask, value, host_simt::lane ^ distance);
}

template <class T>
T __shfl_up_sync(HostSimtMask mask, T value, int distance) {
  return __shfl_sync(mask, value, host_simt::lane - (host_simt::lane < distance ? 0 : distance));
}

inline HostSimtMask __ballot_sync(HostSimtMask mask, bool vote) {
  return static_cast<HostSimtMask>(host_simt::exchange(vote, mask == ~HostSimtMask{0}).votes);
}

inline int atomicAdd(int* to, int value) { return (*to += value) - value; }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffsll(uint64_t x) { return __builtin_ffsll(static_cast<int64_t>(x)); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

// The runtime: one device, whose memory is the host's. An error is its own description.
using cudaError_t = const char*;
using cudaStream_t = void*;
inline constexpr cudaError_t cudaSuccess = nullptr;
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaDeviceProp {
  const char* name;
  int major, multiProcessorCount, warpSize, l2CacheSize;
  size_t sharedMemPerBlock, sharedMemPerBlockOptin;
};

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  constexpr opforge::DeviceInfo kCard = opforge::HOST_SIMT_CARD;
  static_assert(kCard.warp_size == HOST_SIMT_LANES);
  *properties = {kCard.name,         8, kCard.num_units, kCard.warp_size, kCard.l2_bytes,
                 kCard.shared_bytes, 0};
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

// clang-format off
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* code, void (*)()) { *code = {}; return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { *count = 1; return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { *device = 0; return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return "there is one device"; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* is) { *is = {}; return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
// clang-format on
