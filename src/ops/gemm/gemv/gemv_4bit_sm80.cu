// GEMV for 4-bit floats, and for int4 in scale groups of 128 or more. As Marlin (Frantar et al.,
// 2024) found, dequantising takes most of a warp's time, so all else is kept short: it holds its
// share of the tokens in registers while runs of 16 weight rows pass, and where it can, it scales
// accumulators and not weights. CTAs take equal shares of all tiles' runs, in *blocks* of a few.
//
//   Tile      A block of runs by 8 or 16 tokens; per warp and step, 256 of K; swap-AB mma.sync
//   Pipeline  Three cp.async stages for each warp, which run on across blocks and tiles
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv/row_sums.cuh"
#include "ops/gemm/gemv/tuning.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kStages = 3;
constexpr int kChunks = kWarpTileK / 32;  ///< Of 16 bytes, in a warp tile's row.

enum class Scales { int4, mxfp4, nvfp4 };

template <Scales kScales>
constexpr Format kFormatOf = kScales == Scales::int4 ? Format::int4 : Format::fp4;

struct FourBitParams : GemmParams {
  int runs_per_block, runs_per_tile;
  Divisor blocks_per_tile;
  bool loads_early;
  // In bytes: from a run's rows to those four below, to their pairs, and to the next run's.
  int64_t to_lower_rows, to_paired_rows, to_next_run, to_next_scales;
};

/// A warp tile in shared memory. The padding spreads its rows over the banks.
template <Scales kScales>
struct Stage {
  static constexpr int kScaleWords = kScales == Scales::nvfp4 ? 4 : 2;

  uint4 rows[kWarpTileRows][kChunks + 1];
  Vector<uint32_t, kScaleWords> scales[kWarpTileRows];
};

static_assert(kStages * sizeof(Stage<Scales::nvfp4>) <= kFourBitStageBytes);

/// What is left of a CTA's share.
struct Blocks {
  int left, tile, first_run;

  OPFORGE_DEVICE explicit Blocks(const FourBitParams& p) {
    // Not through the L1, which may hold the count as earlier kernels saw it.
    const unsigned count =
        (p.grouped() ? __ldcg(&p.totals->tiles) : p.max_tiles) * p.blocks_per_tile;
    const unsigned share = count / gridDim.x, longer = count - share * gridDim.x;
    const int first = blockIdx.x * share + least(blockIdx.x, longer);
    left = share + (blockIdx.x < longer);
    tile = p.blocks_per_tile.divide(first);
    first_run = p.blocks_per_tile.remainder(first) * p.runs_per_block;
  }

  OPFORGE_DEVICE int left_of_tile(const FourBitParams& p) const {
    return least(left, ceil_div(p.runs_per_tile - first_run, p.runs_per_block));
  }

  /// Of the next `count` blocks, which are of one tile.
  OPFORGE_DEVICE int runs(const FourBitParams& p, int count = 1) const {
    return least(count * p.runs_per_block, p.runs_per_tile - first_run);
  }

  /// Returns whether a further tile has begun.
  OPFORGE_DEVICE bool advance(const FourBitParams& p, int count = 1) {
    left -= count, first_run += count * p.runs_per_block;
    if (first_run < p.runs_per_tile) return false;
    ++tile, first_run = 0;
    return left > 0;
  }
};

OPFORGE_DEVICE int first_k() { return threadIdx.x / 32 * kWarpTileK; }
OPFORGE_DEVICE int step_k() { return blockDim.x / 32 * kWarpTileK; }

/// Copies a warp's tiles: for each block, for each step, those of each run. Past K they are zeros.
/// Within a *stretch* of runs, its addresses only count up.
template <Scales kScales>
class Loader {
 public:
  OPFORGE_DEVICE Loader(const FourBitParams& p, Blocks blocks) : p_(p), blocks_(blocks) {}

