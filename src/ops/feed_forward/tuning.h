#pragma once

#include "ops/feed_forward/params.h"

namespace opforge::feed_forward {

/// Sizes the shared memory, the loads in flight and the prefetch. Returns whether a ring fits.
bool plan_ring(Params& p, const DeviceInfo& device);

}  // namespace opforge::feed_forward
