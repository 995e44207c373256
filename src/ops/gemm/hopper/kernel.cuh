// The product on Hopper: persistent, with one producer and up to three consumer warpgroups.
//
// Weights are the MMA's 64-row operand and tokens its other one, whose size each tile picks at run
// time. A group is therefore padded to 8 rows, not to a whole tile. Where tiles are too few
// for the card, a cluster splits each one along k. With e4m3 on both sides, the consumers are those
// of mainloop_fp8.cuh instead.
#pragma once

#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/mainloop.cuh"
#include "ops/gemm/hopper/mainloop_fp8.cuh"
#include "ops/gemm/hopper/producer.cuh"

namespace opforge::sm90 {

template <class T, class Tile>
OPFORGE_DEVICE void consume(const HopperParams& p, typename Tile::Shared& shared, int index,
                            Schedule& schedule) {
  Multiplier<T, Tile> multiplier(p, shared, index);
  typename Tile::Sums sums = {};
  const int offset = columns_of(p, index * Tile::kBlocks * 64);
  const auto prepare = [&](const Work& work) {
    multiplier.prepare(work.tile.group, work.column + offset);
  };
  prepare(schedule.work());
  for (; schedule.has_work(); schedule.advance()) {
    const RowTile tile = schedule.work().tile;
    Writer<T, Tile> writer(p, shared, index, tile);
    multiplier.multiply(sums, simt::shuffle(tile.rows, 0));
    const Work own{tile, schedule.work().column + offset};
    if (Tile::kSplits && p.split > 1) return writer.add_up_and_write(sums[0], own);
    prepare(schedule.ahead());
    writer.write(sums, own);
  }
}

template <class T, class Tile>
__global__ __launch_bounds__(Tile::kThreads,
                             1) void gemm_kernel(const __grid_constant__ HopperParams p) {
  auto& shared = *sm80::aligned_shared<typename Tile::Shared>();
  const int warpgroup = simt::shuffle(threadIdx.x / kWarpgroup, 0);
  const bool all_produce = Tile::kFp8 || p.gathers;

  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.weight_map);
    if (!p.gathers) cute::prefetch_tma_descriptor(&p.x_map);
    shared.pipeline.init(
        1 + all_produce * kWarpgroup,
        Tile::kConsumers * (Tile::kFormat == Format::plain ? 4 * p.cluster : kWarpgroup));
  }
  guess_weights<T, Tile>(p);
  // Only a grouped product needs the preceding kernel's results to find its operands.
  if (p.grouped()) simt::await_predecessor();
  Schedule schedule(p);
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();
  if (!p.grouped()) simt::await_predecessor();

  constexpr int kProducerRegisters = Tile::kFp8 ? 40 : 56;
  if (warpgroup == 0) {
    if constexpr (Tile::kConsumers > 1) shrink_registers<kProducerRegisters>();
    if (all_produce) {
      produce_gathering<Tile>(p, shared, schedule);
    } else if (warp_index() < Tile::kLoaders) {
      produce<Tile>(p, shared, schedule);
    }
  } else {
    if constexpr (Tile::kConsumers > 1)
      grow_registers<(512 - kProducerRegisters) / Tile::kConsumers / 8 * 8>();
    if constexpr (Tile::kFp8) {
      Fp8Consumer<T, Tile>(p, shared, warpgroup - 1).run(schedule);
    } else {
      consume<T, Tile>(p, shared, warpgroup - 1, schedule);
    }
  }
  // The other block may still be arriving on this one's barriers.
  if (p.cluster > 1) cute::cluster_sync();
}

template <class Tile>
HopperParams describe_to_tma(const GemmParams& p, const DeviceInfo& device) {
  const HopperTile tile = p.hopper;
  HopperParams params{p};
  // The strides of quantised values count bytes.
  const int x_unit = Tile::kFp8 ? 2 : 1, weight_unit = Tile::kFormat == Format::plain ? 1 : 2;
  params.length = p.k / x_unit;
  params.part_length = round_up(ceil_div(params.length, tile.split), Tile::kDepth);
  params.split = ceil_div(params.length, params.part_length);
  params.split_share = ceil_div(tile.rows, 8 * params.split);
  params.cluster = tile.cluster;
  params.lone_rows = lone_tile_rows(p, tile);
  params.guessed_bytes = guessed_row_bytes(p, tile, device);
  params.stage_stride = sizeof(typename Tile::Stage);
  if (Tile::kTrims)
    params.stage_stride -= (Tile::kTokens - std::max(tile.rows, 16)) * kSlabDepth * 2;
  params.stages = std::min(Tile::kRingBytes / params.stage_stride, Tile::kStages);
  params.share = tile.rows / tile.cluster;
  params.stage_bytes = sizeof(Tile::Stage::weights) / Tile::kWeightRows * tile.width;
  params.columns = columns_of(p, tile.width);
  params.across = ceil_div(p.n, params.columns * tile.cluster);
  params.band = band_height(p, tile, device);
  params.band_size = Divisor(params.band * params.across);
  params.gathers = gathers_tokens(p, tile);
  params.row_chunks = static_cast<uint32_t>(p.x.row_stride / x_unit / 8);
  params.slots_per_row = Divisor(p.gather_divisor);
  params.out_row_bytes = has_even_rows(p) ? 2 * std::max<int64_t>(p.out.row_stride, 8) : 0;

  const auto groups = [&](const Matrices& m, int unit) {
    return TensorMapDim{m.group_stride ? p.num_groups : 1, m.group_stride / unit, 1};
  };
  const TensorMapDim depth{params.length / Tile::kPacking, 1,
                           Tile::kDepth / Tile::kPacking / Tile::kWeightSlabs};
  const TensorMapDim experts = groups(p.weight, weight_unit);
  const int64_t row = p.weight.row_stride / weight_unit;
  if (p.transposed) {
    params.weight_map =
        make_tensor_map(p.weight.data, {{p.n, 1, 64}, {p.k, row, kSlabDepth}, experts});
  } else if (p.gated) {
    const TensorMapDim runs{p.n / kGateRun, kGateRun * row, tile.width / (2 * kGateRun)};
    params.weight_map = make_tensor_map(
        p.weight.data, {depth, {kGateRun, row, kGateRun}, {2, p.n * row, 2}, runs, experts});
  } else {
    params.weight_map = make_tensor_map(p.weight.data, {depth, {p.n, row, tile.width}, experts});
  }
  if (!params.gathers) {
    params.stage_bytes += tile.rows * Tile::kDepth * 2;
    const TensorMapDim rows{p.num_rows, p.x.row_stride / x_unit, params.share};
    params.x_map =
        make_tensor_map(p.x.data, {{params.length, 1, kSlabDepth}, rows, groups(p.x, x_unit)});
  }
  return params;
}

template <class Tile>
void start_product(const GemmParams& p, const Launch& launch) {
  const HopperParams params = describe_to_tma<Tile>(p, launch.device);
  const int cluster = params.cluster * params.split;
  int64_t clusters = int64_t{p.max_tiles} * params.across;
  if (params.split == 1) clusters = least<int64_t>(clusters, launch.device.num_units / cluster);
  dispatch_16_bit(p.dtype, [&](auto type) {
    simt::launch_grid(gemm_kernel<type_of<decltype(type)>, Tile>,
                      {clusters * cluster, Tile::kThreads, sizeof(typename Tile::Shared), cluster},
                      launch, params);
  });
}

}  // namespace opforge::sm90