  OPFORGE_DEVICE void load(Stage<kScales>& stage) {
    if (runs_left_ == 0) start_stretch();
    if (runs_left_ > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* from = weights_ + i % 2 * p_.to_lower_rows + i / 2 * p_.to_paired_rows;
        copy_async<16, 256, Reuse::none>(&stage.rows[4 * i + lane() / kChunks][lane() % kChunks],
                                         from, lane() % kChunks * 32 < length_);
      }
#pragma unroll
      for (int i = 0; i < kScaleWords; i += 2) {
        const bool is_inside = (i + lane() % 2) * kWordK < length_;
        copy_async<4, 64>(&stage.scales[lane() / 2][i + lane() % 2],
                          scales_ + (is_inside ? 4 * i : 0), is_inside);
      }
      --runs_left_, weights_ += p_.to_next_run, scales_ += p_.to_next_scales;
    }
    commit_copies();
  }

 private:
  static constexpr int kScaleWords = Stage<kScales>::kScaleWords, kWordK = kWarpTileK / kScaleWords;

  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }

  OPFORGE_DEVICE void find_rows() {
    const int group = listed_tile(p_, blocks_.tile).group;
    const int column = blocks_.first_run * columns_of(p_, kWarpTileRows);
    const auto row = [&](int r) {
      return paired_weights<char, kFormatOf<kScales>>(p_, group, column + r % 8, 8, r / 8);
    };
    rows_ = {row(lane() / kChunks).data, row(lane() / 2).scales};
  }

  /// One step of a block, or where there is only one step, all the CTA's blocks of a tile.
  OPFORGE_DEVICE void start_stretch() {
    if (blocks_.left == 0) return;
    if (k_ == first_k()) find_rows();
    const auto inside = [&](int offset) { return k_ + offset < p_.k ? k_ + offset : 0; };
    const int scale_k = inside(lane() % 2 * kWordK);
    const int word = kScales == Scales::int4 ? scale_k >> p_.weight.column_shift
                                             : scale_k / kWordK + (kScales == Scales::nvfp4);
    weights_ = rows_.data + inside(lane() % kChunks * 32) / 2;
    scales_ = rows_.scales + 4 * word;
    length_ = p_.k - k_;

    const int count = p_.k > step_k() ? 1 : blocks_.left_of_tile(p_);
    runs_left_ = blocks_.runs(p_, count);
    k_ += step_k();
    if (k_ >= p_.k) k_ = first_k(), blocks_.advance(p_, count);
  }

  const FourBitParams& p_;
  Blocks blocks_;  ///< With k_, where the next stretch begins.
  int k_ = first_k(), runs_left_ = 0;
  int length_;      ///< Of the rows, from this step on.
  WeightRow rows_;  ///< Those that this lane copies from, in the block's first run.
  const char *weights_, *scales_;
};

/// One of a lane's two rows of a warp tile.
template <class T, Scales kScales>
class Row {
  using Traits = FormatTraits<kFormatOf<kScales>>;

 public:
  /// The chunks whose products share a factor. NVFP4 has two scales in each, so it scales weights.
  static constexpr int kGroupChunks = kScales == Scales::int4 ? 4 : 1;
  static constexpr bool kScalesWeights = kScales == Scales::nvfp4;

  OPFORGE_DEVICE Row(const Stage<kScales>& stage, int row) : words_(stage.scales[row]) {}

