// The GPU runtime of a build without CUDA.
#include "core/gpu.h"

namespace opforge::gpu {
namespace {

[[noreturn]] void unavailable() {
  throw DeviceError(
      "opforge was built without CUDA; rebuild it with nvcc on PATH and OPFORGE_CUDA=ON");
}

}  // namespace

int count() { return 0; }
DeviceInfo describe(int /*index*/) { unavailable(); }
int exchange_device(int /*index*/) { unavailable(); }
void fence(void* /*stream*/) { unavailable(); }
bool read_back(void* /*host*/, const void* /*device*/, size_t /*bytes*/, void* /*stream*/) {
  unavailable();
}

}  // namespace opforge::gpu
