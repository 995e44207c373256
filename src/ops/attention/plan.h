#pragma once

#include "core/call.h"
#include "ops/attention/params.h"

namespace opforge {

/// Chooses kernels from shapes alone, and runs them. Each finds its own sequences on the device.
/// Returns whether they apply p.gate, which is otherwise left to the caller.
bool run_attention(const Call& call, AttentionParams p);

}  // namespace opforge