  /// This lane's eight weights of a chunk.
  OPFORGE_DEVICE uint4 operator()(int chunk, uint32_t word) const {
    const Codes<T, kFormatOf<kScales>> codes(scale(chunk));
    const auto pair = [&](int j) {
      const uint32_t values = codes.pair(&word, j);
      return kScalesWeights ? fma_pair<T>(values, e4m3_scale(chunk), kSignPair) : values;
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  OPFORGE_DEVICE Scale scale(int chunk) const {
    const uint32_t word = words_[chunk / 4];
    return Traits::decode_scale({kScales == Scales::mxfp4 ? word >> chunk % 4 * 8 : word}, false,
                                0);
  }

 private:
  /// Twice over. Its product with a code is exact.
  OPFORGE_DEVICE uint32_t e4m3_scale(int chunk) const {
    const uint32_t byte = chunk % 2 * 2 + threadIdx.x % 4 / 2;
    const uint32_t bits = __byte_perm(words_[chunk / 2], 0, 0x4040 + byte * 0x0101);
    constexpr bool kHalf = std::is_same_v<T, Half>;
    return fma_pair<T>(bits << (kHalf ? 7 : 4), kHalf ? 0x5c005c00u : 0x7b807b80u, kSignPair);
  }

  Vector<uint32_t, Stage<kScales>::kScaleWords> words_;
};

/// A lane has the same eight values of each chunk, of the weights and of its tokens.
template <class T, Scales kScales, int kFragments>
OPFORGE_DEVICE void multiply(float4 (&acc)[kFragments], const Stage<kScales>& stage,
                             const uint4 (&tokens)[kFragments][kChunks]) {
  using OwnRow = Row<T, kScales>;
  const int lane = threadIdx.x % 32;
  const OwnRow low_row(stage, fragment_row()), high_row(stage, fragment_row() + 8);
  float4 parts[kFragments] = {};
  const auto add_chunk = [&](int chunk, uint32_t low_word, uint32_t high_word) {
    const uint4 low = low_row(chunk, low_word), high = high_row(chunk, high_word);
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      float4 &sum = acc[n], &part = OwnRow::kScalesWeights ? sum : parts[n];
      mma<T>(part, {low.x, high.x, low.y, high.y}, tokens[n][chunk].x, tokens[n][chunk].y);
      mma<T>(part, {low.z, high.z, low.w, high.w}, tokens[n][chunk].z, tokens[n][chunk].w);
      if (OwnRow::kScalesWeights || (chunk + 1) % OwnRow::kGroupChunks != 0) continue;
      const float a = low_row.scale(chunk).factor, b = high_row.scale(chunk).factor;
      sum = {sum.x + part.x * a, sum.y + part.y * a, sum.z + part.z * b, sum.w + part.w * b};
      part = {};
    }
  };
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const uint4 words = load_matrices(&stage.rows[lane % 16][chunk + lane / 16]);
    add_chunk(chunk, words.x, words.y);
    add_chunk(chunk + 1, words.z, words.w);
  }
}

template <class T, int kFragments>
OPFORGE_DEVICE void load_tokens(uint4 (&tokens)[kFragments][kChunks], const T* const* rows, int k,
                                int end) {
#pragma unroll
  for (int n = 0; n < kFragments; ++n) {
    const T* x = rows[8 * n + fragment_row()] + k + threadIdx.x % 4 * 8;
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      tokens[n][i] = k + 32 * i < end ? *reinterpret_cast<const uint4*>(x + 32 * i) : uint4{};
  }
}

/// Of this lane's two rows of NVFP4 weights.
OPFORGE_DEVICE float4 times_global_scales(const GemmParams& p, int group, int column, float4 sum) {
  const auto scale = [&](bool second) {
    const WeightRow row = paired_weights<char, Format::fp4>(p, group, column, 8, second);
    return *reinterpret_cast<const float*>(row.scales);
  };
  const float a = scale(false), b = scale(true);
  return {sum.x * a, sum.y * a, sum.z * b, sum.w * b};
}

