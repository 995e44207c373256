// The product for many tokens on Hopper: persistent, with one producer and two consumer warpgroups.
//
// Weights are the MMA's 64-row operand and tokens its other one, whose size each tile picks at run
// time. A group is therefore padded to 16 or 32 rows, not to a whole tile. Sums come out as
// [column, token] and are turned on their way through shared memory.
#include <cute/arch/copy_sm90.hpp>

#include "ops/gemm/hopper_loads.cuh"
#include "ops/gemm/tuning.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm90;

/// GemmParams::destination() in two steps, since checking an index would wait for its load.
struct Destination {
  int32_t low = -1, high = 0;

  Destination() = default;
  OPFORGE_DEVICE Destination(const GemmParams& p, RowTile tile, int r) {
    const Indices& scatter = p.scatter;
    const auto* words = static_cast<const int32_t*>(scatter.data) +
                        ((tile.begin + r) * scatter.row_stride << scatter.is_wide);
    if (r < tile.rows) low = tile.begin + r;
    if (r < tile.rows && scatter.present) low = words[0];
    if (r < tile.rows && scatter.is_wide) high = words[1];
  }

  OPFORGE_DEVICE int32_t row(const GemmParams& p) const {
    return high == 0 && in_range(low, p.num_rows) ? low : -1;
  }
};

template <class T, class Tile>
class Consumer {
  static constexpr int kBlocks = Tile::kBlocks, kTokens = Tile::kTokens, kRound = Tile::kRound;
  using Sums = float[kBlocks][kTokens / 2];

