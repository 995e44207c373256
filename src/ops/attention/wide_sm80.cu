// Heads that are too wide for one warp's registers, and values of another size than the keys: heads
// of 512, and off Hopper MLA, absorbed or expanded. Four warps share 16 rows. Each multiplies a
// quarter of the channels of Q K^T; they add up their scores through shared memory, all take the
// same softmax, and each makes a quarter of the result. As in FlashMLA, a latent is loaded once, as
// key and as value.
//
//   Tile      16 or 32 GQA-packed rows by 32 keys; mma.sync
//   Pipeline  Two to four cp.async stages, as many as fit
#include "ops/attention/softmax.cuh"
#include "ops/attention/tiles.cuh"
#include "ops/attention/wide_work.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kKeys = WideHeads::kKeys, kQuarters = 4, kMostStages = 4;

struct WideParams : PrefillParams {
  int stages;
};

template <int kKeyDim_, int kValueDim_>
struct Stage {
  static constexpr int kKeyDim = kKeyDim_, kValueDim = kValueDim_;
  static constexpr bool kIsLatent = kKeyDim == kMaxLatentDim;

  HeadTile<kKeys, kKeyDim + (kIsLatent ? 0 : kValueDim)> both;

  OPFORGE_DEVICE auto& keys() { return reinterpret_cast<HeadTile<kKeys, kKeyDim>&>(both); }
  OPFORGE_DEVICE auto& values() {
    return reinterpret_cast<HeadTile<kKeys, kValueDim>&>(both.atoms[kIsLatent ? 0 : kKeyDim / 64]);
  }

  /// A warp loads kCount rows, where lane i has looked up row first_row + i.
  template <int kCount>
  OPFORGE_DEVICE void load(const AttentionParams& p, int head, int first_row, KeyPlace place) {
    load_rows<kCount>(keys(), first_row, p.keys.at(place, head), p.head_dim, p.is_fp8);
    if (!kIsLatent)
      load_rows<kCount>(values(), first_row, p.values.at(place, head), p.value_dim, p.is_fp8);
  }
};

/// One warp's accumulators of Q K^T.
using Scores = Vector<float, 4>[kKeys / 8][32];
static_assert(sizeof(Scores) * kQuarters == WideHeads::kScoreBytes);

/// A warp's share of 16 queries: the quarter's 16 channels of every 64.
template <class T, int kKeyDim>
class QueryQuarter {
 public:
  OPFORGE_DEVICE QueryQuarter(const AttentionParams& p, const RowBlock& block, int warp_row,
                              int quarter)
      : quarter_(quarter) {
    const int row = warp_row + threadIdx.x % 32 / 4, first = 16 * quarter + threadIdx.x % 4 * 2;
    const T *low = p.row_of<T>(p.q, block, row), *high = p.row_of<T>(p.q, block, row + 8);
    const auto pair = [&](const T* from, int channel) {
      return channel < p.head_dim ? *reinterpret_cast<const uint32_t*>(from + channel) : 0;
    };
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const int at = 64 * atom + first;
      q_[atom] = {pair(low, at), pair(high, at), pair(low, at + 8), pair(high, at + 8)};
    }
  }

  /// All of the CTA must call it. `exchange` is that of these rows' four warps.
  OPFORGE_DEVICE void multiply(float (&s)[kKeys / 2], HeadTile<kKeys, kKeyDim>& keys,
                               Scores* exchange) const {
    const int lane = threadIdx.x % 32;
    Vector<float, 4> own[kKeys / 8] = {};
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 k =
            load_matrices(keys.atoms[atom].at(16 * n + lane % 16, 2 * quarter_ + lane / 16));
        mma<T>(own[2 * n].values, q_[atom], k.x, k.z);
        mma<T>(own[2 * n + 1].values, q_[atom], k.y, k.w);
      }
    }
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) store(exchange[quarter_][j][lane].values, own[j]);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      Vector<float, 4> parts[kQuarters];
#pragma unroll
      for (int i = 0; i < kQuarters; ++i) parts[i] = load<4>(exchange[i][j][lane].values);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        s[4 * j + i] = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
    }
  }

 private:
  static constexpr int kAtoms = kKeyDim / 64;

  int quarter_;
  uint4 q_[kAtoms];
};

