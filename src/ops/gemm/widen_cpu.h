// Quantised weights to floats, in registers.
#pragma once

#include "arch/cpu/vec.h"
#include "ops/gemm/weights.h"

namespace opforge::OPFORGE_ISA {

/// The kLanes weights from `k`, a multiple of that.
template <Format kFormat>
OPFORGE_INLINE Vec widen_vector(const Weights& weights, WeightRow row, int k) {
  const Scale scale = weights.scale_at<kFormat>(row, k);
  if constexpr (kFormat == Format::fp8) {
    // As a float16, an e4m3 value is 256 times too small. Like the GPU, this reads a NaN as 480.
    using Shorts = Lanes<int16_t>::type;
    const Shorts bits =
        __builtin_convertvector(load_raw<Lanes<int8_t>::type>(row.data + k), Shorts);
    Half halves[kLanes];
    store_raw(halves, bit_cast<Lanes<uint16_t>::type>(bits) << 7 & 0xbf80);
    return load(halves) * (scale.factor * 256);
  } else {
    Bits lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = i + (kLanes < 8 ? k % 8 : 0);
    const auto word = [&](int i) {
      return Bits{} + load_raw<uint32_t>(row.data + int64_t{4} * (k / 8 + i));
    };
    const Bits words = kLanes > 8 ? (lanes < 8 ? word(0) : word(1)) : word(0);
    const auto values = bit_cast<Lanes<int32_t>::type>(
        (words >> ((lanes & 1) * 16 + (lanes & 6) * 2) & 15) - scale.zero);
    return __builtin_convertvector(values, Vec) * scale.factor;
  }
}

}  // namespace opforge::OPFORGE_ISA
