// The product for few tokens and int4 weights in groups of 128 or more. Widening them takes most of
// a warp's time, so all else is kept short: it holds its share of the tokens in registers while
// runs of 16 weight rows pass through a ring of its own, and it scales sums instead of weights.
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/tuning.h"
#include "ops/gemm/gemv/warp_tile.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kStages = 3;
constexpr int kChunks = kSlabDepth / 32;  ///< Of 16 bytes, in a slab's row.

struct Int4Params : GemmParams {
  int runs;  ///< That a block takes in turn.
};

/// A slab in shared memory. The padding spreads its rows over the banks.
struct Stage {
  uint4 rows[kSlabRows][kChunks + 1];
  uint2 scales[8][2];  ///< Of rows r and r + 8, for each half of the slab.
};

static_assert(kMostInt4Warps * (kMostInt4Sums * 32 * sizeof(float4) + kStages * sizeof(Stage)) <=
              kInt4SharedBytes);

/// Copies a warp's slab of each run in turn.
class Loader {
 public:
  OPFORGE_DEVICE Loader(const GemmParams& p, int group, int column, int k) : p_(p) {
    const auto row = [&](int r, bool second) {
      return paired_weights<char, Format::int4>(p, group, column + r, 8, second);
    };
    weights_ = row(lane_ / kChunks, false).data + k / 2 + lane_ % kChunks * 16;
    scale_ = reinterpret_cast<const uint32_t*>(row(lane_ / 4, lane_ % 2).scales) +
             ((k + lane_ / 2 % 2 * kSlabDepth / 2) >> p.weight.column_shift);
  }

  OPFORGE_DEVICE void load(Stage& stage) {
    const int64_t stride = p_.weight.row_stride;
#pragma unroll
    for (int r = 0; r < kSlabRows; r += 32 / kChunks) {
      const char* from = weights_ + (r / 8 * (p_.gated ? p_.n : 8) + r % 8) * stride;
      copy_async<16, 256, Reuse::none>(&stage.rows[r + lane_ / kChunks][lane_ % kChunks], from,
                                       true);
    }
    copy_async<4, 64>(reinterpret_cast<uint32_t*>(stage.scales) + lane_, scale_, true);
    weights_ += columns_of(p_, kSlabRows) * stride;
    scale_ += columns_of(p_, kSlabRows) * p_.weight.scales.row_stride;
  }

 private:
  const GemmParams& p_;
  const int lane_ = threadIdx.x % 32;
  const char* weights_;
  const uint32_t* scale_;
};

/// A lane has the same eight values of each chunk, of the weights and of its tokens.
template <class T, int kEights>
OPFORGE_DEVICE void multiply(float4 (&sums)[kEights], const Weights& weights, const Stage& stage,
                             const uint4 (&tokens)[kEights][kChunks]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint2 bits = stage.scales[stream_row()][half];
    const Scale low = weights.decode_scale<Format::int4>(bits.x),
                high = weights.decode_scale<Format::int4>(bits.y);
    const Widener<T, Format::int4> widen_low(low), widen_high(high);
    float4 parts[kEights] = {};
    const auto add_chunk = [&](int chunk, uint32_t low_word, uint32_t high_word) {
      const auto operand = [&](int j) -> uint4 {
        return {widen_low.unscaled_pair(&low_word, j), widen_high.unscaled_pair(&high_word, j),
                widen_low.unscaled_pair(&low_word, j + 1),
                widen_high.unscaled_pair(&high_word, j + 1)};
      };
      const uint4 first = operand(0), second = operand(2);
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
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
    for (int n = 0; n < kEights; ++n) {
      sums[n] = {sums[n].x + parts[n].x * low.factor, sums[n].y + parts[n].y * low.factor,
                 sums[n].z + parts[n].z * high.factor, sums[n].w + parts[n].w * high.factor};
    }
  }
}

/// For tiles of 8 * kEights rows. Shared memory has each thread's sums, and then each warp's ring.
template <class T, int kEights>
__global__ __maxnreg__(kEights == 1 ? 96
                                    : 128) void int4_kernel(const __grid_constant__ Int4Params p) {
  const BlockPlace place = place_block(p, kSlabRows * p.runs);
  const RowTile tile = find_tile(p, place.tile);
  if (!p.grouped() || tile.rows == 0) await_predecessor();
  if (tile.rows == 0) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, turn = blockDim.x / 32 * kSlabDepth;
  const int runs = least(p.runs, (p.n - place.column) >> (p.gated ? 3 : 4));
  float4* kept = dynamic_shared<float4>();
  Stage* ring = reinterpret_cast<Stage*>(kept + p.runs * kEights * blockDim.x) + warp * kStages;

#pragma unroll 1
  for (int k = warp * kSlabDepth; k < p.k; k += turn) {
    Loader loader(p, tile.group, place.column, k);
    const auto load = [&](int run, int stage) {
      if (run < runs) loader.load(ring[stage]);
      commit_copies();
    };
#pragma unroll
    for (int run = 0; run < kStages; ++run) load(run, run);
    await_predecessor();  // With awaits_only_x, for the first time.
    uint4 tokens[kEights][kChunks];
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const T* x = input_row<T>(p, tile, 8 * n + stream_row()) + k + lane % 4 * 8;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) tokens[n][i] = *reinterpret_cast<const uint4*>(x + 32 * i);
    }
#pragma unroll 1
    for (int run = 0, stage = 0; run < runs; ++run, stage = stage + 1 < kStages ? stage + 1 : 0) {
      float4* own = kept + run * kEights * blockDim.x + threadIdx.x;
      float4 sums[kEights];
#pragma unroll
      for (int n = 0; n < kEights; ++n) sums[n] = k < turn ? float4{} : own[n * blockDim.x];
      await_copies<kStages - 1>();
      __syncwarp();
      multiply<T>(sums, p.weight, ring[stage], tokens);
      __syncwarp();
      load(run + kStages, stage);
#pragma unroll
      for (int n = 0; n < kEights; ++n) own[n * blockDim.x] = sums[n];
    }
  }
  sum_over_warps(runs * kEights, [&](int i, float4 total) {
    const int column = place.column + i / kEights * columns_of(p, kSlabRows) + stream_row();
    write_sums<T>(p, tile, i % kEights * 8, column, total);
  });
}

}  // namespace

void gemm_int4_sm80(const GemmParams& p, const Launch& launch) {
  const Int4Block block = int4_block(p, launch.device);
  const unsigned threads = threads_sharing(p.k, block.warps);
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<1, 2>(p.tile_rows / 8, [&](auto eights) {
      const size_t bytes =
          sizeof(float4) * block.runs * eights * threads + sizeof(Stage) * kStages * threads / 32;
      Grid grid{count_blocks(p, kSlabRows * block.runs), dim3(threads), bytes};
      grid.most_shared_bytes = kInt4SharedBytes;
      launch_grid(int4_kernel<type_of<decltype(type)>, eights>, grid, launch,
                  Int4Params{p, block.runs});
    });
  });
}

}  // namespace opforge
