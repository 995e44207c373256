// The product on Hopper: persistent, with one producer and one or two consumer warpgroups.
//
// Weights are the MMA's 64-row operand and tokens its other one, whose size each tile picks at run
// time. A group is therefore padded to 16 rows, not to a whole tile. Where tiles are too few
// for the card, a cluster splits each one along k.
#pragma once

#include "ops/gemm/hopper_loads.cuh"
#include "ops/gemm/hopper_products.cuh"
#include "ops/gemm/hopper_stores.cuh"

namespace opforge::sm90 {

template <class T, class Tile>
OPFORGE_DEVICE void consume(const HopperParams& p, typename Tile::Shared& shared, int index) {
  Multiplier<T, Tile> multiplier(p, shared, index);
  typename Tile::Sums sums = {};
  const int offset = columns_of(p, index * Tile::kBlocks * 64);
  Schedule<Tile> schedule(p);
  const auto prepare = [&] {
    multiplier.prepare(schedule.ahead().tile.group, schedule.ahead().column + offset);
  };
  prepare();
  for (Work work; schedule.next(work);) {
    work.column += offset;
    Writer<T, Tile> writer(p, shared, index, work.tile);
    multiplier.multiply(sums, simt::shuffle(work.tile.rows, 0));
    prepare();
    writer.write(sums, work);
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
        1 + p.gathers * kWarpgroup + Tile::kFp8 * kScalingThreads,
        Tile::kConsumers * (Tile::kFormat == Format::plain ? 4 * p.cluster : kWarpgroup));
  }
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();
  simt::await_predecessor();

  if (warpgroup == 0) {
    if constexpr (Tile::kConsumers > 1) shrink_registers<56>();
    if (all_produce) {
      produce_gathering<Tile>(p, shared);
    } else if (threadIdx.x == 0) {
      produce<Tile>(p, shared);
    }
    __syncwarp();
  } else {
    if constexpr (Tile::kConsumers > 1) grow_registers<224>();
    consume<T, Tile>(p, shared, warpgroup - 1);
  }
  // The other block may still be arriving on this one's barriers.
  if (p.cluster > 1) cute::cluster_sync();
}

template <class Tile>
HopperParams describe_to_tma(const GemmParams& p, HopperTile tile, const DeviceInfo& device) {
  HopperParams params{p};
  // The strides of quantised values count bytes.
  const int x_unit = Tile::kFp8 ? 2 : 1, weight_unit = Tile::kFormat == Format::plain ? 1 : 2;
  params.length = p.k / x_unit;
  params.part_length =
      round_up(ceil_div(params.length, tile.split), Tile::kDepth * (Tile::kFp8 ? 4 : 1));
  params.split = ceil_div(params.length, params.part_length);
  params.cluster = tile.cluster;
  params.lone_rows = lone_tile_rows(p, tile);
  params.stage_bytes = sizeof(Tile::Stage::weights);
  params.band = band_height(p, tile, device);
  params.gathers = gathers_tokens(p, tile);
  params.row_chunks = static_cast<uint32_t>(p.x.row_stride / x_unit / 8);
  params.slots_per_row = Divisor(p.gather_divisor);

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
    constexpr int kRun = Tile::kGateRun;
    const TensorMapDim runs{p.n / kRun, kRun * row, tile.weight_rows / (2 * kRun)};
    params.weight_map = make_tensor_map(
        p.weight.data, {depth, {kRun, row, kRun}, {2, p.n * row, 2}, runs, experts});
  } else {
    params.weight_map =
        make_tensor_map(p.weight.data, {depth, {p.n, row, tile.weight_rows}, experts});
  }
  if (!params.gathers) {
    params.stage_bytes += tile.rows * Tile::kDepth * 2;
    const TensorMapDim rows{p.num_rows, p.x.row_stride / x_unit, tile.rows / tile.cluster};
    params.x_map =
        make_tensor_map(p.x.data, {{params.length, 1, kSlabDepth}, rows, groups(p.x, x_unit)});
  }
  return params;
}

template <class Tile>
void start_product(const GemmParams& p, HopperTile tile, const Launch& launch) {
  const HopperParams params = describe_to_tma<Tile>(p, tile, launch.device);
  const int cluster = params.cluster * params.split;
  int64_t clusters = simt::count_blocks(p, tile.weight_rows * tile.cluster);
  if (params.split == 1) clusters = least<int64_t>(clusters, launch.device.num_units / cluster);
  dispatch_16_bit(p.dtype, [&](auto type) {
    simt::launch_grid(gemm_kernel<type_of<decltype(type)>, Tile>,
                      {clusters * cluster, Tile::kThreads, sizeof(typename Tile::Shared), cluster},
                      launch, params);
  });
}

}  // namespace opforge::sm90
