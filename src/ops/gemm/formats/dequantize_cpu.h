// Quantised weights to floats, in registers.
#pragma once

#include "arch/cpu/words.h"
#include "ops/gemm/formats/weights.h"

namespace opforge::OPFORGE_ISA {

/// Made for weight `first` of a row, it dequantises any that share that one's scale: a call gives
/// the kLanes weights from `k`, a multiple of that.
template <Format kFormat>
class Dequantizer;

template <>
class Dequantizer<Format::fp8> {
 public:
  /// As a float16, an e4m3 value is 256 times too small. Like the GPU, this reads a NaN as 480.
  OPFORGE_INLINE Dequantizer(const Weights& weights, WeightRow row, int first)
      : data_(row.data),
        factor_(broadcast(weights.scale_at<Format::fp8>(row, first).factor * 256)) {}

  OPFORGE_INLINE Vec operator()(int k) const {
    Half halves[kLanes];
    store_raw(halves, load_signed_bytes(data_ + k) << 7 & 0xbf80);
    return load(halves) * factor_;
  }

  /// Vector `v`, inside which a row of `k` weights ends.
  static OPFORGE_INLINE Vec last(const Weights& weights, WeightRow row, int v, int k) {
    return Words<Fp8, false>::read(row.as<Fp8>(), v, k) *
           weights.scale_at<Format::fp8>(row, v * kLanes).factor;
  }

 private:
  const char* data_;
  Vec factor_;
};

/// The 4-bit codes of kLanes weights from `k`, under other bits.
OPFORGE_INLINE Bits load_nibbles(const char* row, int k) {
  const Bits lanes = lane_numbers() + (kLanes < 8 ? k % 8 : 0);
  const auto word = [at = row + (k >> 3) * 4](int i) {
    return Bits{} + load_raw<uint32_t>(at + 4 * i);
  };
  const Bits words = kLanes > 8 ? (lanes < 8 ? word(0) : word(1)) : word(0);
  return words >> ((lanes & 1) * 16 + (lanes & 6) * 2);
}

template <>
class Dequantizer<Format::int4> {
 public:
  OPFORGE_INLINE Dequantizer(const Weights& weights, WeightRow row, int first) : data_(row.data) {
    const Scale scale = weights.scale_at<Format::int4>(row, first);
    factor_ = broadcast(scale.factor);
    offset_ = broadcast(-static_cast<float>(scale.zero)) * factor_;
  }

  OPFORGE_INLINE Vec operator()(int k) const { return of_lowest(load_nibbles(data_, k)); }

  /// The weights whose codes are the lowest four bits of each lane.
  OPFORGE_INLINE Vec of_lowest(Bits codes) const {
    if constexpr (kLanes == 16) {
      return look_up(decode(lane_numbers()), codes);
    } else {
      return decode(codes & 15);
    }
  }

 private:
  /// Exact, since a factor has four bits to spare.
  OPFORGE_INLINE Vec decode(Bits codes) const {
    return __builtin_convertvector(bit_cast<Ints>(codes), Vec) * factor_ + offset_;
  }

  const char* data_;
  Vec factor_, offset_;
};

template <>
class Dequantizer<Format::fp4> {
 public:
  OPFORGE_INLINE Dequantizer(const Weights& weights, WeightRow row, int first) : data_(row.data) {
    const ScaleBits loaded = weights.load_scale<Format::fp4>(row, first);
    for (int half = 0; half < 2; ++half)
      factors_[half] = weights.decode_scale<Format::fp4>(loaded, 16 * half).factor;
  }

  OPFORGE_INLINE Vec operator()(int k) const {
    const Bits codes = load_nibbles(data_, k);
    const float factor = (k & 16) != 0 ? factors_[1] : factors_[0];
    if constexpr (kLanes == 16) {
      return look_up(decode(lane_numbers()), codes) * factor;
    } else {
      return decode(codes) * factor;
    }
  }

 private:
  static OPFORGE_INLINE Vec decode(Bits codes) {
    const Bits size = codes & 7;
    return bit_cast<Vec>((size < 2 ? -size & 0x3f000000 : (size << 22) + 0x3f000000) | (codes & 8)
                                                                                           << 28);
  }

  const char* data_;
  float factors_[2];
};

}  // namespace opforge::OPFORGE_ISA
