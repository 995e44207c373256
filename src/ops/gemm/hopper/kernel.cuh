// GEMM on Hopper: persistent and warp-specialised, after CUTLASS's cooperative kernel and DeepGEMM.
//
// It is swap-AB: weights are wgmma's 64-row operand and tokens the other, whose width each tile
// picks at run time. An expert is therefore padded to 8 rows, not to a whole tile. Where tiles are
// too few for the card, a cluster does split-K and adds up through distributed shared memory.
//
//   Tile      32 to 256 weight rows by 16 to 256 tokens by 64 to 256 of K, as tuning.cc chooses
//   Pipeline  One producer warpgroup and up to three consumers, with 4 to 12 stages. Weights come
//             by TMA, and tokens too unless cp.async gathers them. A cluster of two multicasts
//             either
#pragma once

#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/mainloop.cuh"
#include "ops/gemm/hopper/mainloop_fp8.cuh"
#include "ops/gemm/hopper/producer_fp8.cuh"

namespace opforge::sm90 {

/// cluster_sync() without its fence, which would wait for all global stores.
OPFORGE_DEVICE void meet_cluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class T, class Tile>
OPFORGE_DEVICE void consume(const HopperParams& p, typename Tile::Shared& shared, int index,
                            TileScheduler& scheduler) {
  Mainloop<T, Tile> mainloop(p, shared, index);
  typename Tile::Accumulators acc = {};
  const int offset = columns_of(p, index * Tile::kMmas * 64);
  const auto prepare = [&](const Work& work) {
    mainloop.prepare(work.tile.group, work.column + offset);
  };
  prepare(scheduler.work());
  for (; scheduler.has_work(); scheduler.advance()) {
    const RowTile tile = scheduler.work().tile;
    Epilogue<T, Tile> epilogue(p, shared, index, tile);
    mainloop.multiply(acc, tile.rows);
    const Work own{tile, scheduler.work().column + offset};
    if (Tile::kSplitsK && p.split_k > 1) return epilogue.add_up_and_write(acc[0], own);
    prepare(scheduler.ahead());
    epilogue.write(acc, own);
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
    if (p.tickets) shared.queue.init();
    shared.pipeline.init(1 + Tile::kFp8 + all_produce * kWarpgroup,
                         Tile::kConsumers * (Tile::kDequantizes ? kWarpgroup : 4 * p.cluster));
  }
  prefetch_early_weights<T, Tile>(p);
  // Only a grouped GEMM needs the preceding kernel's results to find its operands.
  if (p.grouped()) simt::pdl_wait_and_launch();
  TileScheduler scheduler(p, shared.queue);
  p.cluster > 1 ? meet_cluster() : __syncthreads();
  if (!p.grouped()) simt::pdl_wait_and_launch();

  constexpr int kProducerRegisters = Tile::kFormat == Format::plain ? 56 : 72;
  if (warpgroup == 0) {
    if constexpr (Tile::kConsumers > 1) shrink_registers<kProducerRegisters>();
    if constexpr (Tile::kFp8) {
      p.gathers ? produce_fp8<Tile, true>(p, shared, scheduler)
                : produce_fp8<Tile, false>(p, shared, scheduler);
    } else if (p.gathers) {
      produce_gathering<Tile>(p, shared, scheduler);
    } else if (warp_index() < Tile::kLoaders) {
      produce<Tile>(p, shared, scheduler);
    }
  } else {
    if constexpr (Tile::kConsumers > 1)
      grow_registers<(512 - kProducerRegisters) / Tile::kConsumers / 8 * 8>();
    if constexpr (Tile::kFp8) {
      Fp8Consumer<T, Tile>(p, shared, warpgroup - 1).run(scheduler);
    } else {
      consume<T, Tile>(p, shared, warpgroup - 1, scheduler);
    }
  }
  // The other CTA may still be arriving on this one's barriers.
  if (p.cluster > 1) meet_cluster();
}

template <class Tile>
HopperParams describe_to_tma(const GemmParams& p, const DeviceInfo& device) {
  const HopperTile tile = p.hopper;
  HopperParams params{p};
  // The strides of quantised values count bytes.
  const int x_unit = Tile::kFp8 ? 2 : 1, weight_unit = Tile::kFormat == Format::plain ? 1 : 2;
  params.length = p.k / x_unit;
  params.part_length = round_up(ceil_div(params.length, tile.split_k), Tile::kTileK);
  params.split_k = ceil_div(params.length, params.part_length);
  params.split_share = ceil_div(tile.rows, 8 * params.split_k);
  params.cluster = tile.cluster;
  if (!draws_tickets(p, tile, device)) params.tickets = nullptr;
  params.ticket_k = std::max(ceil_div(params.length, Tile::kTileK) - kTicketLead, 0) * Tile::kTileK;
  params.lone_rows = lone_tile_rows(p, tile);
  params.early = early_weights(p, tile, device);
  params.stage_stride = sizeof(typename Tile::Stage);
  if (Tile::kTrims) params.stage_stride -= (Tile::kTokens - std::max(tile.rows, 16)) * kAtomK * 2;
  params.stages = std::min(Tile::kPipelineBytes / params.stage_stride, Tile::kStages);
  const int tall = tile.shares_weights ? tile.cluster : 1, wide = tile.cluster / tall;
  const int weight_share = tile.width / tall, token_share = tile.rows / wide;
  params.share = tile.shares_weights ? weight_share : token_share;
  params.stage_bytes = sizeof(Tile::Stage::weights) / Tile::kWeightRows * tile.width;
  params.columns = columns_of(p, tile.width);
  const bool shifts = Tile::kFormat == Format::plain && p.n % 8 == 0 && p.n >= params.columns;
  params.last_column = shifts ? p.n - params.columns : INT32_MAX;
  params.across = ceil_div(p.n, params.columns * wide);
  params.raster_group = ceil_div(raster_group_of(p, tile, device), tall);
  params.raster_tiles = Divisor(params.raster_group * params.across);
  params.gathers = gathers_tokens(p, tile);
  params.row_chunks = static_cast<uint32_t>(p.x.row_stride / x_unit / 8);
  params.slots_per_row = Divisor(p.gather_divisor);
  params.out_row_bytes =
      has_even_rows(p) && !p.has_float_out ? 2 * std::max<int64_t>(p.out.row_stride, 8) : 0;

  const auto groups = [&](const Matrices& m, int unit) {
    return TensorMapDim{m.group_stride ? p.num_groups : 1, m.group_stride / unit, 1};
  };
  const TensorMapDim along_k{params.length / Tile::kPacking, 1,
                             Tile::kTileK / Tile::kPacking / Tile::kWeightAtoms};
  const TensorMapDim experts = groups(p.weight, weight_unit);
  const int64_t row = p.weight.row_stride / weight_unit;
  if (p.transposed) {
    params.weight_map = make_tensor_map(p.weight.data, {{p.n, 1, 64}, {p.k, row, kAtomK}, experts});
  } else if (p.gated) {
    const TensorMapDim runs{p.n / kGateRun, kGateRun * row, tile.width / (2 * kGateRun)};
    params.weight_map = make_tensor_map(
        p.weight.data, {along_k, {kGateRun, row, kGateRun}, {2, p.n * row, 2}, runs, experts});
  } else {
    params.weight_map =
        make_tensor_map(p.weight.data, {along_k, {p.n, row, weight_share}, experts});
  }
  if (!params.gathers) {
    params.stage_bytes += tile.rows * Tile::kTileK * 2;
    const TensorMapDim rows{p.num_rows, p.x.row_stride / x_unit, token_share};
    params.x_map =
        make_tensor_map(p.x.data, {{params.length, 1, kAtomK}, rows, groups(p.x, x_unit)});
  }
  return params;
}

template <class Tile>
void launch_gemm(const GemmParams& p, const Launch& launch) {
  const HopperParams params = describe_to_tma<Tile>(p, launch.device);
  const int cluster = params.cluster * params.split_k;
  int64_t clusters = int64_t{p.max_tiles >> p.hopper.shares_weights} * params.across;
  if (params.split_k == 1) clusters = least<int64_t>(clusters, launch.device.num_units / cluster);
  dispatch_16_bit(p.dtype, [&](auto type) {
    simt::launch_grid(gemm_kernel<type_of<decltype(type)>, Tile>,
                      {clusters * cluster, Tile::kThreads, sizeof(typename Tile::Shared), cluster},
                      launch, params);
  });
}

}  // namespace opforge::sm90
