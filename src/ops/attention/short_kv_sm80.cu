// Short-KV attention: small batches with few keys, whose time is the length of one warp's chain of
// instructions. It is FlashAttention-2 (Dao, 2023) with a CTA's warps splitting each step instead
// of the rows: by keys for Q K^T and by channels for P V, so that nothing is merged at the end.
//
//   Tile      16 GQA-packed rows by 64 keys; a warp for each 32 channels; mma.sync
//   Pipeline  cp.async, one K and one V buffer: each loads while the other is in use
#include "ops/attention/softmax.cuh"
#include "ops/attention/tiles.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kRows = kShortKvRows, kKeys = kShortKvKeys;
constexpr int kChannels = 32;  ///< Of each warp.

template <int kDim>
struct Shared {
  HeadTile<kRows, kDim> q;
  HeadTile<kKeys, kDim> keys, values;
  float4 scores[kKeys / 8][32];  ///< As an MMA leaves them.
};

static_assert(sizeof(Shared<kMaxHeadDim>) <= kSplitKvSharedBytes);

template <class T, int kDim>
class ShortKv {
  static constexpr int kWarps = kDim / kChannels, kShare = kKeys / kWarps;

 public:
  OPFORGE_DEVICE explicit ShortKv(const ShortKvParams& p)
      : p_(p), shared_(*aligned_shared<Shared<kDim>>()) {}

  /// Finds the CTA's rows and starts its first copies. The way there leads through two loads, so it
  /// is taken while the preceding kernel runs, and again if their values then differ.
  OPFORGE_DEVICE void start() {
    // Later rows see more keys, and so come first.
    const int index = gridDim.x - 1 - blockIdx.x;
    const int first_row = p_.all_heads.divide(index) * kRows, head = p_.all_heads.remainder(index);
    const int sequence = head / p_.num_kv_heads;
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      const Sequence seq = p_.sequence(sequence);
      block_ = {seq, head - sequence * p_.num_kv_heads, first_row,
                least(kRows, seq.q_len * p_.gqa_ratio - first_row)};
      seen_ = block_.rows > 0 ? p_.seen_by_any(block_) : KeyRange{};
      const KeyPlace place = look_up(seen_.begin);
      const void *key = p_.keys.at(place, block_.kv_head),
                 *value = p_.values.at(place, block_.kv_head);
      constexpr int kPerRow = kDim / kRows;
      const T* query = p_.row_of<T>(p_.q, block_, threadIdx.x / kPerRow);
      if (is_guess) pdl_wait_and_launch();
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
      const KeyPlace now = look_up(seen_.begin);
      const bool holds = (p_.sequence(sequence) == seq) & (now.block == place.block);
      await_copies<2>();
      if (__syncthreads_and(holds || !is_guess)) return;
      await_all_copies();
    }
  }

  /// The next keys load while the values are in use, and the next values while the keys are.
  OPFORGE_DEVICE void attend() {
    if (block_.rows <= 0) return;
    WarpSoftmax<T> softmax(p_, block_, 0);
    float acc[kChannels / 2] = {};
#pragma unroll 1
    for (int first = seen_.begin; first < seen_.end; first += kKeys) {
      const bool is_last = first + kKeys >= seen_.end;
      const KeyPlace next = is_last ? KeyPlace{} : look_up(first + kKeys);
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
    if (block_.rows <= 8) {
      softmax.write(acc, softmax.template finish<1>(warp_ == 0), warp_ * kChannels);
    } else {
      softmax.write(acc, softmax.finish(warp_ == 0), warp_ * kChannels);
    }
  }

 private:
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
  Shared<kDim>& shared_;
  const int warp_ = threadIdx.x / 32, lane_ = threadIdx.x % 32;
  const int own_ = warp_ * kShare;  ///< The first of this warp's keys in a step.
  RowBlock block_;
  KeyRange seen_;
};

template <class T, int kDim>
__global__ __maxnreg__(128) void short_kv_kernel(const __grid_constant__ ShortKvParams p) {
  ShortKv<T, kDim> short_kv(p);
  short_kv.start();
  short_kv.attend();
  clear_padding<T, kDim / kChannels>(p);
  await_all_copies();
}

}  // namespace

void attention_short_kv_sm80(const ShortKvParams& p, const Launch& launch) {
  dispatch_heads(p, [&](auto type, auto dim) {
    launch_grid(short_kv_kernel<type_of<decltype(type)>, dim>,
                {p.num_row_blocks, 32 * dim / kChannels, sizeof(Shared<dim>)}, launch, p);
  });
}

}  // namespace opforge
