#include "opforge/context.h"

#include <algorithm>
#include <string>

namespace opforge {

Workspace fixed_workspace(void* data, size_t bytes) {
  return [=](size_t needed) {
    if (needed > bytes) {
      throw InvalidArgument("workspace must hold " + std::to_string(needed) + " bytes, got " +
                            std::to_string(bytes));
    }
    return data;
  };
}

size_t workspace_size(Device device, const std::function<void(const Context&)>& calls) {
  size_t most = 0;
  const Workspace measure = [&](size_t bytes) -> void* {
    most = std::max(most, bytes);
    return nullptr;
  };
  calls(Context{device, nullptr, measure, /*dry_run=*/true});
  return most;
}

}  // namespace opforge