OPFORGE_DEVICE void await_oldest_of(int stages) {
  static_assert(kMostStages == 4);
  stages == 2 ? await_copies<0>() : stages == 3 ? await_copies<1>() : await_copies<2>();
}

template <class T, class Stage, int kWarps>
__global__ __launch_bounds__(32 * kWarps) void wide_kernel(const __grid_constant__ WideParams p) {
  constexpr int kShare = kKeys / kWarps, kChannels = Stage::kValueDim / kQuarters;
  Stage* stages = aligned_shared<Stage>();
  const int warp = threadIdx.x / 32, quarter = warp % kQuarters, warp_row = warp / kQuarters * 16;
  Scores* exchange = reinterpret_cast<Scores*>(stages + p.stages) + (warp - quarter);
  auto& planned = *reinterpret_cast<PrefillTile*>(stages + p.stages);  // Until the first scores.
  await_work(p, planned);
  const PrefillTile block = planned;
  clear_padding<T, kWarps>(p);
  if (block.rows == 0) return launch_merge();

  const KeyRange seen = p.seen_by_any(block);
  const KeySteps steps = steps_of<kKeys>(p, block);
  const auto look_up = [&](int step) {
    return look_up_key<kKeys, kWarps>(p, block.seq, seen, steps.first + step);
  };
  KeyPlace place = look_up(0);
  const auto fetch = [&](int step, int stage) {
    if (step < steps.count)
      stages[stage].template load<kShare>(p, block.kv_head, warp * kShare, place);
    commit_copies();
    place = look_up(step + 1);
  };
#pragma unroll 1
  for (int step = 0; step < p.stages - 1; ++step) fetch(step, step);

  const QueryQuarter<T, Stage::kKeyDim> queries(p, block, warp_row, quarter);
  launch_merge();
  WarpSoftmax<T> softmax(p, block, warp_row);
  float acc[kChannels / 2] = {};
  for (int step = 0, full = 0, empty = p.stages - 1; step < steps.count; ++step) {
    Stage& stage = stages[full];
    await_oldest_of(p.stages);
    if (p.is_fp8) dequantize_rows<T, kShare>(stage.both, warp * kShare);
    __syncthreads();
    fetch(step + p.stages - 1, empty);
    float s[kKeys / 2];
    queries.multiply(s, stage.keys(), exchange);
    softmax.weigh(s, (steps.first + step) * kKeys);
    softmax.rescale(acc);
    add_values<T>(acc, s, stage.values(), quarter * (kChannels / 8));
    empty = full, full = full + 1 < p.stages ? full + 1 : 0;
  }
  if (block.parts > 1)
    return softmax.write_partial(acc, p.partials, p.partial_row(block), quarter * kChannels);
  softmax.write(acc, softmax.finish(quarter == 0), quarter * kChannels);
}

template <class Stage>
void launch_wide(const PrefillParams& p, const Launch& launch) {
  const int64_t room = launch.device.shared_bytes,
                scores = p.tile_rows / 16 * WideHeads::kScoreBytes;
  const auto stages =
      static_cast<int>(least<int64_t>((room - scores) / sizeof(Stage), kMostStages));
  dispatch_16_bit(p.dtype, [&](auto type) {
    dispatch_value<4, 8>(p.tile_rows / 16 * kQuarters, [&](auto warps) {
      launch_grid(
          wide_kernel<type_of<decltype(type)>, Stage, warps>,
          {int64_t{p.max_tiles} * p.num_kv_heads, 32 * warps, stages * sizeof(Stage) + scores},
          launch, WideParams{p, stages});
    });
  });
}

}  // namespace

void attention_wide_sm80(const PrefillParams& p, const Launch& launch) {
  const int key_dim = WideHeads(p).key_dim;
  if (key_dim == kMaxLatentDim) return launch_wide<Stage<kMaxLatentDim, kMaxHeadDim>>(p, launch);
  if (key_dim == kMaxHeadDim) return launch_wide<Stage<kMaxHeadDim, kMaxHeadDim>>(p, launch);
  launch_wide<Stage<WideHeads::kExpandedKeyDim, WideHeads::kExpandedValueDim>>(p, launch);
}

}  // namespace opforge
