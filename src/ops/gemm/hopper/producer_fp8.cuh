// The Hopper GEMM's producer warpgroup for e4m3 on both sides. It brings in the block scales too,
// so that the consumers find all that a stage needs in shared memory.
#pragma once

#include "ops/gemm/hopper/producer.cuh"

namespace opforge::sm90 {

/// By one warp, which holds a tile's weights' scales for kBatch of its stages, four for each, one
/// to a lane, and loads those of the next batch meanwhile.
template <class Tile>
class WeightScaleLoader {
 public:
  static constexpr int kBatch = 8, kStride = Tile::kLoaders * Tile::kTileK;
  static constexpr int kBatchK = kBatch * kStride;

  OPFORGE_DEVICE WeightScaleLoader(const HopperParams& p, const Work& work)
      : p_(p),
        row_(p.weight_row<Fp8, Format::fp8>(work.tile.group,
                                            work.column + columns_of(p, lane() / 16 * 128),
                                            p.gated && lane() / kBatch % 2)) {}

  /// For each of its stages in turn, once its copies are under way.
  OPFORGE_DEVICE void write(simt::Vector<float, 4>& scales, unsigned k) {
    if (k % kBatchK < kStride) held_ = p_.weight.decode_scale<Format::fp8>(coming_).factor;
    if (lane() % kBatch == k / kStride % kBatch) scales[lane() / kBatch] = held_;
    __syncwarp();
  }

  /// Starts loading the batch from `k`, if there is one.
  OPFORGE_DEVICE void load(unsigned k) {
    if (k % kBatchK >= kStride || k >= p_.length) return;
    __builtin_assume(__isGlobal(row_.scales));
    coming_ = p_.weight.load_scale<Format::fp8>(
        row_, 2 * least<int>(k + lane() % kBatch * kStride, p_.length - 1));
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }

  const HopperParams& p_;
  WeightRow row_;
  ScaleBits coming_ = {};  ///< Not yet decoded.
  float held_ = 0;
};

/// The first kLoaders pairs of warps take the stages in turn: one starts the TMA loads, and the
/// other writes the weights' scales.
template <class Tile, bool kGathers>
OPFORGE_DEVICE void produce_fp8(const HopperParams& p, typename Tile::Shared& shared,
                                TileScheduler& scheduler) {
  const unsigned pair = warp_index() / 2;
  const bool writes_scales = warp_index() % 2;
  Cursor<Tile::kStages> at;
  unsigned place = 0;  // In the rows of token_scales.
  for (; scheduler.has_work(); scheduler.deal_and_advance()) {
    const Work work = scheduler.work();
    const TileLoader<Tile> loader(p, work);
    WeightScaleLoader<Tile> weight_scales(p, work);
    if (writes_scales && pair < Tile::kLoaders) weight_scales.load(pair * Tile::kTileK);
    // Were the others to read the last row's scales, all CTAs would queue for one line of the L2.
    const bool has_row = threadIdx.x < work.tile.rows;
    const int row = work.tile.begin + least<int>(threadIdx.x, work.tile.rows - 1);
    const int slot = kGathers && p.gather ? p.gather[row] : row;
    const TokenGatherer<Tile> gatherer(p, kGathers ? work.tile : RowTile{});
    const float* token_scales =
        p.x_scales + int64_t{p.slots_per_row.divide(slot)} * scales_per_row(p.k);
#pragma unroll 1
    for (unsigned k = 0; k < p.length; k += Tile::kTileK, at.advance()) {
      auto& stage = shared.stage(p, at.stage);
      const unsigned step = k / Tile::kTileK;
      const bool has_turn = step % Tile::kLoaders == pair;
      shared.pipeline.await_empty(at);
      if (has_turn && !writes_scales && cute::elect_one_sync()) {
        uint64_t* barrier = shared.pipeline.expect(at, p.stage_bytes);
        loader.load_weights(stage, barrier, k);
        if (!kGathers) loader.load_tokens(stage, barrier, k);
      }
      if (kGathers) gatherer.load(stage, k);
      if (step % 4 == 0) {
        sm80::copy_async(&shared.token_scales[threadIdx.x][place], token_scales + step, has_row);
        place = (place + 4) % Tile::kScaleRing;
      }
      shared.pipeline.arrive_after_copies(at);
      if (has_turn && writes_scales) {
        weight_scales.write(shared.weight_scales[at.stage], k);
        if (cute::elect_one_sync()) shared.pipeline.arrive(at);
        weight_scales.load(k + weight_scales.kBatchK);
      }
      scheduler.draw_ticket(k);
    }
  }
  sm80::await_all_copies();
}

}  // namespace opforge::sm90
