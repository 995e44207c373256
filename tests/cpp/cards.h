// Cards that the tests describe to the tuning rules. The figures of the last two are from public
// reports, which give no size for the L2.
#pragma once

#include "opforge/runtime.h"

namespace opforge {

inline constexpr DeviceInfo kH100{"H100", Tier::sm90, {}, 132, 32, 227 << 10, 50 << 20, true};
inline constexpr DeviceInfo kL4{"L4", Tier::sm80, {}, 58, 32, 99 << 10, 48 << 20, false};
inline constexpr DeviceInfo kBiV100{"BI-V100", Tier::simt, {}, 16, 64, 128 << 10, 0, false};
inline constexpr DeviceInfo kC500{"C500", Tier::simt, {}, 104, 64, 64 << 10, 0, false};

}  // namespace opforge
