// The Hopper GEMM's consumers for e4m3 on both sides, with the block scales and the promotion to
// float32 of DeepSeek-V3 (DeepSeek-AI, 2024).
//
// This is not swap-AB: tokens are wgmma's 64-row operand. A thread then needs only two tokens'
// scales, and a warp holds whole runs of 128 results, which it can quantise for a further GEMM.
#pragma once

#include "ops/gemm/hopper/epilogue.cuh"

namespace opforge::sm90 {

template <class T, class Tile>
class Fp8Consumer {
  static constexpr int kHalves = Tile::kWeightRows / 128, kTileK = Tile::kTileK;
  /// The stages whose weights' scales a warp holds: four for each, one to a lane.
  static constexpr int kBatch = 8;

 public:
  OPFORGE_DEVICE Fp8Consumer(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p), shared_(shared), index_(index), release_(shared.pipeline, 1) {}

  OPFORGE_DEVICE void run(TileScheduler& scheduler) {
    load_weight_scales(scheduler.work(), 0);
    for (; scheduler.has_work(); scheduler.advance()) {
      const Work& work = scheduler.work();
      if (64 * index_ >= simt::shuffle(work.tile.rows, 0)) {
        load_weight_scales(scheduler.ahead(), 0);
        sit_out();
        continue;
      }
      const Destination destination(p_, work.tile, warp_row() + lane() % 16);
      multiply(work);
      load_weight_scales(scheduler.ahead(), 0);
      if (p_.bias.data) add_bias(work);
      if (p_.gated) apply_gates();
      if (kHalves == 2 && p_.out_scales) {
        store_quantised(work, destination.row(p_));
      } else {
        store(work, destination.row(p_));
      }
    }
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }
  OPFORGE_DEVICE int warp_row() const { return 64 * index_ + thread() / 32 * 16; }

  /// Starts loading a batch from `k`. Each half of the tile has one scale for its even runs of
  /// eight rows and one for its odd runs, which are the up rows of a gated GEMM.
  OPFORGE_DEVICE void load_weight_scales(const Work& work, int k) {
    const WeightRow row = p_.weight_row<Fp8, Format::fp8>(
        work.tile.group, work.column + columns_of(p_, lane() / 16 * 128),
        p_.gated && lane() / kBatch % 2);
    __builtin_assume(__isGlobal(row.scales));
    next_scale_ = p_.weight.load_scale<Format::fp8>(
        row, 2 * least(k + lane() % kBatch * kTileK, p_.length - 1));
  }

  /// The tensor cores' accumulators are too coarse to run on, so each stage's are scaled and added
  /// in float32, while the other consumer multiplies.
  OPFORGE_DEVICE void multiply(const Work& work) {
#pragma unroll
    for (float& sum : acc_) sum = 0;
    float weight_scale = 0;
#pragma unroll 1
    for (int step = 0; step * kTileK < p_.length; ++step, at_.advance()) {
      if (step % kBatch == 0) {
        weight_scale = p_.weight.decode_scale<Format::fp8>(next_scale_).factor;
        if ((step + kBatch) * kTileK < p_.length)
          load_weight_scales(work, (step + kBatch) * kTileK);
      }
      if (step % 4 == 0) scales_at_.advance();
      const auto& stage = shared_.stage(p_, at_.stage);
      shared_.pipeline.await_full(at_);
      const auto* scales = &shared_.token_scales[scales_at_.stage][warp_row() + lane() / 4];
      const float by_token[2] = {scales[0][step % 4], scales[8][step % 4]};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        float part[64];
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wgmma_fp8<128>(part, descriptor(stage.tokens[0], 64 * index_) + i * kNext16Columns,
                         descriptor(stage.weights[0], 128 * half) + i * kNext16Columns, i > 0);
        }
        cute::warpgroup_commit_batch();

        const auto of_runs = [&](int odd) {
          return simt::shuffle(weight_scale, (2 * half + odd) * kBatch + step % kBatch);
        };
        const float by_run[2] = {of_runs(0), of_runs(1)};
        cute::warpgroup_wait<0>();
        pin(part);
        if (half == kHalves - 1) release_(at_.stage);
#pragma unroll
        for (int i = 0; i < 64; ++i)
          acc_[64 * half + i] += part[i] * (by_token[i / 2 % 2] * by_run[i / 4 % 2]);
      }
    }
  }

  /// For a tile that has no rows for this consumer.
  OPFORGE_DEVICE void sit_out() {
    for (int step = 0; step * kTileK < p_.length; ++step, at_.advance()) {
      if (step % 4 == 0) scales_at_.advance();
      shared_.pipeline.await_full(at_);
      release_(at_.stage);
    }
  }

  /// Leaves the results in the first half of the accumulators.
  OPFORGE_DEVICE void apply_gates() {
    with_activation(p_.activation, [&](auto kind) {
#pragma unroll
      for (int i = 0; i < 32 * kHalves; ++i) {
        const int gate = i / 4 * 8 + i % 4;
        acc_[i] = act_and_mul<kind, simt::Math>(acc_[gate], acc_[gate + 4]);
      }
    });
  }

  OPFORGE_DEVICE void add_bias(const Work& work) {
#pragma unroll
    for (int i = 0; i < 32 * kHalves; ++i) {
      const int column = work.column + columns_of(p_, i / 4 * 16) + lane() % 4 * 2 + i % 2;
      const float bias = simt::paired_bias<T>(p_, work.tile.group, column, 8, i / 2 % 2);
      acc_[i / 2 * 4 + i % 2] += bias;
      acc_[i / 2 * 4 + i % 2 + 2] += bias;
    }
  }

  /// Regroups 128 bytes of the warp's 16 rows, so that stores fill whole lines. `word(chunk, h)` is
  /// this lane's quarter of a chunk of its row h. Calls use(i, chunk) with chunk lane % 8 of row
  /// 4i + lane / 8.
  template <class Word, class Use>
  OPFORGE_DEVICE void regroup(Word word, Use use) {
    auto* buffer = reinterpret_cast<SwizzledTile<16>*>(shared_.transposed[index_]) + thread() / 32;
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 2) {
      cute::SM90_U32x4_STSM_N::copy(
          word(chunk, 0), word(chunk, 1), word(chunk + 1, 0), word(chunk + 1, 1),
          *reinterpret_cast<cute::uint128_t*>(buffer->at(lane() % 16, chunk + lane() / 16)));
    }
    __syncwarp();
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks[i] = *buffer->at(4 * i + lane() / 8, lane() % 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) use(i, chunks[i]);
  }

  /// Lane r has the `destination` of the warp's row r.
  OPFORGE_DEVICE void store(const Work& work, int destination) {
    if (p_.has_float_out) return store_floats(work, destination);
    T* rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = simt::shuffle(destination, 4 * i + lane() / 8);
      rows[i] = row < 0 ? nullptr : p_.out.row<T>(work.tile.group, row);
    }
