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
  static constexpr int kWeightRows = Tile::kWeightRows, kTileK = Tile::kTileK;
  /// The widest tile is multiplied in two halves.
  static constexpr int kN = least(kWeightRows, 128), kHalves = kWeightRows / kN;
  static constexpr int kPairs = kWeightRows / 4;  ///< Of a thread's accumulators.
  static constexpr int kStageBytes = sizeof(typename Tile::Stage);
  using Part = float[kN / 2];

 public:
  OPFORGE_DEVICE Fp8Consumer(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p),
        shared_(shared),
        index_(index),
        release_(shared.pipeline, 1),
        stage_(descriptor(shared.stage(p, 0).weights[0])) {}

  OPFORGE_DEVICE void run(TileScheduler& scheduler) {
    for (; scheduler.has_work(); scheduler.advance()) {
      const RowTile tile = scheduler.work().tile;
      if (64 * index_ >= tile.rows) {
        sit_out();
        continue;
      }
      const Destination destination(p_, tile, warp_row() + lane() % 16);
      multiply();
      const Work work = scheduler.work();
      if (p_.bias.data) add_bias(work);
      if (p_.gated) apply_gates();
      if constexpr (kHalves == 2) {
        if (p_.out_scales) {
          store_quantised(work, destination.row(p_));
          continue;
        }
      }
      if (p_.out_row_bytes > 0) {
        store(work, destination.row(p_));
      } else if (p_.has_float_out) {
        store_singly<float>(work, destination.row(p_));
      } else {
        store_singly<T>(work, destination.row(p_));
      }
    }
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }
  OPFORGE_DEVICE int warp_row() const { return 64 * index_ + thread() / 32 * 16; }

  /// The tensor cores' accumulators are too coarse to run on, so each stage's are scaled and added
  /// in float32 while the other consumer multiplies. That leaves no time for anything else, which
  /// is therefore done behind this consumer's own MMAs.
  OPFORGE_DEVICE void multiply() {
    const float* token_scales = shared_.token_scales[warp_row() + lane() / 4];
    Part part;
    shared_.pipeline.await_full(at_);
    start(part, 0);
#pragma unroll
    for (float& sum : acc_) sum = 0;
    pin(acc_);
#pragma unroll 1
    for (int k = kTileK;; k += kTileK) {
      const float by_token[2] = {token_scales[place_],
                                 token_scales[place_ + 8 * (Tile::kScaleRing + 4)]};
      const simt::Vector<float, 4> by_run = simt::load<4>(&shared_.weight_scales[at_.stage][0]);
      const auto promote = [&](int half) {
        pin(part);
#pragma unroll
        for (int i = 0; i < kN / 2; ++i)
          acc_[kN / 2 * half + i] += part[i] * (by_token[i / 2 % 2] * by_run[2 * half + i / 4 % 2]);
      };
      const int stage = at_.stage;
      if constexpr (kHalves == 2) {
        cute::warpgroup_wait<0>();
        promote(0);
        start(part, 1);
      }
      advance();
      const bool is_ready = shared_.pipeline.is_full(at_) && k < p_.length;
      cute::warpgroup_wait<0>();
      promote(kHalves - 1);
      if (!is_ready) {
        release_(stage);
        if (k >= p_.length) break;
        shared_.pipeline.await_full(at_);
      }
      start(part, 0);
      release_(stage, is_ready);
    }
    end_tile();
  }

  /// Starts this stage's MMAs for one half of the weights.
  OPFORGE_DEVICE void start(Part& part, int half) const {
    const uint32_t weights = kN / 16 * half * kNext16Rows;
    const uint32_t tokens = (kWeightRows / 16 + 4 * index_) * kNext16Rows;
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma_fp8<kN>(part, moved(stage_, tokens + i * kNext16Columns),
                    moved(stage_, weights + i * kNext16Columns), i > 0);
    }
    cute::warpgroup_commit_batch();
  }

  OPFORGE_DEVICE void advance() {
    at_.advance();
    stage_ = moved(stage_, (at_.stage ? 1 : 1 - Tile::kStages) * (kStageBytes / 16));
    place_ = (place_ + 1) % Tile::kScaleRing;
  }

  OPFORGE_DEVICE void end_tile() { place_ = round_up(place_, 4u) % Tile::kScaleRing; }

  /// For a tile that has no rows for this consumer.
  OPFORGE_DEVICE void sit_out() {
#pragma unroll 1
    for (int k = 0; k < p_.length; k += kTileK, advance()) {
      shared_.pipeline.await_full(at_);
      release_(at_.stage);
    }
    end_tile();
  }

  /// Leaves the results in the first half of the accumulators.
  OPFORGE_DEVICE void apply_gates() {
    with_activation(p_.activation, [&](auto kind) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int gate = i / 4 * 8 + i % 4;
        acc_[i] = act_and_mul<kind, simt::Math>(acc_[gate], acc_[gate + 4]);
      }
    });
  }

  OPFORGE_DEVICE void add_bias(const Work& work) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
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

  /// Lane r has the `destination` of the warp's row r. Returns those that regroup() gives a lane.
  static OPFORGE_DEVICE simt::Vector<int, 4> regrouped_rows(int destination) {
    simt::Vector<int, 4> rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = simt::shuffle(destination, 4 * i + lane() / 8);
    return rows;
  }

  OPFORGE_DEVICE void store(const Work& work, int destination) {
    const simt::Vector<int, 4> rows = regrouped_rows(destination);
    const int column = work.column + lane() % 8 * 8;
    const int end = kN < 128 ? least(p_.n, work.column + p_.columns) : p_.n;
    T* top = p_.out.row<T>(work.tile.group, 0) + column;
#pragma unroll
    for (int first = 0; first < kWeightRows; first += 64) {
      if (first == kWeightRows / 2 && p_.gated) break;
      regroup(
          [&](int chunk, int h) {
            const float* s = &acc_[first / 2 + 4 * (chunk % (kN / 8)) + 2 * h];
            return simt::convert_pair<T>(s[0], s[1]);
          },
          [&](int i, uint4 chunk) {
            store_if(rows[i] >= 0 && column + first < end, top + first, rows[i], p_.out_row_bytes,
                     chunk);
          });
    }
  }

  /// Straight from the accumulators.
  template <class Out>
  OPFORGE_DEVICE void store_singly(const Work& work, int destination) {
    const int first = lane() % 4 * 2, columns = least(p_.columns, p_.n - work.column) - first;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = simt::shuffle(destination, 8 * h + lane() / 4);
      Out* to = reinterpret_cast<Out*>(p_.out.row<T>(work.tile.group, row)) + work.column + first;
      const int end = row < 0 ? 0 : columns;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < end) to[column] = simt::round_to<Out>(acc_[i / 2 * 4 + 2 * h + i % 2]);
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
    const simt::Vector<int, 4> rows = regrouped_rows(destination);
    const int column = work.column + lane() % 8 * 16;
    regroup(
        [&](int chunk, int h) {
          const auto pair = [&](const float* s) -> uint32_t {
            return simt::convert_fp8_pair(s[0] * inverses[h], s[1] * inverses[h]);
          };
          return pair(&acc_[8 * chunk + 2 * h]) | pair(&acc_[8 * chunk + 2 * h + 4]) << 16;
        },
        [&](int i, uint4 c) {
          // The words' low halves are the first eight results.
          store_if(rows[i] >= 0 && column < p_.n, p_.out.row<Fp8>(0, 0) + column, rows[i], p_.n,
                   {__byte_perm(c.x, c.y, 0x5410), __byte_perm(c.z, c.w, 0x5410),
                    __byte_perm(c.x, c.y, 0x7632), __byte_perm(c.z, c.w, 0x7632)});
        });
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  typename Pipeline<Tile::kStages>::Releaser release_;
  Cursor<Tile::kStages> at_;
  uint64_t stage_;      ///< The descriptor of its weights, which its tokens follow.
  unsigned place_ = 0;  ///< In the rows of token_scales.
  float acc_[2 * kPairs];
};

}  // namespace opforge::sm90
