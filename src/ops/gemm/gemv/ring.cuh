// The mainloop of the persistent GEMV kernels. Each warp streams its own warp tiles through its own
// ring of stages in shared memory, which it fills before the PDL wait. It multiplies them in the
// order of warp_tile.cuh, so that both give the same bits.
#pragma once

#include "ops/gemm/gemv/ring_plan.h"
#include "ops/gemm/gemv/warp_tile.cuh"

namespace opforge::sm80 {

/// Eight weight rows from `low` and eight from `high`, none past `last`, by 256 values from `k`.
struct WeightTile {
  const Weights& weights;
  int group;  ///< Negative for zeros.
  int low, high, last, k;
};

/// What all warps of a persistent CTA share. It takes run blockIdx.x, and every gridDim.x-th on.
template <class T>
class RingCta {
 public:
  OPFORGE_DEVICE explicit RingCta(const RingPlan& plan) : plan_(plan) {}

  OPFORGE_DEVICE T* token(int index) const {
    return reinterpret_cast<T*>(simt::dynamic_shared<char>() + plan_.tokens_offset) +
           index * plan_.token_stride;
  }

  /// The one that this lane multiplies by.
  OPFORGE_DEVICE const T* own_token(int count) const {
    return token(least(fragment_row(), count - 1));
  }

  /// Starts copying `count` rows of `k` values.
  template <class Row>
  OPFORGE_DEVICE void load_tokens(int count, int k, Row row) const {
    for (int index = 0; index < count; ++index) {
      const T* from = row(index);
      for (int i = 8 * threadIdx.x; i < k; i += 8 * blockDim.x)
        copy_async(token(index) + i, from + i, true);
    }
  }

  /// As sum_over_warps(), but with one barrier a run, and the warps adding up in turn.
  template <class F>
  OPFORGE_DEVICE void sum(float4 acc, F done) {
    float4* exchange = simt::dynamic_shared<float4>() + half_ * blockDim.x;
    exchange[threadIdx.x] = acc;
    __syncthreads();
    if (threadIdx.x / 32 == adder_) done(sum_of_warps(exchange));
    half_ ^= 1;
    adder_ = adder_ + 1 < plan_.warps ? adder_ + 1 : 0;
  }

 private:
  const RingPlan& plan_;
  int half_ = 0, adder_ = 0;
};

/// One warp's ring. Of each run it takes every warps-th of the tiles that tile_of(run, index)
/// names.
template <class T, Format kFormat, class TileOf>
class Ring {
  static constexpr int kChunks = kRingRowBytes / 16, kRun = 8 * kPacking<kFormat>;
  static constexpr int kStageK = kChunks * kRun, kParts = kWarpTileK / kStageK;
  static constexpr bool kIsPlain = kFormat == Format::plain;
  static constexpr int kScalesOffset = kWarpTileRows * kChunks;
  static constexpr int kStageChunks = kScalesOffset + (kIsPlain ? 0 : 8);

 public:
  OPFORGE_DEVICE Ring(const RingPlan& plan, int runs, int tiles, TileOf tile_of)
      : plan_(plan),
        runs_(runs),
        tiles_(tiles),
        tile_of_(tile_of),
        stages_(simt::dynamic_shared<uint4>() + plan.stages_offset / 16 +
                threadIdx.x / 32 * plan.stages * kStageChunks) {}

  /// Starts the first loads, as far as they are of runs before `end`.
  OPFORGE_DEVICE void fill(int end) {
#pragma unroll 1
    for (; filled_ < plan_.stages && (run_ < end || end >= runs_); ++filled_) load(filled_);
  }

  /// Whether there is nothing more to ask the memory for.
  OPFORGE_DEVICE bool has_asked_for_all() const { return run_ >= runs_; }

  /// Multiplies the next tile by the 256 values at `x`.
  OPFORGE_DEVICE void multiply(float4& acc, const T* x) {
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      await_oldest();
      __syncwarp();
      multiply_stage(acc, stages_ + oldest_ * kStageChunks, x + part * kStageK);
      __syncwarp();
      load(oldest_);
      oldest_ = oldest_ + 1 < plan_.stages ? oldest_ + 1 : 0;
    }
    if (has_asked_for_all()) simt::pdl_launch_dependents();
  }

 private:
  /// Neighbouring rows, which are read together, lie in different banks.
  static OPFORGE_DEVICE int place(int row, int chunk) {
    return row * kChunks + (chunk ^ row % 2 * 4);
  }

