// GEMM for many tokens on NVIDIA cards other than Hopper, after CUTLASS's multistage kernel.
// Quantised weights are dequantised on their way into shared memory.
//
//   Tile      128 tokens by 128 weight rows by 32 of K, a quarter to each warp; mma.sync
//   Pipeline  Four cp.async stages, in 64 KiB
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/formats/dequantize.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kThreads = 128;
constexpr int kWeightRows = 128;
constexpr int kTileK = 32;
constexpr int kStages = 4;
constexpr int kLines = kSm80TileRows + kWeightRows;  ///< Rows of x, then of the weights.

/// Lines of four 16-byte chunks, permuted so that eight lines' same chunk spans all banks.
struct Stage {
  uint4 chunks[kLines][4];

  OPFORGE_DEVICE uint4* at(int line, int chunk) { return &chunks[line][chunk ^ (line / 2 % 4)]; }
};

static_assert(sizeof(Stage) * kStages == kSm80SharedBytes);

/// Brings a thread's eight weights of one line into the stages, step after step.
template <class T, Format kFormat>
struct WeightLoader {
  using Words = Vector<uint32_t, kWordsOfEight<kFormat>>;

  WeightRow row;
  Words words = {};
  ScaleBits scale = {};

  /// Quantised weights wait in registers, and are stored at `previous` when the next are fetched.
  OPFORGE_DEVICE void fetch(const GemmParams& p, int k, uint4* slot, uint4* previous) {
    const bool inside = k < p.k;
    if constexpr (kFormat == Format::plain) {
      copy_async(slot, row.as<T>() + (inside ? k : 0), inside);
    } else {
      *previous = Dequantizer<T, kFormat>(p.weight.decode_scale<kFormat>(scale, k))(words.values);
      words = inside ? row.as<Words>()[k / 8] : Words{};
      scale = inside ? p.weight.load_scale<kFormat>(row, k) : ScaleBits{};
    }
  }
};

template <class T, Format kFormat>
__global__ __launch_bounds__(kThreads, 2) void gemm_kernel(const __grid_constant__ GemmParams p) {
  extern __shared__ Stage stages[];
  const CtaPlace place = place_cta(p, kWeightRows);
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 64 * 64;
  const int warp_line = threadIdx.x / 32 % 2 * 64;
  pdl_wait_and_launch();
  const RowTile tile = p.tile(place.tile);
  if (tile.rows == 0) return;

  // Weight lines come in sixteens: eight first accumulators of pairs, then their eight second
  // accumulators.
  const auto column_of = [&](int line) { return place.column + columns_of(p, line / 16 * 16); };
  const T* rows[4];
  WeightLoader<T, kFormat> weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int line = i * 32 + threadIdx.x / 4;
    rows[i] = input_row<T>(p, tile, line);
    weights[i].row =
        paired_weights<T, kFormat>(p, tile.group, column_of(line) + line % 8, 8, line % 16 >= 8);
  }
  const auto fetch = [&](int step) {
    const int k = step * kTileK + lane % 4 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto slot = [&](int of_step, int first_line) {
        return stages[of_step % kStages].at(first_line + i * 32 + threadIdx.x / 4, lane % 4);
      };
      copy_async(slot(step, 0), rows[i] + (k < p.k ? k : 0), k < p.k);
      weights[i].fetch(p, k, slot(step, kSm80TileRows), slot(step + kStages - 1, kSm80TileRows));
    }
    commit_copies();
  };

  float4 acc[4][4][2] = {};
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  for (int step = 0; step < ceil_div(p.k, kTileK); ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    Stage& stage = stages[step % kStages];
    uint4 x[2][4], w[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[half][i] = load_matrices(stage.at(warp_row + i * 16 + lane % 16, half * 2 + lane / 16));
        w[half][i] = load_matrices(
            stage.at(kSm80TileRows + warp_line + i * 16 + lane % 16, half * 2 + lane / 16));
      }
    }
    fetch(step + kStages - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma<T>(acc[i][j][0], x[half][i], w[half][j].x, w[half][j].z);
          mma<T>(acc[i][j][1], x[half][i], w[half][j].y, w[half][j].w);
        }
      }
    }
  }
  await_copies<0>();
  __syncthreads();

  // Through shared memory, so that one short loop writes consecutive columns.
  auto* pairs = reinterpret_cast<float2(*)[kWeightRows / 2]>(stages);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 first = acc[i][j][0], second = acc[i][j][1];
      const int row = warp_row + i * 16 + lane / 4;
      const int pair = (warp_line / 2 + j * 8 + lane % 4 * 2) ^ (row % 2 * 8);
      *reinterpret_cast<float4*>(&pairs[row][pair]) = {first.x, second.x, first.y, second.y};
      *reinterpret_cast<float4*>(&pairs[row + 8][pair]) = {first.z, second.z, first.w, second.w};
    }
  }
  __syncthreads();
  const int pair = threadIdx.x % 64;
#pragma unroll 4
  for (int row = threadIdx.x / 64; row < tile.rows; row += kThreads / 64) {
    const float2 sum = pairs[row][pair ^ (row % 2 * 8)];
    write_pair(p, tile.group, output_row<T>(p, tile, row), column_of(pair * 2) + pair % 8, 8, sum.x,
               sum.y);
  }
}

}  // namespace

void gemm_sm80(const GemmParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    Formats::dispatch(p.weight.format, [&](auto format) {
      launch_grid(gemm_kernel<type_of<decltype(type)>, format>,
                  {count_ctas(p, kWeightRows), kThreads, kSm80SharedBytes}, launch, p);
    });
  });
}

}  // namespace opforge
