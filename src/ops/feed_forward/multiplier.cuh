// A warp that multiplies whole boxes by the tokens, and knows of the steps only what labels say.
#pragma once

#include "ops/feed_forward/schedule.cuh"
#include "ops/gemm/formats/dequantize.cuh"

namespace opforge::feed_forward {

/// For kTiles times 8 tokens.
template <int kTiles>
class Multiplier {
  using Codes = sm80::Codes<BFloat16, Format::fp8>;
  using Sums = float4[kTiles];

 public:
  OPFORGE_DEVICE Multiplier(const KernelParams& p, int index) : p_(p) { at_.stage = index; }

  OPFORGE_DEVICE void run() {
    for (;; at_.advance(p_, kMultipliers)) {
      shared().weights.await_full(at_);
      const Label label = shared().labels[at_.stage];
      if (label.atoms == 0) return;
      shared().products.await_empty(at_);
      Sums sums = {};
      label.is_fp8 ? multiply<Format::fp8>(sums, label) : multiply<Format::plain>(sums, label);
      write(sums, label);
      __syncwarp();
      if (threadIdx.x % 32 == 0) {
        shared().products.fill(at_.stage);
        shared().weights.release_own(at_.stage);
      }
    }
  }

 private:
  static OPFORGE_DEVICE int g() { return threadIdx.x % 32 / 4; }
  static OPFORGE_DEVICE int t() { return threadIdx.x % 4; }

  /// Tokens past the last repeat it. Those that have not chosen an expert read any activations.
  OPFORGE_DEVICE const BFloat16* input_of(const Label& label, int token) const {
    token = least(token, p_.num_tokens - 1);
    const BFloat16* row = Shared::input(p_, token);
    if (label.role != kRoutedDown) return row;
    return row + first_activation(p_, greatest(shared().routes.choice(label.place, token), 0));
  }

  /// As in a GEMV, a lane takes 16 consecutive bytes of weights and the tokens' values for them.
  /// The order of its two chunks keeps both kinds of load free of bank conflicts.
  template <Format kFormat>
  OPFORGE_DEVICE void multiply(Sums& sums, const Label& label) const {
    constexpr int kRuns = kPacking<kFormat>, kEightRows = 8 * kAtomBytes / sizeof(uint4);
    const uint4 *weights[2], *inputs[2][kTiles];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int chunk = 2 * t() + (kRuns > 1 ? i ^ t() / 2 : i);
      weights[i] = Shared::box(at_.stage).atoms[0].at(g(), chunk);
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        inputs[i][n] = reinterpret_cast<const uint4*>(input_of(label, 8 * n + g())) +
                       (8 * label.first_atom + chunk) * kRuns;
      }
    }
    Barrier::wait(&shared().has_input[label.role == kRoutedDown ? kDown : label.role], 0);
#pragma unroll 1
    for (int atom = 0; atom < label.atoms; ++atom) {
      Sums parts[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4* from = weights[i] + atom * 2 * kEightRows;
        const uint4 rows[2] = {from[0], from[kEightRows]};
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const uint4 low = eight<kFormat>(rows[0], run), high = eight<kFormat>(rows[1], run);
#pragma unroll
          for (int n = 0; n < kTiles; ++n) {
            const uint4 x = inputs[i][n][8 * kRuns * atom + run];
            sm80::mma<BFloat16>(parts[0][n], {low.x, high.x, low.y, high.y}, x.x, x.y);
            sm80::mma<BFloat16>(parts[kTiles == 1][n], {low.z, high.z, low.w, high.w}, x.z, x.w);
          }
        }
      }
      const float low = kRuns > 1 ? scale(label, g(), atom) : 1;
      const float high = kRuns > 1 ? scale(label, g() + 8, atom) : 1;
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
#pragma unroll
        for (int i = 0; i <= (kTiles == 1); ++i) {
          const float4 part = parts[i][n];
          sums[n] = {sums[n].x + part.x * low, sums[n].y + part.y * low, sums[n].z + part.z * high,
                     sums[n].w + part.w * high};
        }
      }
    }
  }

  template <Format kFormat>
  static OPFORGE_DEVICE uint4 eight(uint4 chunk, int run) {
    if (kFormat == Format::plain) return chunk;
    const Codes codes({});
    const uint32_t words[2] = {run ? chunk.z : chunk.x, run ? chunk.w : chunk.y};
    return {codes.pair(words, 0), codes.pair(words, 1), codes.pair(words, 2), codes.pair(words, 3)};
  }

  /// An FP8 atom has one for each row, which so multiplies its sum. That is 2^120 too small until
  /// then, and the tensor cores keep subnormal values.
  OPFORGE_DEVICE float scale(const Label& label, int row, int atom) const {
    const uint32_t* words = Shared::scales(p_, at_.stage, row);
    const uint32_t bits =
        label.has_wide_scales ? words[atom] : reinterpret_cast<const uint16_t*>(words)[atom] << 16;
    return __uint_as_float(bits) * Codes::kFactor;
  }

  OPFORGE_DEVICE void write(const Sums& sums, const Label& label) const {
    const auto write_token = [&](int token, float low, float high) {
      if (token >= p_.num_tokens) return;
      const bool counts =
          label.role != kRoutedDown || shared().routes.choice(label.place, token) >= 0;
      float* to = Shared::products_in(p_, at_.stage) + token * kUnitRows + g();
      to[0] = counts ? low : 0;
      to[8] = counts ? high : 0;
    };
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      write_token(8 * n + 2 * t(), sums[n].x, sums[n].z);
      write_token(8 * n + 2 * t() + 1, sums[n].y, sums[n].w);
    }
  }

  const KernelParams& p_;
  Cursor at_;
};

}  // namespace opforge::feed_forward