  OPFORGE_DEVICE void load(int stage) {
    if (run_ < runs_) {
      load_part(stages_ + stage * kStageChunks, tile_of_(run_, index_));
      if (++part_ == kParts) part_ = 0, index_ += plan_.warps;
      if (index_ >= tiles_) index_ = threadIdx.x / 32, run_ += gridDim.x;
    }
    commit_copies();
  }

  OPFORGE_DEVICE void load_part(uint4* stage, const WeightTile& tile) const {
    const int lane = threadIdx.x % 32, group = greatest(tile.group, 0),
              k = tile.k + part_ * kStageK;
    const auto row_at = [&](int r) {
      return least((r < 8 ? tile.low : tile.high - 8) + r, tile.last);
    };
    const uint4* first =
        tile.weights.at<T, kFormat>(group, 0).template as<uint4>() + k / kRun + lane % kChunks;
    const uint64_t policy = cache_policy(plan_.evicts_first ? Reuse::none : Reuse::likely);
    const int64_t stride = tile.weights.row_stride / kRun;
#pragma unroll
    for (int i = 0; i < kWarpTileRows; i += 2) {
      const int r = i + lane / kChunks;
      copy_async_under(policy, stage + place(r, lane % kChunks), first + row_at(r) * stride,
                       tile.group >= 0);
    }
    if constexpr (!kIsPlain) {
      const char* scales = tile.weights.at<T, kFormat>(group, row_at(lane / 2)).scales;
      copy_async<4, 64>(reinterpret_cast<float*>(stage + kScalesOffset) + lane,
                        reinterpret_cast<const float*>(scales) + k / kFp8Block + lane % 2, true);
    }
  }

  template <int kStages = 1>
  OPFORGE_DEVICE void await_oldest() const {
    if constexpr (kStages < kMostRingStages) {
      if (plan_.stages > kStages) return await_oldest<kStages + 1>();
    }
    await_copies<kStages - 1>();
  }

  OPFORGE_DEVICE void multiply_stage(float4& acc, const uint4* stage, const T* x) const {
    const int row = fragment_row(), t = threadIdx.x % 4;
#pragma unroll
    for (int step = 0; step < kChunks / 4; ++step) {
      const uint4 runs[2] = {stage[place(row, 4 * step + t)], stage[place(row + 8, 4 * step + t)]};
      const auto eight = [&](int half, int i) {
        if constexpr (kIsPlain) {
          return runs[half];
        } else {
          const auto* scales = reinterpret_cast<const float*>(stage + kScalesOffset);
          const Dequantizer<T, kFormat> dequantize({scales[2 * (row + 8 * half) + step / 2], 0});
          const uint32_t words[4] = {runs[half].x, runs[half].y, runs[half].z, runs[half].w};
          return dequantize(words + i * kWordsOfEight<kFormat>);
        }
      };
#pragma unroll
      for (int i = 0; i < kRun / 8; ++i) {
        multiply_eights<T>(acc, eight(0, i), eight(1, i),
                           *reinterpret_cast<const uint4*>(x + (4 * step + t) * kRun + 8 * i));
      }
    }
  }

  const RingPlan& plan_;
  const int runs_, tiles_;
  const TileOf tile_of_;
  uint4* const stages_;
  int filled_ = 0, oldest_ = 0;
  // The next part to load.
  int run_ = blockIdx.x, index_ = threadIdx.x / 32, part_ = 0;
};

template <class T, Format kFormat, class TileOf>
OPFORGE_DEVICE Ring<T, kFormat, TileOf> make_ring(const RingPlan& plan, int runs, int tiles,
                                                  TileOf tile_of) {
  return {plan, runs, tiles, tile_of};
}

/// Calls f(Type<T>, Constant<format>).
template <class F>
void dispatch_ring(DType dtype, Format format, F f) {
  dispatch_16_bit(dtype, [&](auto type) {
    FormatList<Format::plain, Format::fp8>::dispatch(format, [&](auto known) { f(type, known); });
  });
}

/// With all of an SM's memory shared, so that the next kernel's ring fits beside this one.
template <class Params>
void launch_ring(void (*kernel)(Params), const RingPlan& plan, const Launch& launch,
                 const Params& params) {
  simt::check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
              "asking for shared memory");
  simt::Grid grid{plan.ctas, dim3(32 * plan.warps), static_cast<size_t>(plan.shared_bytes)};
  grid.most_shared_bytes = kMostRingSharedBytes;
  simt::launch_grid(kernel, grid, launch, params);
}

}  // namespace opforge::sm80