#pragma unroll
    for (int first = 0; first < Tile::kWeightRows; first += 64) {
      if (first >= p_.columns) break;
      const int column = work.column + first + lane() % 8 * 8;
      const bool whole = p_.out.vector >= 8 && column + 8 <= p_.n;
      regroup(
          [&](int chunk, int h) {
            const float* s = &acc_[first / 2 + 4 * chunk + 2 * h];
            return simt::convert_pair<T>(s[0], s[1]);
          },
          [&](int i, uint4 chunk) {
            if (rows[i]) store_chunk(rows[i] + column, chunk, whole, p_.n - column);
          });
    }
  }

  OPFORGE_DEVICE void store_floats(const Work& work, int destination) {
    const int first = lane() % 4 * 2, columns = least(p_.columns, p_.n - work.column) - first;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = simt::shuffle(destination, 8 * h + lane() / 4);
      float* to = reinterpret_cast<float*>(p_.out.row<T>(0, row)) + work.column + first;
#pragma unroll
      for (int i = 0; i < 32 * kHalves; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (row >= 0 && column < columns) to[column] = acc_[i / 2 * 4 + 2 * h + i % 2];
      }
    }
  }

  /// As store(), for the 128 results of a gated tile.
  OPFORGE_DEVICE void store_quantised(const Work& work, int destination) {
    float inverses[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float largest = 0;
#pragma unroll
      for (int i = 2 * h; i < 64; i += 4)
        largest = fmaxf(largest, fmaxf(fabsf(acc_[i]), fabsf(acc_[i + 1])));
      const float scale = QuantizeParams::scale_for(simt::warp_reduce(largest, simt::Larger{}, 4));
      inverses[h] = 1 / scale;
      const int64_t row = simt::shuffle(destination, 8 * h + lane() / 4);
      if (row >= 0 && lane() % 4 == 0)
        p_.out_scales[row * scales_per_row(p_.n) + work.column / kFp8Block] = scale;
    }
    const int column = work.column + lane() % 8 * 16;
    regroup(
        [&](int chunk, int h) {
          const auto pair = [&](const float* s) -> uint32_t {
            return simt::convert_fp8_pair(s[0] * inverses[h], s[1] * inverses[h]);
          };
          return pair(&acc_[8 * chunk + 2 * h]) | pair(&acc_[8 * chunk + 2 * h + 4]) << 16;
        },
        [&](int i, uint4 c) {
          const int row = simt::shuffle(destination, 4 * i + lane() / 8);
          if (row < 0 || column >= p_.n) return;
          // The words' low halves are the first eight results.
          *reinterpret_cast<uint4*>(p_.out.row<Fp8>(0, row) + column) = {
              __byte_perm(c.x, c.y, 0x5410), __byte_perm(c.z, c.w, 0x5410),
              __byte_perm(c.x, c.y, 0x7632), __byte_perm(c.z, c.w, 0x7632)};
        });
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  typename Pipeline<Tile::kStages>::Releaser release_;
  Cursor<Tile::kStages> at_, scales_at_;
  ScaleBits next_scale_ = {};  ///< Not yet decoded.
  float acc_[64 * kHalves];
};

}  // namespace opforge::sm90