/// For tiles of 8 * kFragments rows. Shared memory has each thread's accumulators, and then each
/// warp's stages.
template <class T, Scales kScales, int kFragments>
__global__ __maxnreg__(four_bit_registers(8 * kFragments)) void four_bit_kernel(
    const __grid_constant__ FourBitParams p) {
  if (p.loads_early) pdl_launch_dependents();
  if (!p.awaits_only_x && !p.loads_early) pdl_wait_and_launch();
  Blocks blocks(p);
  if (blocks.left == 0) return pdl_wait_and_launch();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float4* kept = dynamic_shared<float4>();
  auto* stages =
      reinterpret_cast<Stage<kScales>*>(kept + p.runs_per_block * kFragments * blockDim.x) +
      warp * kStages;
  Loader<kScales> loader(p, blocks);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.load(stages[stage]);
  RowTile tile = listed_tile(p, blocks.tile);
  pdl_wait_and_launch();  // With awaits_only_x or loads_early, for the first time.

  __shared__ const T* inputs[kMostFourBitWarps][8 * kFragments];  // Each warp's, to save a barrier.
  __shared__ T* outputs[8 * kFragments];
  uint4 tokens[kFragments][kChunks];
  bool is_new_tile = true;
#pragma unroll 1
  for (int stage = 0;;) {
    const int runs = blocks.runs(p);
    if (is_new_tile && lane < 8 * kFragments) {
      inputs[warp][lane] = input_row<T>(p, tile, lane);
      if (warp == 0) outputs[lane] = output_row<T>(p, tile, lane);
    }
    __syncwarp();
#pragma unroll 1
    for (int k = first_k(); k < p.k; k += step_k()) {
      if (is_new_tile || p.k > step_k()) load_tokens<T>(tokens, inputs[warp], k, p.k);
#pragma unroll 1
      for (int run = 0; run < runs; ++run, stage = stage + 1 < kStages ? stage + 1 : 0) {
        float4* own = kept + run * kFragments * blockDim.x + threadIdx.x;
        float4 acc[kFragments];
#pragma unroll
        for (int n = 0; n < kFragments; ++n) acc[n] = k < step_k() ? float4{} : own[n * blockDim.x];
        await_copies<kStages - 1>();
        __syncwarp();
        multiply<T>(acc, stages[stage], tokens);
        __syncwarp();
        loader.load(stages[stage]);
#pragma unroll
        for (int n = 0; n < kFragments; ++n) own[n * blockDim.x] = acc[n];
      }
    }
    sum_over_warps(runs * kFragments, [&](int i, float4 total) {
      const int column =
          (blocks.first_run + i / kFragments) * columns_of(p, kWarpTileRows) + fragment_row();
      if (kScales == Scales::nvfp4) total = times_global_scales(p, tile.group, column, total);
      T* const* rows = outputs + i % kFragments * 8 + threadIdx.x % 4 * 2;
      write_pair(p, tile.group, rows[0], column, 8, total.x, total.z);
      write_pair(p, tile.group, rows[1], column, 8, total.y, total.w);
    });
    is_new_tile = blocks.advance(p);
    if (blocks.left == 0) return;
    if (is_new_tile) tile = listed_tile(p, blocks.tile);
    __syncthreads();
  }
}

}  // namespace

void gemv_4bit_sm80(const GemmParams& p, const Launch& launch) {
  const FourBitGrid plan = four_bit_grid(p, launch.device);
  const int runs = p.weight_rows() / kWarpTileRows;
  const int64_t row_bytes = p.weight.row_stride, columns = columns_of(p, kWarpTileRows);
  const FourBitParams params{p,
                             plan.runs_per_block,
                             runs,
                             Divisor(ceil_div(runs, plan.runs_per_block)),
                             launch.constant_weights && !p.grouped(),
                             4 * row_bytes,
                             (p.gated ? p.n : 8) * row_bytes,
                             columns * row_bytes,
                             columns * p.weight.scales.row_stride << p.weight.scale_size_shift};
  const Scales scales = p.weight.format == Format::int4   ? Scales::int4
                        : p.weight.is_wide<Format::fp4>() ? Scales::nvfp4
                                                          : Scales::mxfp4;
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<Scales::int4, Scales::mxfp4, Scales::nvfp4>(scales, [&](auto known) {
      dispatch_value<1, 2>(p.tile_rows / 8, [&](auto fragments) {
        constexpr Scales kScales = decltype(known)::value;
        const size_t per_warp = sizeof(float4) * 32 * plan.runs_per_block * fragments +
                                sizeof(Stage<kScales>) * kStages;
        const Grid grid{plan.ctas, dim3(32 * plan.warps), per_warp * plan.warps};
        launch_grid(four_bit_kernel<type_of<decltype(type)>, kScales, fragments>, grid, launch,
                    params);
      });
    });
  });
}

}  // namespace opforge
