// Attention for any dtype, head size and alignment: the online softmax of FlashAttention (Dao et
// al., 2022) on float32 multiply-adds. Where rows are too few for the card, several CTAs take their
// steps in turn (split-KV), and a second kernel merges the results in a fixed order.
//
//   Tile      Four query heads of one token by 128 keys, with a thread per key for Q K^T and a
//             thread per channel for P V
//   Pipeline  None: K passes through shared memory 32 channels at a time
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/attention/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = kPortableKeys, kHeads = kPortableHeads;
constexpr int kSlice = 32;  ///< Channels of the keys that pass through shared memory at once.
constexpr int kChannels = kMaxHeadDim / kThreads;  ///< Per thread.

/// A token that belongs to no sequence gets an empty one of its own.
OPFORGE_DEVICE Sequence sequence_of(const AttentionParams& p, int token) {
  if (!p.cu_seqlens_q.present) return p.sequence(token);
  int low = 0;
  for (int high = p.num_seqs; high - low > 1;) {
    const int middle = (low + high) / 2;
    (p.cu_seqlens_q(middle) <= token ? low : high) = middle;
  }
  const Sequence seq = p.num_seqs > 0 ? p.sequence(low) : Sequence{};
  return in_range(token - seq.q_begin, seq.q_len) ? seq : Sequence{-1, token, 1, 0, 0, 0};
}

/// AttentionParams::finish(), but a token outside every sequence has no sink either.
template <class T>
OPFORGE_DEVICE float finish_row(const AttentionParams& p, const Sequence& seq, int token, int head,
                                OnlineSoftmax state, bool stores_lse) {
  const float factor = p.finish<T>(token, head, state, stores_lse);
  if (seq.index < 0 && stores_lse && p.lse.data) *p.lse.at<float>(token, head) = -kInfinity;
  return factor;
}

