#pragma once

#include <cstddef>
#include <functional>

#include "opforge/tensor.h"

namespace opforge {

/// Supplies scratch memory on the context's device, aligned to 16 bytes or more. An operator calls
/// it at most once, before it writes anything. The memory may hold anything, and must stay valid
/// until the work that the operator put on the stream has finished.
using Workspace = std::function<void*(size_t bytes)>;

/// Where an operator runs. Every tensor of a call must be on `device`.
struct Context {
  Device device;
  void* stream = nullptr;  ///< A cudaStream_t; unused on the CPU.
  Workspace workspace = nullptr;
  bool dry_run = false;  ///< Check the arguments and ask for the workspace, but run nothing.
};

/// A workspace that hands out one buffer, and throws InvalidArgument where it is too small.
OPFORGE_API Workspace fixed_workspace(void* data, size_t bytes);

/// The bytes of workspace that suffice for each operator that `calls` makes with its argument.
OPFORGE_API size_t workspace_size(Device device, const std::function<void(const Context&)>& calls);

}  // namespace opforge
