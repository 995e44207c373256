// The mainloop of short-KV attention: one CTA takes 16 rows through a few steps of 64 keys, with
// its warps splitting each step by keys for Q K^T and by channels for P V.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/tiles.cuh"

namespace opforge::sm80 {

inline constexpr int kWarpChannels = 32;

template <int kDim>
struct ShortKvShared {
  HeadTile<kShortKvRows, kDim> q;
  HeadTile<kShortKvKeys, kDim> keys, values;
  float4 scores[kShortKvKeys / 8][32];  ///< As an MMA leaves them.
};

static_assert(sizeof(ShortKvShared<kMaxNarrowHeadDim>) <= kSplitKvSharedBytes);

/// With kSplit, 2^parts_shift consecutive CTAs share a row block, and take its steps in turn.
template <class T, int kDim, bool kSplit = false>
class ShortKv {
  static constexpr int kRows = kShortKvRows, kKeys = kShortKvKeys, kChannels = kWarpChannels;
  static constexpr int kWarps = kDim / kChannels, kShare = kKeys / kWarps;

 public:
  OPFORGE_DEVICE explicit ShortKv(const ShortKvParams& p)
      : p_(p), shared_(*aligned_shared<ShortKvShared<kDim>>()) {}

  /// Finds the CTA's rows and starts its first copies. The way there leads through two loads, so it
  /// is taken while the preceding kernel runs, and again if their values then differ.
  OPFORGE_DEVICE void start() {
    // Later rows see more keys, and so come first.
    const int index = (gridDim.x - 1 - blockIdx.x) >> parts_shift();
    const int first_row = p_.all_heads.divide(index) * kRows, head = p_.all_heads.remainder(index);
    const int sequence = head / p_.num_kv_heads;
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      const Sequence seq = p_.sequence(sequence);
      block_ = {seq, head - sequence * p_.num_kv_heads, first_row,
                least(kRows, seq.q_len * p_.gqa_ratio - first_row)};
      seen_ = block_.rows > 0 ? p_.seen_by_any(block_) : KeyRange{};
      const KeyPlace place = look_up(first_key());
      const void *key = p_.keys.at(place, block_.kv_head),
                 *value = p_.values.at(place, block_.kv_head);
      constexpr int kPerRow = kDim / kRows;
      const T* query = p_.row_of<T>(p_.q, block_, threadIdx.x / kPerRow);
      if (is_guess && kSplit) prefetch(place);
      if (is_guess) simt::pdl_wait_and_launch();
#pragma unroll
      for (int chunk = threadIdx.x % kPerRow, i = 0; i < 2; ++i, chunk += kPerRow) {
        copy_async(shared_.q.at(threadIdx.x / kPerRow, chunk), query + 8 * chunk,
                   block_.rows > 0 && 8 * chunk < p_.head_dim);
      }
      commit_copies();
      if (block_.rows > 0) load(shared_.keys, key);
      commit_copies();
      if (block_.rows > 0) load(shared_.values, value);
      commit_copies();
      const KeyPlace now = look_up(first_key());
      const bool holds = (p_.sequence(sequence) == seq) & (now.block == place.block);
      await_copies<2>();
      if (__syncthreads_and(holds || !is_guess)) return;
      await_all_copies();
    }
  }

