// Split-KV attention, for decode and other sequences with few queries. As in Flash-Decoding (Dao et
// al., 2023), CTAs share a sequence's keys, and a second launch merges their partial results, here
// in a fixed order. The shares are scheduled as Stream-K; see split_kv_scheduler.cuh.
//
//   Tile      Per warp, 8 GQA-packed rows by 32 keys, or 16 keys for 16-bit heads over 128;
//             mma.sync, with swap-AB for P V. A CTA has six warps and up to 16 rows, and an SM
//             two CTAs
//   Pipeline  cp.async, one K and one V buffer per warp: each loads while the other is in use
#include "ops/attention/partial.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/attention/split_kv_scheduler.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

// A warp's instructions are mostly waits, so the kernel has as many warps as shared memory can
// feed, each with few registers and one step in flight.
constexpr int kWarps = 6, kThreads = 32 * kWarps;
constexpr int kWarpRows = 8;  ///< Beyond this, pairs of warps share their keys.

/// *Packed* rows are e4m3 in shared memory too, and become float16 in registers.
template <int kDim, bool kPacked = false>
constexpr int kKeysPerStep = kDim > 128 && !kPacked ? 16 : 32;

/// A warp's own keys and values, and afterwards its results.
template <int kDim>
union Memory {
  Memory() = delete;
  struct {
    HeadTile<kKeysPerStep<kDim>, kDim> keys, values;
  } step;
  struct {
    float acc[kWarpRows][kDim + 4];
    OnlineSoftmax states[kWarpRows];
  } results;
};

OPFORGE_DEVICE bool is_paired(const RowBlock& block) { return block.rows > kWarpRows; }

template <int kDim>
struct Shared {
  union {
    Sequence sequences[kThreads];
    Memory<kDim> warps[kWarps];
  };
  Place place;
};

static_assert(sizeof(Shared<kMaxNarrowHeadDim>) == kSplitKvSharedBytes);

/// ldmatrix transposes packed values in pairs of channels. As an operand, the even ones become its
/// upper rows, and the odd ones its lower rows.
OPFORGE_DEVICE uint4 unpack_values(uint32_t first_keys, uint32_t later_keys) {
  return dequantize_fp8_eight<Half>(
      {__byte_perm(first_keys, 0, 0x3120), __byte_perm(later_keys, 0, 0x3120)});
}

/// e4m3 becomes float16 in a quarter of the instructions that bfloat16 takes. So this turns a
/// query, of which four lanes each have a part, into float16 with its largest value near 2^14, and
/// returns the power of two that undoes that. Only values 2^31 times smaller than that one lose
/// bits.
template <int kChunks>
OPFORGE_DEVICE float convert_to_halves(uint4 (&q)[kChunks]) {
  const auto floats = [](uint4 chunk) { return as_float(bit_cast<Vector<BFloat16, 8>>(chunk)); };
  float largest = 0x1p-100f;
#pragma unroll
  for (int i = 0; i < 8 * kChunks; ++i) largest = fmaxf(largest, fabsf(floats(q[i / 8])[i % 8]));
  const uint32_t exponent = __float_as_uint(warp_reduce(largest, Larger{}, 4)) >> 23;
  const float scale = __uint_as_float((2 * 127 + 14 - exponent) << 23);
#pragma unroll
  for (uint4& chunk : q) {
    Vector<float, 8> values = floats(chunk);
#pragma unroll
    for (float& value : values.values) value *= scale;
    chunk = bit_cast<uint4>(round_to<Half>(values));
  }
  return __uint_as_float((exponent - 14) << 23);
}