 public:
  OPFORGE_DEVICE Consumer(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  OPFORGE_DEVICE void run() {
    Sums sums = {};
    Work work;
    for (Schedule<Tile> schedule(p_); schedule.next(work);) {
      work.column += columns_of(p_, index_ * kBlocks * 64);
      // Read now, so that the products hide the latency.
      Destination destinations[ceil_div(kTokens, kWarpgroup)];
#pragma unroll
      for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i)
        destinations[i] = {p_, work.tile, i * kWarpgroup + thread()};

      multiply<kTokens>(sums, work, shuffle(work.tile.rows, 0));

      sync_warpgroup(index_);
#pragma unroll
      for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i) {
        const int r = i * kWarpgroup + thread();
        if (r < kTokens) shared_.destinations[index_][r] = destinations[i].row(p_);
      }
      if (Tile::kTransposed || !p_.gated) {
        write<false, Activation::silu>(sums, work);
      } else if (p_.activation == Activation::silu) {
        write<true, Activation::silu>(sums, work);
      } else if (p_.activation == Activation::gelu) {
        write<true, Activation::gelu>(sums, work);
      } else {
        write<true, Activation::gelu_tanh>(sums, work);
      }
    }
  }

 private:
  static OPFORGE_DEVICE int thread() { return threadIdx.x % kWarpgroup; }

  /// Runs the main loop with the narrowest MMA that covers `rows`.
  template <int kN>
  OPFORGE_DEVICE void multiply(Sums& sums, const Work& work, int rows) {
    if constexpr (kN > Tile::kTokenStep) {
      if (rows <= kN - Tile::kTokenStep) return multiply<kN - Tile::kTokenStep>(sums, work, rows);
    }
    if constexpr (Tile::kFp8) {
      multiply_fp8<kN>(sums[0], work);
    } else {
      multiply_16_bit<kN>(sums);
    }
  }

  /// Each block's product is scaled and added in float32, while the other consumer multiplies.
  template <int kN>
  OPFORGE_DEVICE void multiply_fp8(float (&sums)[kTokens / 2], const Work& work) {
    const int column = work.column + columns_of(p_, thread() / 32 * 16) + thread() % 32 / 4;
    const char* row_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      row_scales[i] = paired_weights<T, Format::fp8>(p_, work.tile.group, column, 8, i == 1).scales;
    }
    const auto next_scale = [&](int i) {
      asm volatile("" : "+l"(row_scales[i]));  // Or the compiler works it out anew each time.
      __builtin_assume(__isGlobal(row_scales[i]));
      const uint32_t bits = p_.weight.load_scale<Format::fp8>({nullptr, row_scales[i]}, 0);
      row_scales[i] += p_.weight.has_wide_scales ? 4 : 2;
      return bits;
    };
    uint32_t ahead[2] = {next_scale(0), next_scale(1)};
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) sums[i] = 0;
#pragma unroll 1
    for (int k = 0; k < p_.length; k += kDepth, at_.advance()) {
      const auto& stage = shared_.stages[at_.stage];
      const uint64_t weights = descriptor(stage.weights, index_ * 64),
                     tokens = descriptor(stage.tokens);
      float part[kN / 2];
      shared_.pipeline.await_full(at_);
      // Ahead of the products, which leave the shared memory little time for anything else.
      Pack<float, 4> by_token[kN / 16];
#pragma unroll
      for (int j = 0; j < kN / 16; ++j)
        by_token[j] = load<4>(&shared_.token_scales[at_.stage][16 * j + thread() % 4 * 4]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
        wgmma_fp8<kN>(part, weights + step * kNext16Columns, tokens + step * kNext16Columns,
                      step > 0);
      }
      cute::warpgroup_commit_batch();
      const float by_row[2] = {p_.weight.decode_scale<Format::fp8>(ahead[0]).factor,
                               p_.weight.decode_scale<Format::fp8>(ahead[1]).factor};
      if (k + kDepth < p_.length) ahead[0] = next_scale(0), ahead[1] = next_scale(1);
      cute::warpgroup_wait<0>();
      pin(part);
      shared_.pipeline.release_own(at_.stage);
#pragma unroll
      for (int i = 0; i < kN / 2; ++i) {
        sums[i] += part[i] * by_token[i / 8][i / 4 % 2 * 2 + i % 2] * by_row[i / 2 % 2];
      }
    }
  }

  template <int kN>
  OPFORGE_DEVICE void multiply_16_bit(Sums& sums) {
    int in_use = 0;
#pragma unroll
    for (auto& block : sums) pin(block, kN / 2);
#pragma unroll 1
    for (int k = 0; k < p_.length; k += kDepth, at_.advance()) {
      const auto& stage = shared_.stages[at_.stage];
      const uint64_t tokens = descriptor(stage.tokens);
      shared_.pipeline.await_full(at_);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          const uint64_t weights = descriptor(stage.weights, (index_ * kBlocks + b) * 64);
          wgmma<T, kN, Tile::kTransposed>(
              sums[b], weights + step * (Tile::kTransposed ? kNext16Rows : kNext16Columns),
              tokens + step * kNext16Columns, k > 0 || step > 0);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (k > 0) shared_.pipeline.release(in_use, p_.cluster);
      in_use = at_.stage;
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (auto& block : sums) pin(block, kN / 2);
    shared_.pipeline.release(in_use, p_.cluster);
  }

  /// In rounds of kRound tokens: transpose into a buffer, then store its rows 16 bytes a thread.
  /// When gated, a thread's rows g and g + 8 are a gate and its up product.
  template <bool kGated, Activation kKind>
  OPFORGE_DEVICE void write(const Sums& sums, const Work& work) {
    constexpr int kHalves = kGated ? 1 : 2;
    constexpr int kChunks = kBlocks * 4 * kHalves;  // Of 8 columns, in a token's row.
    const auto slot = [](int token, int chunk) {
      return token * kChunks + (chunk ^ (kChunks == 4 ? token / 2 % 4 : token % 8));
    };
    const int warp = thread() / 32, lane = thread() % 32;
    float bias[kBlocks][2] = {};
#pragma unroll
    for (int i = 0; i < kBlocks * 2 && !kGated; ++i) {
      bias[i / 2][i % 2] =
          bias_at<T>(p_, work.column + i / 2 * 64 + warp * 16 + i % 2 * 8 + lane / 4);
    }
    // Two tokens' results, of the eight from `token`.
    const auto results = [&](int b, int half, int token) {
      const float* s = &sums[b][token / 2];
      if (kGated) {
        return narrow_pair<T>(activate<kKind, Math>(s[0]) * s[2],
                              activate<kKind, Math>(s[1]) * s[3]);
      }
      return narrow_pair<T>(s[2 * half] + bias[b][half], s[2 * half + 1] + bias[b][half]);
    };
    const int column = work.column + thread() % kChunks * 8;
    const bool whole = p_.out.vector >= 8 && column + 8 <= p_.n;
    T* out = p_.out.row<T>(work.tile.group, 0) + column;

#pragma unroll
    for (int first = 0; first < kTokens; first += kRound) {
      if (first >= work.tile.rows) break;
      uint4* buffer = shared_.turning[index_][first / kRound % 2];
#pragma unroll
      for (int token = 0; token < kRound; token += 16) {
#pragma unroll
        for (int i = 0; i < kBlocks * kHalves; ++i) {
          const int b = i / kHalves, half = i % kHalves;
          uint4& to = buffer[slot(token + lane % 16, (b * 4 + warp) * kHalves + half)];
          cute::SM90_U16x4_STSM_T::copy(results(b, half, first + token),
                                        results(b, half, first + token + 8),
                                        reinterpret_cast<cute::uint128_t&>(to));
        }
      }
      sync_warpgroup(index_);
      uint4 chunks[kHalves];
      int32_t rows[kHalves];
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        const int token = (i * kWarpgroup + thread()) / kChunks;
        chunks[i] = buffer[slot(token, thread() % kChunks)];
        rows[i] = shared_.destinations[index_][first + token];
      }
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        if (rows[i] >= 0)
          store_chunk(out + rows[i] * p_.out.row_stride, chunks[i], whole, p_.n - column);
      }
    }
  }

  static OPFORGE_DEVICE void store_chunk(T* to, uint4 chunk, bool whole, int remaining) {
    if (whole) {
      *reinterpret_cast<uint4*>(to) = chunk;
      return;
    }
#pragma unroll 1
    for (int i = 0; i < least(remaining, 8); ++i) {
      const uint32_t pair = i < 4 ? (i < 2 ? chunk.x : chunk.y) : (i < 6 ? chunk.z : chunk.w);
      to[i].bits = static_cast<uint16_t>(pair >> i % 2 * 16);
    }
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  Cursor<Tile::kStages> at_;
};

