#pragma once

#include "ops/feed_forward/params.h"

namespace opforge::feed_forward {

/// Sizes the shared memory, the loads in flight and the prefetch. Returns whether a ring fits.
bool plan_ring(Params& p, const DeviceInfo& device);

/// Over the separate operators.
bool prefers_persistent(const Params& p);

}  // namespace opforge::feed_forward