/// Takes `block` through steps [begin, end), the warps in turn, and leaves each warp's results.
/// The next keys load while the values are in use, and the next values while the keys are.
template <class T, int kDim, bool kPacked>
OPFORGE_DEVICE void attend(const SplitKvParams& p, const RowBlock& block, const KeyRange& live,
                           int begin, int end) {
  constexpr int kKeys = kKeysPerStep<kDim, kPacked>, kPacking = kPacked ? 2 : 1;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const bool paired = is_paired(block);
  const int first_row = paired ? warp % 2 * kWarpRows : 0;
  const int stride = paired ? kWarps / 2 : kWarps;
  auto& memory = aligned_shared<Shared<kDim>>()->warps[warp];
  using Tile = HeadTile<kKeys, kDim / kPacking>;
  auto &keys = reinterpret_cast<Tile&>(memory.step.keys),
       &values = reinterpret_cast<Tile&>(memory.step.values);
  const bool widens = p.is_fp8 && !kPacked;

  int step = begin + (paired ? warp / 2 : warp);
  const auto look_up = [&](int at) {
    return at < end ? p.place(block.seq, live, at * kKeys + lane % kKeys) : KeyPlace{-1, 0};
  };
  const auto fetch = [&](auto& tile, const Cache& cache, KeyPlace place, int at) {
    __syncwarp();
    if (at < end)
      load_rows<kKeys, Reuse::none>(tile, 0, cache.at(place, block.kv_head), p.head_dim / kPacking,
                                    widens);
    commit_copies();
  };
  const auto await = [&](auto& tile) {
    await_copies<1>();
    if (widens) dequantize_rows<T, kKeys>(tile, 0);
    __syncwarp();
  };

  KeyPlace place = look_up(step);
  fetch(keys, p.keys, place, step);
  fetch(values, p.values, place, step);
  // A sum over channels may take them in any order, so a lane takes 16 bytes of them at a time.
  const auto chunk_of = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
  const auto* query = reinterpret_cast<const uint4*>(p.row_of<T>(p.q, block, first_row + lane / 4));
  uint4 q[kDim / 32];
#pragma unroll
  for (int i = 0; i < kDim / 32; ++i) {
    const int eight = chunk_of(i / kPacking) * kPacking + i % kPacking;
    q[i] = eight * 8 < p.head_dim ? query[eight] : uint4{};
  }
  using Operand = std::conditional_t<kPacked, Half, T>;
  constexpr float kWeightScale = kPacked ? 0x1p15f : 1;  // Keeps small ones normal in float16.
  const float q_scale = std::is_same_v<Operand, T> ? 1 : convert_to_halves(q);
  WarpSoftmax<T> softmax(p, block, first_row);
  // Transposed, since the MMA's narrow side fits the rows: [channel][row].
  float4 acc[kDim / 16] = {};
  const int row = lane % 16, chunk = lane / 16;
#pragma unroll 1
  for (; step < end; step += stride) {
    place = look_up(step + stride);
    await(keys);
    // Half of a query's channels are in the MMA's upper 8 rows, and half in its lower 8.
    float4 upper[kKeys / 8] = {}, lower[kKeys / 8] = {};
#pragma unroll
    for (int i = 0; i < kDim / 32 / kPacking; ++i) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const uint4 stored = *keys.atoms[i / 2].at(8 * n + lane / 4, chunk_of(i) % 8);
#pragma unroll
        for (int j = 0; j < kPacking; ++j) {
          const uint2 half = j ? uint2{stored.z, stored.w} : uint2{stored.x, stored.y};
          const uint4 k = kPacked ? dequantize_fp8_eight<Half>(half) : stored;
          mma<Operand>(upper[n], q[kPacking * i + j], k.x, k.z);
          mma<Operand>(lower[n], q[kPacking * i + j], k.y, k.w);
        }
      }
    }
    float s[kKeys / 2] = {};
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      s[4 * n] = (upper[n].x + lower[n].z) * q_scale;
      s[4 * n + 1] = (upper[n].y + lower[n].w) * q_scale;
    }
    fetch(keys, p.keys, place, step + stride);
    softmax.weigh(s, step * kKeys);
