// The product for many tokens on Hopper: persistent, with one producer and two consumer warpgroups.
//
// Weights are the MMA's 64-row operand and tokens its other one, whose size each tile picks at run
// time. A group is therefore padded to 16 or 32 rows, not to a whole tile. Sums come out as
// [column, token] and are turned on their way through shared memory.
//
// With e4m3 on both sides, the loads see each pair of values as one of 16 bits, and a stage is one
// block of scales.
#include <cute/arch/copy_sm90.hpp>

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/wgmma.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/tuning.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm90;

constexpr int kConsumers = 2;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kDepth = SwizzledTile<8>::kDepth;

struct HopperParams : GemmParams {
  CUtensorMap weight_map, x_map;
  int cluster, band;
  int length;  ///< Of a row, in 16-bit units.
};

template <int kWeightRows_, int kTokens_, bool kTransposed_ = false, bool kFp8_ = false>
struct Tiling {
  /// Each 64 lines of the weights' tile are then 64 values of k, for 64 weight rows.
  static constexpr bool kTransposed = kTransposed_;
  static constexpr bool kFp8 = kFp8_;
  static constexpr int kWeightRows = kWeightRows_, kTokens = kTokens_;
  static constexpr int kBlocks =
      kWeightRows / kConsumers / 64;  ///< MMAs side by side per consumer.
  static constexpr int kTokenStep = kTokens > 160 ? 32 : 16;
  static constexpr int kRound = 32 / kBlocks;  ///< Tokens that the epilogue turns at once.

  struct Stage {
    SwizzledTile<kWeightRows> weights;
    SwizzledTile<kTokens> tokens;
  };
  static constexpr int kStages = 208 * 1024 / sizeof(Stage);

  struct Shared {
    Stage stages[kStages];
    uint4 turning[kConsumers][2][kRound * kBlocks * 8];
    int32_t destinations[kConsumers][kTokens];
    alignas(8) float token_scales[kStages][kFp8 ? kTokens : 2];
    Pipeline<kStages> pipeline;
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

struct Work {
  RowTile tile;
  int column;  ///< The first of the output.
};

/// Deals tiles to the clusters in turn, reading each one ahead.
template <class Tile>
class Schedule {
 public:
  OPFORGE_DEVICE explicit Schedule(const HopperParams& p)
      : p_(p), row_tiles_(p.num_tiles()), index_(blockIdx.x / p.cluster), ahead_(find()) {}

  OPFORGE_DEVICE bool next(Work& work) {
    work = ahead_;
    index_ += gridDim.x / p_.cluster;
    ahead_ = find();
    return work.tile.rows > 0;
  }

 private:
  OPFORGE_DEVICE Work find() const {
    const int columns = columns_of(p_, Tile::kWeightRows);
    const int across = ceil_div(p_.n, columns * p_.cluster);
    if (index_ >= row_tiles_ * across) return {};
    const int first = index_ / (p_.band * across) * p_.band;
    const int height = least(p_.band, row_tiles_ - first);
    const int within = index_ - first * across;
    const int rank = blockIdx.x % p_.cluster;
    return {p_.tile(first + within % height), (within / height * p_.cluster + rank) * columns};
  }

  const HopperParams& p_;
  int row_tiles_, index_;
  Work ahead_;
};

template <class Tile>
OPFORGE_DEVICE void load_weights(const HopperParams& p, typename Tile::Stage& stage,
                                 uint64_t* barrier, const Work& work, int k) {
  const int group = p.weight.group_stride ? work.tile.group : 0;
  if constexpr (Tile::kTransposed) {
    for (int row = 0; row < Tile::kWeightRows; row += 64) {
      cute::SM90_TMA_LOAD_3D::copy(&p.weight_map, barrier, kNoCacheHint, stage.weights.chunks[row],
                                   work.column + row, k, group);
    }
  } else if (p.gated) {
    cute::SM90_TMA_LOAD_5D::copy(&p.weight_map, barrier, kNoCacheHint, &stage.weights, k, 0, 0,
                                 work.column / 8, group);
  } else {
    cute::SM90_TMA_LOAD_3D::copy(&p.weight_map, barrier, kNoCacheHint, &stage.weights, k,
                                 work.column, group);
  }
}

/// One thread loads everything. Each block of a cluster loads its share of the tokens for all.
template <class Tile>
OPFORGE_DEVICE void produce(const HopperParams& p, typename Tile::Shared& shared) {
  const int share = blockIdx.x % p.cluster * (Tile::kTokens / p.cluster);
  Cursor<Tile::kStages> at;
  Work work;
  for (Schedule<Tile> schedule(p); schedule.next(work);) {
    const int row = work.tile.begin + share;
    const int group = p.x.group_stride ? work.tile.group : 0;
    for (int k = 0; k < p.length; k += kDepth, at.advance()) {
      auto& stage = shared.stages[at.stage];
      shared.pipeline.await_empty(at);
      uint64_t* barrier = shared.pipeline.expect(at, sizeof(stage));
      load_weights<Tile>(p, stage, barrier, work, k);
      if (p.cluster > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p.x_map, barrier, (1 << p.cluster) - 1,
                                               kNoCacheHint, stage.tokens.chunks[share], k, row,
                                               group);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&p.x_map, barrier, kNoCacheHint, &stage.tokens, k, row, group);
      }
    }
  }
}

