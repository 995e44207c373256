// Gated DeltaNet's short convolution and SiLU inside the kernel that prepares the chunks, with the
// bits of conv_simt.cu.
#pragma once

#include "arch/simt/math.cuh"
#include "ops/elementwise/activation.h"
#include "ops/gdn/chunk_patches.cuh"

namespace opforge::sm80 {

/// Goes down some channels of a chunk, patch by patch, and loads one ahead.
template <class T>
class PatchFilter {
  using Floats = simt::Vector<float, kPatchChannels>;

 public:
  /// A run's first kHistory results need its old state, so they are in p.out already. They are
  /// loaded in place of the history.
  OPFORGE_DEVICE PatchFilter(const ConvParams& p, Chunk chunk, int channel)
      : chunk_(chunk), x_(p.x, chunk, channel) {
    load(0);
    const PatchRows<T> before = chunk.is_first ? PatchRows<T>(p.out, chunk, channel) : x_;
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      before_[i] = before.load(i - (chunk.is_first ? 0 : kHistory));
    taps_ = simt::load_floats<kPatchChannels * kMaxTaps>(static_cast<const T*>(p.weight.data) +
                                                         channel * kMaxTaps);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) window_[kPatchTokens + i] = floats_in<T>(before_[i]);
  }

  /// The results from row `first`, with zeros past the chunk's end.
  OPFORGE_DEVICE Patch next(int first) {
#pragma unroll
    for (int i = 0; i < kHistory + kPatchTokens; ++i)
      window_[i] = i < kHistory ? window_[kPatchTokens + i] : floats_in<T>(coming_[i - kHistory]);
    load(first + kPatchTokens);
    __syncwarp();  // Keeps those loads ahead of the arithmetic.
    Patch results;
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i) {
      Floats sums{};
#pragma unroll
      for (int j = 0; j < kPatchChannels; ++j) {
#pragma unroll
        for (int tap = 0; tap < kMaxTaps; ++tap)
          sums[j] += window_[i + tap][j] * taps_[j * kMaxTaps + tap];
        sums[j] = activate<Activation::silu, simt::Math>(sums[j]);
      }
      results[i] = bit_cast<uint2>(simt::round_to<T>(sums));
    }
#pragma unroll
    for (int i = 0; i < kHistory && chunk_.is_first && first == 0; ++i) results[i] = before_[i];
    if (first + kPatchTokens <= chunk_.length) return results;
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i)
      results[i] = first + i < chunk_.length ? results[i] : uint2{};
    return results;
  }

 private:
  OPFORGE_DEVICE void load(int first) {
#pragma unroll
    for (int i = 0; i < kPatchTokens; ++i) coming_[i] = x_.load(first + i);
  }

  Chunk chunk_;
  PatchRows<T> x_;
  simt::Vector<float, kPatchChannels * kMaxTaps> taps_;
  Floats window_[kHistory + kPatchTokens];
  uint2 before_[kHistory];
  Patch coming_;
};

}  // namespace opforge::sm80