template <class T, class Tile>
__global__ __launch_bounds__(kThreads, 1) void gemm_kernel(const __grid_constant__ HopperParams p) {
  auto& shared = *sm80::dynamic_shared<typename Tile::Shared>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  const bool gathers = Tile::kFp8 || p.gather;

  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.weight_map);
    if (!p.gather) cute::prefetch_tma_descriptor(&p.x_map);
    shared.pipeline.init(gathers ? 1 + kWarpgroup : 1,
                         kConsumers * (Tile::kFp8 ? kWarpgroup : 4 * p.cluster));
  }
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();
  await_predecessor();

  if (warpgroup == 0) {
    shrink_registers<56>();
    if (gathers) {
      produce_gathering<Tile>(p, shared);
    } else if (threadIdx.x == 0) {
      produce<Tile>(p, shared);
    }
    __syncwarp();
  } else {
    grow_registers<224>();
    Consumer<T, Tile>(p, shared, warpgroup - 1).run();
  }
  // The other block may still be arriving on this one's barriers.
  if (p.cluster > 1) cute::cluster_sync();
}

HopperParams describe_to_tma(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  HopperParams params{p};
  const int per_unit = p.x_scales ? 2 : 1;
  params.length = p.k / per_unit;
  params.row_chunks = static_cast<uint32_t>(p.x.row_stride / per_unit / 8);
  params.slots_per_row = Divisor(p.gather_divisor);
  const auto groups = [&](const Matrices& m) {
    return TensorMapDim{m.group_stride ? p.num_groups : 1, m.group_stride / per_unit, 1};
  };
  const TensorMapDim depth{params.length, 1, kDepth};
  const int64_t row = p.weight.row_stride / per_unit;
  if (p.transposed) {
    params.weight_map =
        make_tensor_map(p.weight.data, {{p.n, 1, 64}, {p.k, row, kDepth}, groups(p.weight)});
  } else if (p.gated) {
    // Eight gate rows alternate with their eight up rows.
    const TensorMapDim eights{p.n / 8, 8 * row, tile.weight_rows / 16};
    params.weight_map = make_tensor_map(
        p.weight.data, {depth, {8, row, 8}, {2, p.n * row, 2}, eights, groups(p.weight)});
  } else {
    params.weight_map =
        make_tensor_map(p.weight.data, {depth, {p.n, row, tile.weight_rows}, groups(p.weight)});
  }
  if (!p.gather) {
    params.x_map = make_tensor_map(
        p.x.data,
        {depth, {p.num_rows, p.x.row_stride / per_unit, tile.tokens / tile.cluster}, groups(p.x)});
  }
  params.cluster = tile.cluster;
  params.band = band_height(p, tile, device);
  return params;
}

template <class Tile>
void start(const GemmParams& p, int cluster, const Launch& launch) {
  const HopperTile tile{Tile::kWeightRows, Tile::kTokens, cluster};
  const int64_t clusters = least<int64_t>(count_blocks(p, tile.weight_rows * cluster),
                                          launch.device.num_units / cluster);
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(gemm_kernel<type_of<decltype(type)>, Tile>,
                {clusters * cluster, kThreads, sizeof(typename Tile::Shared), cluster}, launch,
                describe_to_tma(p, tile, launch.device));
  });
}

}  // namespace

void gemm_sm90(const GemmParams& p, const Launch& launch) {
  const auto [weight_rows, tokens, cluster] = choose_hopper_tile(p, launch.device);
  if (p.transposed) return start<Tiling<128, 256, true>>(p, cluster, launch);
  if (tokens == 64) return start<Tiling<128, 64>>(p, cluster, launch);
  if (tokens == 128) return start<Tiling<128, 128>>(p, cluster, launch);
  if (tokens == 160) return start<Tiling<256, 160>>(p, cluster, launch);
  start<Tiling<128, 256>>(p, cluster, launch);
}

void gemm_fp8_sm90(const GemmParams& p, const Launch& launch) {
  start<Tiling<128, kFp8TileRows, false, true>>(p, 1, launch);
}

}  // namespace opforge