/// The whole warpgroup gathers tokens, eight threads to a row. Rows past the tile's end keep what
/// they held, which only reaches sums that are never stored.
template <class T, class Tile>
OPFORGE_DEVICE void produce_gathering(const HopperParams& p, typename Tile::Shared& shared) {
  constexpr int kRowsAtOnce = kWarpgroup / 8;
  const int chunk = threadIdx.x % 8;
  const int first_row = threadIdx.x / 8;
  const auto entry = [&](const Work& work, int r) {
    const int row = work.tile.begin + least(r, work.tile.rows - 1);
    return !Tile::kFp8 || p.gather ? p.gather[row] : row;
  };
  const auto source = [&](uint32_t slot) { return slot / p.gather_divisor; };
  Cursor<Tile::kStages> at;
  Work work;
  for (Schedule<Tile> schedule(p); schedule.next(work);) {
    int32_t sources[Tile::kTokens / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < Tile::kTokens / kRowsAtOnce; ++i) {
      sources[i] = entry(work, first_row + i * kRowsAtOnce);
    }
    int32_t scaled[2] = {};  // The sources of the rows whose scales this thread copies.
#pragma unroll
    for (int i = 0; i < 2 && Tile::kFp8; ++i)
      scaled[i] = source(entry(work, threadIdx.x + i * kWarpgroup));
#pragma unroll
    for (int32_t& each : sources) each = source(each);

    for (int k = 0; k < p.length; k += kDepth, at.advance()) {
      auto& stage = shared.stages[at.stage];
      shared.pipeline.await_empty(at);
      if (threadIdx.x == 0) {
        load_weights<Tile>(p, stage, shared.pipeline.expect(at, sizeof(stage.weights)), work, k);
      }
      const bool inside = k + chunk * 8 < p.length;
      const T* x = p.x.row<T>(0, 0) + (inside ? k + chunk * 8 : 0);
      uint4* to = stage.tokens.at(first_row, chunk);
#pragma unroll
      for (int i = 0; i < Tile::kTokens / kRowsAtOnce; ++i) {
        if (first_row + i * kRowsAtOnce < work.tile.rows) {
          sm80::copy_async(to + i * kRowsAtOnce * 8, x + sources[i] * p.x.row_stride, inside);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 && Tile::kFp8; ++i) {
        if (const int r = threadIdx.x + i * kWarpgroup; r < work.tile.rows) {
          const float* from =
              p.x_scales + int64_t{scaled[i]} * ceil_div(p.length, kDepth) + k / kDepth;
          sm80::copy_async<4, 64>(&shared.token_scales[at.stage][r], from, true);
        }
      }
      shared.pipeline.arrive_after_copies(at);
    }
  }
  sm80::await_all_copies();
}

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
      int32_t destinations[ceil_div(kTokens, kWarpgroup)];
#pragma unroll
      for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i) {
        const int r = i * kWarpgroup + thread();
        destinations[i] = r < work.tile.rows ? p_.destination(work.tile.begin + r) : -1;
      }

      multiply<kTokens>(sums, work, shuffle(work.tile.rows, 0));

      sync_warpgroup(index_);
#pragma unroll
      for (int i = 0; i < ceil_div(kTokens, kWarpgroup); ++i) {
        const int r = i * kWarpgroup + thread();
        if (r < kTokens) shared_.destinations[index_][r] = destinations[i];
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
    const WeightRow rows[2] = {
        paired_weights<T, Format::fp8>(p_, work.tile.group, column, 8, false),
        paired_weights<T, Format::fp8>(p_, work.tile.group, column, 8, true)};
    const auto load_scales = [&](int k) {
      const int at = least(2 * k, p_.k - 1);
      return uint2{p_.weight.load_scale<Format::fp8>(rows[0], at),
                   p_.weight.load_scale<Format::fp8>(rows[1], at)};
    };
    uint2 ahead = load_scales(0);
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) sums[i] = 0;
#pragma unroll 1
    for (int k = 0; k < p_.length; k += kDepth, at_.advance()) {
      const auto& stage = shared_.stages[at_.stage];
      const uint64_t weights = descriptor(stage.weights, index_ * 64),
                     tokens = descriptor(stage.tokens);
      float part[kN / 2];
      shared_.pipeline.await_full(at_);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
        wgmma_fp8<kN>(part, weights + step * kNext16Columns, tokens + step * kNext16Columns,
                      step > 0);
      }
      cute::warpgroup_commit_batch();
      const float by_row[2] = {p_.weight.decode_scale<Format::fp8>(ahead.x).factor,
                               p_.weight.decode_scale<Format::fp8>(ahead.y).factor};
      ahead = load_scales(k + kDepth);
      cute::warpgroup_wait<0>();
      pin(part);
#pragma unroll
      for (int j = 0; j < kN / 8; ++j) {
        const Pack<float, 2> by_token =
            load<2>(&shared_.token_scales[at_.stage][8 * j + thread() % 4 * 2]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[4 * j + i] += part[4 * j + i] * by_token[i % 2] * by_row[i / 2];
      }
      shared_.pipeline.release_own(at_.stage);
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
    if (!gathers) cute::prefetch_tma_descriptor(&p.x_map);
    shared.pipeline.init(gathers ? 1 + kWarpgroup : 1,
                         kConsumers * (Tile::kFp8 ? kWarpgroup : 4 * p.cluster));
  }
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();
  await_predecessor();

  if (warpgroup == 0) {
    shrink_registers<56>();
    if (gathers) {
      produce_gathering<T, Tile>(p, shared);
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
  params.x.row_stride /= per_unit;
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
  if (!p.gather && !p.x_scales) {
    params.x_map = make_tensor_map(
        p.x.data, {depth, {p.num_rows, p.x.row_stride, tile.tokens / tile.cluster}, groups(p.x)});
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