#pragma unroll
    for (float& weight : s) weight *= kWeightScale;
    const float even = shuffle(softmax.correction(0), lane % 4 * 8);
    const float odd = shuffle(softmax.correction(0), lane % 4 * 8 + 4);

    await(values);
#pragma unroll
    for (int d = 0; d < kDim / 16; d += kPacking) {
#pragma unroll
      for (int j = d; j < d + kPacking; ++j)
        acc[j] = {acc[j].x * even, acc[j].y * odd, acc[j].z * even, acc[j].w * odd};
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        const uint4 weights = as_operand<Operand>(s, n);
        const uint4 v = load_transposed(values.at(16 * n + row, 2 * d / kPacking + chunk));
        if constexpr (kPacked) {
          mma<Half>(acc[d], unpack_values(v.x, v.y), weights.x, weights.z);
          mma<Half>(acc[d + 1], unpack_values(v.z, v.w), weights.x, weights.z);
        } else {
          mma<T>(acc[d], {v.x, v.z, v.y, v.w}, weights.x, weights.z);
        }
      }
    }
    fetch(values, p.values, place, step + stride);
  }
  __syncwarp();

  const OnlineSoftmax state = softmax.state(0);
  if (lane % 4 == 0) memory.results.states[lane / 4] = state;
  float* to = &memory.results.acc[lane % 4 * 2][lane / 4 * kPacking];
  constexpr int kLower = kPacked ? 1 : 8;  // From a channel to that of the MMA's row 8 below.
#pragma unroll
  for (int d = 0; d < kDim; d += 16) {
    const float4 sum = acc[d / 16];
    to[d] = sum.x / kWeightScale, to[d + kLower] = sum.z / kWeightScale;
    to[kDim + 4 + d] = sum.y / kWeightScale, to[kDim + 4 + d + kLower] = sum.w / kWeightScale;
  }
}

/// Adds up the warps' results, into the output if they cover all keys, or else into the workspace.
template <class T, int kDim>
OPFORGE_DEVICE void hand_over(const SplitKvParams& p, const RowBlock& block, bool began,
                              bool ended) {
  const auto* memories = aligned_shared<Shared<kDim>>()->warps;
#pragma unroll 3
  for (int i = threadIdx.x * 4; i < block.rows * kDim; i += kThreads * 4) {
    const int row = i / kDim, column = i % kDim;
    if (column >= p.head_dim) continue;
    Partial parts[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto& results = memories[warp].results;
      const int r = row % kWarpRows;
      if (!is_paired(block) || warp % 2 == row / kWarpRows) {
        parts[warp] = {results.states[r], load<4>(&results.acc[r][column])};
      }
    }
    Partial total = Partial::sum_of(parts);
    if (began && ended) {
      Target<T>(p, block, row, column).write(p, total);
    } else {
      const int to = p.partials.row(blockIdx.x, began, row);
      store(p.partials.acc + to * p.head_dim + column, total.acc);
      if (column == 0) p.partials.states[to] = total.state;
    }
  }
}

/// Starts bringing the queries and each warp's first step into the L2. Of a short part only two,
/// since more would delay its loads.
template <class T, int kKeys>
OPFORGE_DEVICE void prefetch_first_steps(const SplitKvParams& p, const Place& place) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, step = place.first_step + warp;
  if (place.idle || step >= place.end_step) return;
  if (warp == 0 && lane % 4 * 64 < p.head_dim)
    prefetch_line(p.row_of<T>(p.q, place.block, lane / 4) + lane % 4 * 64);
  const KeyPlace key = p.place(place.block.seq, place.live, step * kKeys + lane % kKeys);
  const bool is_long = place.end_step - place.first_step >= 2 * kWarps;
  if (key.block < 0 || (warp >= 2 && !is_long)) return;
