// The one CUB primitive that the simt tier uses. As there, a barrier must come before its storage
// is used again.
#pragma once

#include <cuda_runtime.h>

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int kThreads, BlockScanAlgorithm>
class BlockScan {
 public:
  struct TempStorage {
    T values[kThreads];
  };

  explicit BlockScan(TempStorage& storage) : values_(storage.values) {}

  void ExclusiveSum(T value, T& before, T& total) {
    values_[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int i = 1; i < kThreads; ++i) values_[i] += values_[i - 1];
    }
    __syncthreads();
    before = values_[threadIdx.x] - value;
    total = values_[kThreads - 1];
  }

 private:
  T* values_;
};

}  // namespace cub