template <class T, class Stored>
__global__ __launch_bounds__(kThreads) void attention_kernel(
    const OPFORGE_GRID_CONSTANT PortableParams p) {
  __shared__ Vector<float, kHeads> q[kMaxLatentDim], weights[kThreads];
  __shared__ float slice[kThreads][kSlice + 1];
  __shared__ const Stored *keys[kThreads], *values[kThreads];
  __shared__ float maxima[kHeads], totals[kHeads], corrections[kHeads];

  const int thread = threadIdx.x;
  const int part = blockIdx.x % p.parts, index = blockIdx.x / p.parts;
  const int blocks = ceil_div(int{p.gqa_ratio}, kHeads), first_head = index % blocks * kHeads;
  const int kv_head = index / blocks % p.num_kv_heads, token = index / blocks / p.num_kv_heads;
  pdl_wait_and_launch();
  const Sequence seq = sequence_of(p, token);
  const RowBlock block{seq, kv_head, (token - seq.q_begin) * p.gqa_ratio + first_head,
                       least(kHeads, p.gqa_ratio - first_head)};
  const KeyRange seen = p.seen_by_any(block);
  const float scale = p.scale * p.keys.scales(kv_head);

  for (int h = 0; h < kHeads; ++h) {
    const T* row = p.row_of<T>(p.q, block, h);
    for (int d = thread; d < round_up(p.head_dim, kSlice); d += kThreads)
      q[d][h] = d < p.head_dim ? as_float(row[d]) : 0;
  }
  if (thread < kHeads) maxima[thread] = -kInfinity, totals[thread] = 0;
  float acc[kChannels][kHeads] = {};

  for (int first = seen.begin + part * kThreads; first < seen.end; first += p.parts * kThreads) {
    const KeyPlace place = p.place(seq, seen, first + thread);
    __syncthreads();
    keys[thread] = static_cast<const Stored*>(p.keys.at(place, kv_head));
    values[thread] = static_cast<const Stored*>(p.values.at(place, kv_head));

    Vector<float, kHeads> logits{};
    for (int begin = 0; begin < p.head_dim; begin += kSlice) {
      __syncthreads();
      const int d = begin + thread % kSlice;
#pragma unroll 8
      for (int key = thread / kSlice; key < kThreads; key += kThreads / kSlice) {
        slice[key][thread % kSlice] = keys[key] && d < p.head_dim ? as_float(keys[key][d]) : 0;
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kSlice * kHeads; ++i) {
        logits[i % kHeads] += slice[thread][i / kHeads] * q[begin + i / kHeads][i % kHeads];
      }
    }
    const auto distance = static_cast<float>(p.position_of(block, 0) - (first + thread));
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float logit =
          p.bend<Math>(logits[h] * scale, p.slope<T>(p.head_of(block, h)), distance);
      weights[thread][h] = seen.has(first + thread) ? logit * kLog2E : -kInfinity;
    }
    __syncthreads();

    // A warp per head turns the logits into weights.
    for (int h = thread / kWarpSize; h < kHeads; h += kThreads / kWarpSize) {
      const int lane = thread % kWarpSize;
      const OnlineSoftmax before =
          lane == 0 ? OnlineSoftmax{maxima[h], totals[h]} : OnlineSoftmax{};
      OnlineSoftmax state{before.max};
      for (int key = lane; key < kThreads; key += kWarpSize)
        state.max = fmaxf(state.max, weights[key][h]);
      state.max = warp_reduce(state.max, Larger{});
      const float correction = exp2f(before.max - state.origin());
      state.sum = before.sum * correction;
      for (int key = lane; key < kThreads; key += kWarpSize) {
        state.sum += weights[key][h] = exp2f(weights[key][h] - state.origin());
      }
      state.sum = warp_reduce(state.sum, Plus{});
      if (lane == 0) maxima[h] = state.max, totals[h] = state.sum, corrections[h] = correction;
    }
    __syncthreads();

#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const int d = c * kThreads + thread;
      if (d >= p.value_dim) break;
      float step[kHeads] = {};
#pragma unroll 8
      for (int key = 0; key < least(kThreads, seen.end - first); ++key) {
        const float value = values[key] ? as_float(values[key][d]) : 0;
#pragma unroll
        for (int h = 0; h < kHeads; ++h) step[h] += weights[key][h] * value;
      }
#pragma unroll
      for (int h = 0; h < kHeads; ++h) acc[c][h] = acc[c][h] * corrections[h] + step[h];
    }
  }
  __syncthreads();

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= block.rows) break;
    const int head = p.head_of(block, h);
    const OnlineSoftmax state{maxima[h], totals[h]};
    const int row = (token * p.num_kv_heads * p.gqa_ratio + head) * p.parts + part;
    if (p.parts > 1 && thread == 0) p.states[row] = state;
    const float factor = p.parts > 1 ? 1 : finish_row<T>(p, seq, token, head, state, thread == 0);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const int d = c * kThreads + thread;
      if (d >= p.value_dim) break;
      if (p.parts > 1) {
        p.acc[row * p.value_dim + d] = acc[c][h];
      } else {
        p.out.at<T>(token, head)[d] = round_to<T>(acc[c][h] * factor);
      }
    }
  }
}

template <class T>
struct MergeChannel {
  static constexpr int kVector = 1;
  PortableParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t d) const {
    const OnlineSoftmax* states = p.states + row * p.parts;
    const float* acc = p.acc + row * p.parts * p.value_dim + d;
    OnlineSoftmax all;
#pragma unroll 8
    for (int i = 0; i < p.parts; ++i) all.max = fmaxf(all.max, states[i].max);
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < p.parts; ++i) {
      const float weight = exp2f(states[i].max - all.origin());
      all.sum += states[i].sum * weight;
      sum += acc[i * p.value_dim] * weight;
    }
    const int heads = p.num_kv_heads * p.gqa_ratio;
    const int token = static_cast<int>(row) / heads, head = static_cast<int>(row) % heads;
    const float factor = finish_row<T>(p, sequence_of(p, token), token, head, all, d == 0);
    p.out.at<T>(token, head)[d] = round_to<T>(sum * factor);
  }
};

}  // namespace

void attention_simt(const PortableParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    using Narrower = std::conditional_t<sizeof(T) == 2, Fp8, T>;
    launch_grid(p.is_fp8 ? attention_kernel<T, Narrower> : attention_kernel<T, T>,
                {p.num_row_blocks() * p.parts, kThreads}, launch, p);
    if (p.parts == 1) return;
    const int64_t rows = int64_t{p.num_tokens} * p.num_kv_heads * p.gqa_ratio;
    map_vectors(launch, rows, p.value_dim, MergeChannel<T>{p});
  });
}

}  // namespace opforge
