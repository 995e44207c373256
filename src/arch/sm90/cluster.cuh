#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <map>
#include <mutex>
#include <tuple>

#include "arch/simt/launch.cuh"
#include "arch/sm80/mma.cuh"
#include "core/gpu.h"

namespace opforge::sm90 {

/// Every Hopper card, and every MIG slice of one, holds a cluster of this many CTAs.
inline constexpr int kPortableCluster = 8;

/// Stores to `to` in CTA `owner` of the cluster, and counts the bytes at that CTA's `barrier`.
template <class Floats>
OPFORGE_DEVICE void send(Floats* to, int owner, Floats value, uint64_t* barrier) {
  const uint32_t address = cute::set_block_rank(sm80::shared_address(to), owner),
                 counter = cute::set_block_rank(sm80::shared_address(barrier), owner);
#define OPFORGE_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (std::is_same_v<Floats, float>) {
    asm volatile(OPFORGE_SEND ".f32 [%0], %2, [%1];" ::"r"(address), "r"(counter), "f"(value)
                 : "memory");
  } else if constexpr (std::is_same_v<Floats, float2>) {
    asm volatile(OPFORGE_SEND ".v2.f32 [%0], {%2, %3}, [%1];" ::"r"(address), "r"(counter),
                 "f"(value.x), "f"(value.y)
                 : "memory");
  } else {
    asm volatile(OPFORGE_SEND ".v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(address), "r"(counter),
                 "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
                 : "memory");
  }
#undef OPFORGE_SEND
}

/// Whether GPU `index` can hold one cluster of `grid`, whose shared memory is the kernel's only
/// size.
template <class Params>
bool holds_cluster(void (*kernel)(Params), const simt::Grid& grid, int index) {
  if (grid.cluster <= kPortableCluster) return true;
  static std::mutex mutex;
  static std::map<std::tuple<decltype(kernel), int, int>, bool> known;
  const std::lock_guard<std::mutex> lock(mutex);
  const std::tuple question{kernel, grid.cluster, index};
  if (const auto answer = known.find(question); answer != known.end()) return answer->second;

  const gpu::Guard guard({DeviceType::cuda, index});
  const auto ctas = static_cast<unsigned>(grid.cluster);
  cudaLaunchAttribute size{};
  size.id = cudaLaunchAttributeClusterDimension;
  size.val.clusterDim = {ctas, 1, 1};
  const cudaLaunchConfig_t config{dim3(ctas), grid.threads, grid.shared_bytes, nullptr, &size, 1};
  int clusters = 0;
  const bool is_answered =
      simt::opt_in(kernel, grid, gpu::describe(index).shared_bytes) == cudaSuccess &&
      cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) == cudaSuccess;
  if (!is_answered) cudaGetLastError();  // A size that the card lacks may be an error, or zero.
  return known[question] = is_answered && clusters > 0;
}

}  // namespace opforge::sm90
