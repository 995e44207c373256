// Tuning rules of the GEMM family: plain functions of a problem and a device.
#pragma once

#include "ops/gemm/params.h"

namespace opforge {

/// The rows that an average group with any rows has.
int typical_rows(const GemmParams& p);

/// The rows that few groups exceed, if rows fall to groups at random.
int busy_rows(const GemmParams& p);

/// The most groups that can have rows.
int64_t active_groups(const GemmParams& p);

/// 16-bit operands whose rows can be read 16 bytes at a time.
bool suits_tensor_cores(const GemmParams& p);

/// Whether to stream the weights through registers, which spreads few rows over every SM, instead
/// of multiplying tiles in shared memory.
bool prefers_gemv(const GemmParams& p, const DeviceInfo& device);

/// The rows that one CTA of the sm80 streaming kernel takes: 8, 16 or 32.
int gemv_tile_rows(const GemmParams& p);

/// The runs of 16 weight rows that one streaming CTA takes, so as to look up its tile only once.
/// More than one is for groups, with tiles of 8 rows and a k that 256 divides.
int gemv_repeats(const GemmParams& p, const DeviceInfo& device);

/// Whether int4 weights suit the kernel that passes them through a ring, and are enough to pay for
/// its slower start.
bool prefers_int4_gemv(const GemmParams& p, const DeviceInfo& device);

/// The rows that one CTA of that kernel takes: 8 or 16.
int int4_tile_rows(const GemmParams& p);

/// The runs of 16 weight rows that such a CTA takes, and the most warps that share them.
struct Int4Cta {
  int runs, warps;
};

Int4Cta int4_cta(const GemmParams& p, const DeviceInfo& device);

/// What the first streaming CTAs fetch into the L2 while the preceding kernel finishes. A few
/// megabytes hide the first latency; more hold that kernel up.
struct Prefetch {
  int ctas, row_bytes;
};

Prefetch plan_prefetch(const GemmParams& p, const DeviceInfo& device);

}  // namespace opforge
