// Repacks a checkpoint's MXFP4 or NVFP4 tensors into the layout that formats/traits.h describes.
#pragma once

#include "core/kernel.h"
#include "ops/gemm/formats/weights.h"
#include "ops/gemm/quantize/nibbles.h"

namespace opforge {

struct PackFp4Params {
  int64_t n, runs;  ///< A run is 32 weights of a row, and the unit of work.
  Matrices data, scale, codes, scales;
  const float* global_scale;  ///< Null for MXFP4.
  int64_t global_stride;

  OPFORGE_INLINE void pack_run(int64_t row, int64_t run) const {
    const uint32_t signs = global_scale ? pack_nvfp4_scales(row, run) : 0;
    if (!global_scale) pack_mxfp4_scale(row, run);
    for (int i = 0; i < 4; ++i) {
      const uint8_t* from = codes.row<uint8_t>(0, row) + 16 * run + 4 * i;
      uint32_t word = 0;
      for (int j = 0; j < 4; ++j) word |= uint32_t{from[j]} << 8 * j;
      const bool is_negated = (signs & 0x80u << i / 2 * 8) != 0;
      reinterpret_cast<uint32_t*>(data.row<char>(0, row))[4 * run + i] =
          interleave_nibbles(is_negated ? word ^ 0x88888888u : word);
    }
  }

  OPFORGE_INLINE void pack_mxfp4_scale(int64_t row, int64_t run) const {
    uint8_t* to = scale.row<uint8_t>(0, row);
    to[run] = scales.row<uint8_t>(0, row)[run];
    for (int64_t i = runs; run + 1 == runs && i % 4 != 0; ++i) to[i] = 0;
  }

  /// Returns their signs, which go to the codes.
  OPFORGE_INLINE uint32_t pack_nvfp4_scales(int64_t row, int64_t run) const {
    const uint8_t* from = scales.row<uint8_t>(0, row) + 2 * run;
    const uint32_t both = from[0] | uint32_t{from[1]} << 8;
    auto* first = scale.row<float>(0, row);
    auto* pairs = reinterpret_cast<uint16_t*>(first + 1);
    if (run == 0) *first = global_scale[row * global_stride];
    pairs[run] = static_cast<uint16_t>(both & 0x7f7f);
    if (run + 1 == runs && runs % 2 != 0) pairs[runs] = 0;
    return both & 0x8080;
  }
};

OPFORGE_DECLARE_PORTABLE(pack_fp4, PackFp4Params);

}  // namespace opforge
