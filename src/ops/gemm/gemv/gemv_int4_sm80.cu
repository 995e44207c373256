// GEMV for int4 weights in scale groups of 128 or more. As Marlin (Frantar et al., 2024) found,
// dequantising takes most of a warp's time, so all else is kept short: it holds its share of the
// tokens in registers while runs of 16 weight rows pass, and it scales accumulators, not weights.
//
//   Tile      Up to eight runs of 16 weight rows by 8 or 16 tokens; per warp and step, 256 of K;
//             swap-AB mma.sync
//   Pipeline  Three cp.async stages for each warp, with no barrier between warps
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/row_sums.cuh"
#include "ops/gemm/gemv/tuning.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kStages = 3;
constexpr int kChunks = kWarpTileK / 32;  ///< Of 16 bytes, in a warp tile's row.

struct Int4Params : GemmParams {
  int runs;  ///< That a CTA takes in turn.
  bool loads_early;
};

/// A warp tile in shared memory. The padding spreads its rows over the banks.
struct Stage {
  uint4 rows[kWarpTileRows][kChunks + 1];
  uint2 scales[8][2];  ///< Of rows r and r + 8, for each half of the warp tile.
};

static_assert(kMostInt4Warps *
                  (kMostInt4Accumulators * 32 * sizeof(float4) + kStages * sizeof(Stage)) <=
              kInt4SharedBytes);

/// Copies a warp's warp tile of each run in turn.
class Loader {
 public:
  OPFORGE_DEVICE Loader(const GemmParams& p, int group, int column, int k) : p_(p) {
    const auto row = [&](int r, bool second) {
      return paired_weights<char, Format::int4>(p, group, column + r, 8, second);
    };
    weights_ = row(lane_ / kChunks, false).data + k / 2 + lane_ % kChunks * 16;
    scale_ = reinterpret_cast<const uint32_t*>(row(lane_ / 4, lane_ % 2).scales) +
             ((k + lane_ / 2 % 2 * kWarpTileK / 2) >> p.weight.column_shift);
  }

  OPFORGE_DEVICE void load(Stage& stage) {
    const int64_t stride = p_.weight.row_stride;
#pragma unroll
    for (int r = 0; r < kWarpTileRows; r += 32 / kChunks) {
      const char* from = weights_ + (r / 8 * (p_.gated ? p_.n : 8) + r % 8) * stride;
      copy_async<16, 256, Reuse::none>(&stage.rows[r + lane_ / kChunks][lane_ % kChunks], from,
                                       true);
    }
    copy_async<4, 64>(reinterpret_cast<uint32_t*>(stage.scales) + lane_, scale_, true);
    weights_ += columns_of(p_, kWarpTileRows) * stride;
    scale_ += columns_of(p_, kWarpTileRows) * p_.weight.scales.row_stride;
  }

 private:
  const GemmParams& p_;
  const int lane_ = threadIdx.x % 32;
  const char* weights_;
  const uint32_t* scale_;
};

/// A lane has the same eight values of each chunk, of the weights and of its tokens.
template <class T, int kFragments>
OPFORGE_DEVICE void multiply(float4 (&acc)[kFragments], const Weights& weights, const Stage& stage,
                             const uint4 (&tokens)[kFragments][kChunks]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint2 bits = stage.scales[fragment_row()][half];
    const Scale low = weights.decode_scale<Format::int4>({bits.x}),
                high = weights.decode_scale<Format::int4>({bits.y});
    const Codes<T, Format::int4> low_codes(low), high_codes(high);
    float4 parts[kFragments] = {};
    const auto add_chunk = [&](int chunk, uint32_t low_word, uint32_t high_word) {
      const auto operand = [&](int j) -> uint4 {
        return {low_codes.pair(&low_word, j), high_codes.pair(&high_word, j),
                low_codes.pair(&low_word, j + 1), high_codes.pair(&high_word, j + 1)};
      };
      const uint4 first = operand(0), second = operand(2);
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        mma<T>(parts[n], first, tokens[n][chunk].x, tokens[n][chunk].y);
        mma<T>(parts[n], second, tokens[n][chunk].z, tokens[n][chunk].w);
      }
    };
