#pragma once

#include <limits>

#include "arch/simt/vendor.cuh"
#include "core/kernel.h"

namespace opforge::simt {

/// Throws DeviceError unless `status` is success.
void check(cudaError_t status, const char* doing);

/// The parameters of a kernel that calls pdl_wait_and_launch(triggers_first).
template <class Params>
struct WithTrigger : Params {
  bool triggers_first;
};

template <class Params>
WithTrigger<Params> with_trigger(const Params& params, const Launch& launch) {
  return {params, launch.constant_weights};
}

/// Starts a kernel that takes one struct and calls pdl_wait().
template <class Params>
void launch_grid(void (*kernel)(Params), const Grid& grid, const Launch& launch,
                 const Params& params) {
  if (grid.ctas == 0) return;
  if (grid.ctas > std::numeric_limits<int32_t>::max()) {
    throw DeviceError("the problem needs more than 2^31 thread blocks");
  }
  check(start_kernel(kernel, grid, static_cast<cudaStream_t>(launch.stream), launch.device, params),
        "launching a kernel");
}

}  // namespace opforge::simt
