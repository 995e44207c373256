// Tuning rules of the GEMM family: plain functions of a problem and a device.
#pragma once

#include "ops/gemm/params.h"

namespace opforge {

/// The rows that an average group with any rows has.
int typical_rows(const GemmParams& p);

/// 16-bit operands whose rows can be read 16 bytes at a time.
bool suits_tensor_cores(const GemmParams& p);

/// Whether to stream the weights through registers, which spreads few rows over every
/// multiprocessor, instead of multiplying tiles in shared memory.
bool prefers_streaming(const GemmParams& p, const DeviceInfo& device);

/// The rows that one block of the sm80 streaming kernel takes: 8, 16 or 32.
int stream_tile_rows(const GemmParams& p);

/// The warps that share the length `k` of one block's weight rows, for a grid of `blocks`.
int stream_warps(int64_t blocks, int64_t k, const DeviceInfo& device);

HopperTile choose_hopper_tile(const GemmParams& p, const DeviceInfo& device);

}  // namespace opforge