#pragma unroll
  for (int i = lane / kKeys; i < 2; i += 32 / kKeys) {
    const void* row = (i ? p.values : p.keys).at(key, place.block.kv_head);
    for (int at = 0; at < p.head_dim * (p.is_fp8 ? 1 : 2); at += 128)
      prefetch_line(static_cast<const char*>(row) + at);
  }
}

/// Finds the CTA's place. That takes longer than a small batch can hide, so it goes ahead while the
/// preceding kernel runs, on the lengths as they are, and again if they then change.
template <class T, int kKeys, int kDim>
OPFORGE_DEVICE void find_place(const SplitKvParams& p, Shared<kDim>& shared) {
  const bool fits = p.num_seqs <= kThreads;
  bool is_guess = fits && !p.follows_prefill;
  if (p.follows_prefill) {
    forget_cached_lines();
  } else if (!is_guess) {
    pdl_wait();
  }
  const int index = least<int>(threadIdx.x, p.num_seqs - 1);
#pragma unroll 1
  for (;; is_guess = false) {
    shared.sequences[threadIdx.x] = p.sequence(index);
    __syncthreads();
    if (threadIdx.x < 32)
      shared.place.template start<kKeys>(p, {p, fits ? shared.sequences : nullptr});
    __syncthreads();
    if (!is_guess) return;
    prefetch_first_steps<T, kKeys>(p, shared.place);
    pdl_wait();
    if (__syncthreads_and(p.sequence(index) == shared.sequences[threadIdx.x])) return;
  }
}

/// Two of these CTAs and one of merge_kernel fill the registers of an SM.
template <class T, int kDim, bool kPacked>
__global__ __maxnreg__(152) void split_kv_kernel(const __grid_constant__ SplitKvParams p) {
  Place& place = aligned_shared<Shared<kDim>>()->place;
  constexpr int kKeys = kKeysPerStep<kDim, kPacked>;
  find_place<T, kKeys>(p, *aligned_shared<Shared<kDim>>());
  // The last warp is the one most often without a step. merge_kernel reads this before its wait.
  if (threadIdx.x == kThreads - 1) {
    p.partials.mergings[blockIdx.x] = place.merging();
    __threadfence();
    pdl_launch_dependents();
  }
  __syncwarp();
  while (!place.idle) {
    attend<T, kDim, kPacked>(p, place.block, place.live, place.first_step, place.end_step);
    __syncthreads();
    hand_over<T, kDim>(p, place.block, place.from == 0, place.to == place.length);
    if (place.begin == place.end) break;
    __syncthreads();
    if (threadIdx.x == 0) place.advance<kKeys>(p);
    __syncthreads();
  }
  if (blockIdx.x == 0) pdl_wait();  // So as not to finish before a prefill.
}

/// For e4m3 rows that can be copied 16 bytes at a time, if there can be two steps for every warp.
bool stays_packed(const SplitKvParams& p) {
  const auto bits = [](const Cache& c) {
    return reinterpret_cast<intptr_t>(c.data) | c.block_bytes | c.row_bytes | c.head_bytes;
  };
  const int64_t keys = int64_t{p.num_seqs} * p.num_kv_heads * least(p.max_kv_len, p.window);
  return p.is_fp8 && (bits(p.keys) | bits(p.values) | p.head_dim) % 16 == 0 &&
         keys >= int64_t{2} * p.partials.num_ctas * kWarps * kKeysPerStep<kMaxNarrowHeadDim, true>;
}

}  // namespace

void attention_split_kv_sm80(const SplitKvParams& p, const Launch& launch) {
  dispatch_heads(p, [&](auto type, auto dim) {
    using T = type_of<decltype(type)>;
    // Half of a head of 64 would be less than an atom.
    launch_grid(
        stays_packed(p) ? split_kv_kernel<T, dim, (dim > 64)> : split_kv_kernel<T, dim, false>,
        {p.partials.num_ctas, kThreads, sizeof(Shared<dim>)}, launch, p);
  });
  merge_partials_sm80({p, p.partials, 0}, launch);
}

}  // namespace opforge