#pragma unroll
    for (int chunk = half * kChunks / 2; chunk < (half + 1) * kChunks / 2; chunk += 2) {
      const uint4 words = load_matrices(&stage.rows[lane % 16][chunk + lane / 16]);
      add_chunk(chunk, words.x, words.y);
      add_chunk(chunk + 1, words.z, words.w);
    }
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      acc[n] = {acc[n].x + parts[n].x * low.factor, acc[n].y + parts[n].y * low.factor,
                acc[n].z + parts[n].z * high.factor, acc[n].w + parts[n].w * high.factor};
    }
  }
}

/// For tiles of 8 * kFragments rows. Shared memory has each thread's accumulators, and then each
/// warp's stages.
template <class T, int kFragments>
__global__ __maxnreg__(kFragments == 1
                           ? 96
                           : 128) void int4_kernel(const __grid_constant__ Int4Params p) {
  const CtaPlace place = place_cta(p, kWarpTileRows * p.runs);
  const RowTile tile = find_tile(p, place.tile);
  if (p.loads_early) pdl_launch_dependents();
  if ((!p.grouped() && !p.loads_early) || tile.rows == 0) pdl_wait_and_launch();
  if (tile.rows == 0) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, stride = blockDim.x / 32 * kWarpTileK;
  const int runs = least(p.runs, (p.n - place.column) >> (p.gated ? 3 : 4));
  float4* kept = dynamic_shared<float4>();
  Stage* stages =
      reinterpret_cast<Stage*>(kept + p.runs * kFragments * blockDim.x) + warp * kStages;

#pragma unroll 1
  for (int k = warp * kWarpTileK; k < p.k; k += stride) {
    Loader loader(p, tile.group, place.column, k);
    const auto load = [&](int run, int stage) {
      if (run < runs) loader.load(stages[stage]);
      commit_copies();
    };
#pragma unroll
    for (int run = 0; run < kStages; ++run) load(run, run);
    pdl_wait_and_launch();  // With awaits_only_x or loads_early, for the first time.
    uint4 tokens[kFragments][kChunks];
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      const T* x = input_row<T>(p, tile, 8 * n + fragment_row()) + k + lane % 4 * 8;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) tokens[n][i] = *reinterpret_cast<const uint4*>(x + 32 * i);
    }
#pragma unroll 1
    for (int run = 0, stage = 0; run < runs; ++run, stage = stage + 1 < kStages ? stage + 1 : 0) {
      float4* own = kept + run * kFragments * blockDim.x + threadIdx.x;
      float4 acc[kFragments];
#pragma unroll
      for (int n = 0; n < kFragments; ++n) acc[n] = k < stride ? float4{} : own[n * blockDim.x];
      await_copies<kStages - 1>();
      __syncwarp();
      multiply<T>(acc, p.weight, stages[stage], tokens);
      __syncwarp();
      load(run + kStages, stage);
#pragma unroll
      for (int n = 0; n < kFragments; ++n) own[n * blockDim.x] = acc[n];
    }
  }
  sum_over_warps(runs * kFragments, [&](int i, float4 total) {
    const int column =
        place.column + i / kFragments * columns_of(p, kWarpTileRows) + fragment_row();
    write_fragment<T>(p, tile, i % kFragments * 8, column, total);
  });
}

}  // namespace

void gemv_int4_sm80(const GemmParams& p, const Launch& launch) {
  const Int4Cta cta = int4_cta(p, launch.device);
  const auto threads = static_cast<unsigned>(32 * cta.warps);
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2>(p.tile_rows / 8, [&](auto fragments) {
      const size_t bytes =
          sizeof(float4) * cta.runs * fragments * threads + sizeof(Stage) * kStages * threads / 32;
      Grid grid{count_ctas(p, kWarpTileRows * cta.runs), dim3(threads), bytes};
      grid.most_shared_bytes = kInt4SharedBytes;
      launch_grid(int4_kernel<type_of<decltype(type)>, fragments>, grid, launch,
                  Int4Params{p, cta.runs, launch.constant_weights && !p.grouped()});
    });
  });
}

}  // namespace opforge
