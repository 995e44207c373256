// The little that host code needs of the GPU runtime. Defined by the simt tier, or by no_gpu.cc.
#pragma once

#include <cstddef>

#include "opforge/runtime.h"

namespace opforge::gpu {

int count();
DeviceInfo describe(int index);

/// Makes `index` the current device, and returns the one that was.
int exchange_device(int index);

/// Waits for `stream` and copies to the host. Returns false, having done neither, during capture.
bool read_back(void* host, const void* device, size_t bytes, void* stream);

/// Keeps later kernels from starting, even under PDL, until the earlier ones have finished.
void fence(void* stream);

/// Keeps `device` current for a scope, if it is a GPU.
class Guard {
 public:
  explicit Guard(Device device) {
    if (device.type == DeviceType::cpu) return;
    const int previous = exchange_device(device.index);
    if (previous != device.index) restore_ = previous;
  }
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard() {
    try {
      if (restore_ >= 0) exchange_device(restore_);
    } catch (const DeviceError&) {  // The runtime reports it again at its next call.
    }
  }

 private:
  int restore_ = -1;
};

}  // namespace opforge::gpu
