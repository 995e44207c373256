// The CPU's stand-in for a CUDA graph.
#pragma once

#include <cstddef>
#include <vector>

#include "core/kernel.h"

namespace opforge {

/// The CPU kernels that a thread ran while it recorded, to be run again on the same memory without
/// any check or plan. The tensors must outlive it; the workspaces are its own.
class Tape {
 public:
  /// The calling thread's, or null.
  static Tape*& recording();

  void add(ErasedKernel kernel, const void* params, size_t size, const Launch& launch);
  /// For one operator. Its kernels are done with it before the next one's run.
  void* workspace(size_t bytes);
  void replay() const;

 private:
  using Bytes = std::vector<std::max_align_t>;

  struct Step {
    ErasedKernel kernel;
    size_t first;  ///< Of its parameters.
    Launch launch;
  };

  std::vector<Step> steps_;
  Bytes params_;
  std::vector<Bytes> workspaces_;  ///< Each larger than the one before.
};

}  // namespace opforge
