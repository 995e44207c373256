// Runs a GPU kernel on the host: one CTA at a time, with a fibre for each thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace host_simt {

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

// Of the thread that is running.
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
inline int lane;
inline void* dynamic_shared;

/// What the lanes of a warp last offered each other. A lane that has left offers every bit set.
struct Exchange {
  uint64_t values[HOST_SIMT_LANES];
  uint64_t votes;  ///< A bit for each lane that offered anything but zero.
};

/// Waits for the rest of the warp.
const Exchange& exchange(uint64_t value, bool names_every_lane);

/// Waits for the rest of the CTA.
void barrier();

/// Returns what went wrong, or null.
const char* launch(const std::function<void()>& kernel, dim3 blocks, dim3 threads,
                   size_t shared_bytes);

}  // namespace host_simt