  /// The next keys load while the values are in use, and the next values while the keys are. Ends
  /// in done(softmax, the accumulators of this warp's channels), if there are rows.
  template <class Done>
  OPFORGE_DEVICE void attend(Done done) {
    if (block_.rows <= 0) return;
    WarpSoftmax<T> softmax(p_, block_, 0);
    float acc[kChannels / 2] = {};
#pragma unroll 1
    for (int first = first_key(); first < seen_.end; first += stride()) {
      const bool is_last = first + stride() >= seen_.end;
      const KeyPlace next = is_last ? KeyPlace{} : look_up(first + stride());
      await(shared_.keys);
      __syncwarp();
      float dots[kShare / 2] = {}, odd[kShare / 2] = {};
#pragma unroll
      for (int d = 0; d < kDim / 16; d += 2) {
        const uint4 q[2] = {load_matrices(shared_.q.at(lane_ % 16, 2 * d + lane_ / 16)),
                            load_matrices(shared_.q.at(lane_ % 16, 2 * d + 2 + lane_ / 16))};
#pragma unroll
        for (int n = 0; n < kShare / 8; ++n) {
          const uint4 k =
              load_matrices(shared_.keys.at(own_ + 8 * n + lane_ % 8, 2 * d + lane_ / 8));
          mma<T>(&dots[4 * n], q[0], k.x, k.y);
          mma<T>(&odd[4 * n], q[1], k.z, k.w);
        }
      }
#pragma unroll
      for (int i = 0; i < kShare / 2; ++i) dots[i] += odd[i];
      const float scale = softmax.score(dots, first + own_);
#pragma unroll
      for (int n = 0; n < kShare / 8; ++n) {
        const float* four = &dots[4 * n];
        shared_.scores[own_ / 8 + n][lane_] = {four[0], four[1], four[2], four[3]};
      }
      __syncwarp();
      if (!is_last) load(shared_.keys, p_.keys.at(next, block_.kv_head));
      commit_copies();
      await(shared_.values);
      __syncthreads();

      float s[kKeys / 2];
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float4 four = shared_.scores[n][lane_];
        s[4 * n] = four.x, s[4 * n + 1] = four.y, s[4 * n + 2] = four.z, s[4 * n + 3] = four.w;
      }
      softmax.exponentiate(s, scale);
      softmax.rescale(acc);
      add_values<T>(acc, s, shared_.values, warp_ * (kChannels / 8));
      if (is_last) break;
      __syncthreads();
      load(shared_.values, p_.values.at(next, block_.kv_head));
      commit_copies();
    }
    done(softmax, acc);
  }

  OPFORGE_DEVICE const RowBlock& block() const { return block_; }

 private:
  OPFORGE_DEVICE int parts_shift() const { return kSplit ? p_.parts_shift : 0; }
  OPFORGE_DEVICE int stride() const { return kKeys << parts_shift(); }
  OPFORGE_DEVICE int first_key() const {
    return seen_.begin + (blockIdx.x & ((1 << parts_shift()) - 1)) * kKeys;
  }

  /// Into the L2. Lanes that look up the same key take its key and its value in turn.
  OPFORGE_DEVICE void prefetch(KeyPlace place) const {
    if (lane_ >= 2 * kShare || place.block < 0) return;
#pragma unroll
    for (int i = lane_ / kShare; i < 2; i += least(32 / kShare, 2)) {
      const auto* row =
          static_cast<const char*>((i ? p_.values : p_.keys).at(place, block_.kv_head));
      for (int at = 0; at < p_.head_dim * (p_.is_fp8 ? 1 : 2); at += 128)
        simt::prefetch_line(row + at);
    }
  }

  OPFORGE_DEVICE KeyPlace look_up(int first) const {
    return p_.place(block_.seq, seen_, first + own_ + lane_ % kShare);
  }

  OPFORGE_DEVICE void load(HeadTile<kKeys, kDim>& tile, const void* row) const {
    load_rows<kShare>(tile, own_, row, p_.head_dim, p_.is_fp8);
  }

  OPFORGE_DEVICE void await(HeadTile<kKeys, kDim>& tile) const {
    await_copies<1>();
    if (p_.is_fp8) dequantize_rows<T, kShare>(tile, own_);
  }

  const ShortKvParams& p_;
  ShortKvShared<kDim>& shared_;
  const int warp_ = threadIdx.x / 32, lane_ = threadIdx.x % 32;
  const int own_ = warp_ * kShare;  ///< The first of this warp's keys in a step.
  RowBlock block_;
  KeyRange seen_;
};

}  // namespace opforge::sm80
