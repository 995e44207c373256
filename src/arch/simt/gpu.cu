#include "core/gpu.h"

#include <map>
#include <mutex>
#include <string>

#include "arch/simt/launch.cuh"

namespace opforge {

void simt::check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

namespace gpu {
namespace {

using simt::check;

__global__ void probe() {}
__global__ void do_nothing(int) {}

struct Description {
  std::string name;
  DeviceInfo info;
};

Description query(int index) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, index), "describing the device");
  if (properties.warpSize != simt::kWarpSize) {
    throw DeviceError("this build is for warps of " + std::to_string(simt::kWarpSize) +
                      " lanes, but the device has " + std::to_string(properties.warpSize));
  }
  DeviceInfo info;
  info.tier = Tier::simt;
  info.num_units = properties.multiProcessorCount;
  info.warp_size = properties.warpSize;
  info.shared_bytes = static_cast<int64_t>(
      greatest(properties.sharedMemPerBlockOptin, properties.sharedMemPerBlock));
  info.l2_bytes = properties.l2CacheSize;
  if (simt::kIsNvidia) {
    // What counts is the code that this device loads: a new card running older code must not
    // launch dependently, since that code has no instruction to wait with.
    const Guard guard({DeviceType::cuda, index});
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe),
          "loading kernels built for " OPFORGE_CUDA_ARCHITECTURES);
    if (OPFORGE_HAS_SM80 && code.ptxVersion >= 80) info.tier = Tier::sm80;
    if (OPFORGE_HAS_SM90 && properties.major == 9) info.tier = Tier::sm90;
    info.dependent_launch = code.ptxVersion >= 90;
  }
  return {properties.name, info};
}

}  // namespace

int count() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices;
  cudaGetLastError();
  return 0;
}

DeviceInfo describe(int index) {
  static std::mutex mutex;
  static std::map<int, Description> known;
  const std::lock_guard<std::mutex> lock(mutex);
  auto entry = known.find(index);
  if (entry == known.end()) {
    entry = known.emplace(index, query(index)).first;
    entry->second.info.name = entry->second.name.c_str();
  }
  return entry->second.info;
}

int exchange_device(int index) {
  int previous = 0;
  check(cudaGetDevice(&previous), "reading the current device");
  if (previous != index) check(cudaSetDevice(index), "selecting the device");
  return previous;
}

void fence(void* stream) { simt::launch_grid(do_nothing, {1, 1}, {DeviceInfo{}, stream}, 0); }

bool read_back(void* host, const void* device, size_t bytes, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(queue, &capture), "querying the stream");
  if (capture != cudaStreamCaptureStatusNone) return false;
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue), "reading indices");
  check(cudaStreamSynchronize(queue), "reading indices");
  return true;
}

}  // namespace gpu
}  // namespace opforge
