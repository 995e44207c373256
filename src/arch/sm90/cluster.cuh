#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "arch/simt/launch.cuh"
#include "core/gpu.h"

namespace opforge::sm90 {

/// Every Hopper card, and every MIG slice of one, holds a cluster of this many CTAs.
inline constexpr int kPortableCluster = 8;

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
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           static_cast<int>(grid.shared_bytes)) == cudaSuccess &&
      cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ==
          cudaSuccess &&
      cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) == cudaSuccess;
  if (!is_answered) cudaGetLastError();  // A size that the card lacks may be an error, or zero.
  return known[question] = is_answered && clusters > 0;
}

}  // namespace opforge::sm90
