// The mainloop of fused decode attention. Keys and values go from global memory straight into the
// tall operand of swap-AB MMAs, as a GEMV's weights do, and the queries into the narrow one.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/sm80/mma.cuh"
#include "ops/attention/fused/params.h"

namespace opforge::fused_decode {

using Params = FusedDecodeParams;
inline constexpr int kRows = Params::kRows, kTileKeys = Params::kTileKeys;
inline constexpr int kWarps = Params::kStepKeys / kTileKeys, kThreads = 32 * kWarps;

/// A warp multiplies its own tile by the queries, and 64 channels of its *team*'s tiles by their
/// weights.
template <int kDim>
inline constexpr int kTeamWarps = kDim / 64;

/// As sm80::load_once(), or else zeros. The address is worked out in either case, which is shorter.
OPFORGE_DEVICE uint4 load_if(bool is_wanted, const void* from) {
  uint4 v = {};
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(from), "r"(int{is_wanted}));
  return v;
}

/// An index that is used before the PDL wait, and read again after it to see whether it holds.
class Guess {
 public:
  OPFORGE_DEVICE Guess(const Indices& from, int64_t row, int64_t column = 0)
      : at_(static_cast<const int32_t*>(from.data) +
            (row * from.row_stride + column * from.column_stride) * (from.is_wide ? 2 : 1)),
        is_wide_(from.is_wide) {
    asm volatile("" : "+l"(at_));
    reread();
    seen_ = now_;
  }

  OPFORGE_DEVICE int64_t value() const { return is_wide_ ? bit_cast<int64_t>(seen_) : seen_.x; }
  OPFORGE_DEVICE void reread() { now_ = {at_[0], at_[is_wide_]}; }
  OPFORGE_DEVICE bool holds() const { return (now_.x == seen_.x) & (now_.y == seen_.y); }

 private:
  const int32_t* at_;
  bool is_wide_;
  int2 seen_, now_;
};

/// A CTA's rows, and its tiles of keys: every `ctas`-th, from `rank`.
struct Work {
  RowBlock block;
  KeyRange live;
  int rank, ctas;

  OPFORGE_DEVICE int first_key(int step, int warp) const {
    return (live.begin / kTileKeys + (step * kWarps + warp) * ctas + rank) * kTileKeys;
  }
};

template <class T, int kDim>
struct MainloopShared {
  T heads[kRows + 2][kDim + 32];                   ///< The queries, the new key and the new value.
  float4 logits[2][kWarps][kRows][kTileKeys / 4];  ///< Of even and odd steps.
};

template <class T, int kDim>
class Mainloop {
  static constexpr int kTeam = kTeamWarps<kDim>;

 public:
  OnlineSoftmax state;  ///< Of row g, over the team's keys.
  /// Of rows 2t and 2t + 1, in the warp's channels 8g + 2i (x and y) and 8g + 2i + 1 (z and w).
  float4 acc[4] = {};
  Guess first_block;

  OPFORGE_DEVICE Mainloop(const Params& p, const Work& work, MainloopShared<T, kDim>& shared)
      : first_block(look_up(p, work, 0)), p_(p), work_(work), shared_(shared) {
    locate(0, first_block);
  }

  /// Into the L2, each lane a key or a value of its warp's first tile.
  OPFORGE_DEVICE void prefetch() const {
    const Cache& cache = threadIdx.x & kTileKeys ? p_.values : p_.keys;
    const Tile own = tile(cache, 0, warp_, first_block);
    const int row = threadIdx.x % kTileKeys;
    if (!own.rows.has(row)) return;
    for (int at = 0; at < 2 * kDim; at += 128)
      simt::prefetch_line(own.data + row * cache.row_bytes + at);
  }

  OPFORGE_DEVICE void start() { load_keys(), load_values(); }

  /// The next keys load while the values are in use, and the next values while the keys are.
  /// `new_key` is the one that is in shared memory, or -1.
  OPFORGE_DEVICE void run(int new_key) {
#pragma unroll 1
    for (int step = 0; work_.first_key(step, 0) < work_.live.end; ++step) {
      const bool is_last = work_.first_key(step + 1, 0) >= work_.live.end;
      is_last ? take_new(step, new_key) : locate(step + 1, look_up(p_, work_, step + 1));
      score(step);
      if (!is_last) load_keys();
      __syncthreads();
      accumulate(step);
      if (is_last) break;
      load_values();
    }
    state.sum = simt::warp_reduce(state.sum, simt::Plus{}, 4);
  }

 private:
  /// Lane w has the block of warp w's tile.
  static OPFORGE_DEVICE Guess look_up(const Params& p, const Work& work, int step) {
    const int key = work.first_key(step, threadIdx.x % kWarps);
    return {p.block_table, work.block.seq.index,
            key < work.live.end ? p.block_size.divide(key) : 0};
  }

  struct Tile {
    const char* data;
    KeyRange rows;  ///< The others may hold anything, and read as zeros.
  };

  OPFORGE_DEVICE Tile tile(const Cache& cache, int step, int warp, const Guess& blocks) const {
    const int block = simt::shuffle(
        in_range(blocks.value(), p_.num_blocks) ? static_cast<int>(blocks.value()) : -1, warp);
    const int first = work_.first_key(step, warp), row = p_.block_size.remainder(first);
    return {cache.data + block * cache.block_bytes + row * cache.row_bytes +
                work_.block.kv_head * cache.head_bytes,
            {work_.live.begin - first, block < 0 ? 0 : work_.live.end - first}};
  }

  /// A sum may take its terms in any order, so each lane takes 16 consecutive bytes: of keys g and
  /// g + 8, and of values 4t to 4t + 3.
  OPFORGE_DEVICE void locate(int step, const Guess& blocks) {
    const Tile keys = tile(p_.keys, step, warp_, blocks);
    keys_at_ = keys.data + g_ * p_.keys.row_bytes + 16 * t_;
    live_rows_ = keys.rows.has(g_) | keys.rows.has(g_ + 8) << 1;
#pragma unroll
    for (int j = 0; j < kTeam; ++j) {
      const Tile values = tile(p_.values, step, first_of_team_ + j, blocks);
      values_at_[j] = values.data + 4 * t_ * p_.values.row_bytes + 16 * (warp_ % kTeam * 8 + g_);
#pragma unroll
      for (int i = 0; i < 4; ++i) live_rows_ |= values.rows.has(4 * t_ + i) << (2 + 4 * j + i);
      asm volatile("" : "+l"(values_at_[j]));
    }
    asm volatile("" : "+l"(keys_at_), "+r"(live_rows_));  // Or they are worked out at each load.
  }

  OPFORGE_DEVICE void load_keys() {
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        keys_[i][half] =
            load_if(live_rows_ >> half & 1, keys_at_ + 8 * half * p_.keys.row_bytes + 64 * i);
    }
  }

  OPFORGE_DEVICE void load_values() {
#pragma unroll
    for (int j = 0; j < kTeam; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values_[j][i] =
            load_if(live_rows_ >> (2 + 4 * j + i) & 1, values_at_[j] + i * p_.values.row_bytes);
    }
  }

  OPFORGE_DEVICE void take_new(int step, int key) {
    if (key < work_.first_key(step, first_of_team_)) return;
    const auto* heads = reinterpret_cast<const uint4*>(shared_.heads[kRows]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (key != work_.first_key(step, warp_) + 8 * half + g_) continue;
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) keys_[i][half] = heads[4 * i + t_];
    }
    const uint4* value =
        reinterpret_cast<const uint4*>(shared_.heads[kRows + 1]) + warp_ % kTeam * 8 + g_;
#pragma unroll
    for (int j = 0; j < kTeam; ++j) {
      const int row = key - work_.first_key(step, first_of_team_ + j) - 4 * t_;
      if (!in_range(row, 4)) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == row) values_[j][i] = *value;
      }
    }
  }

  OPFORGE_DEVICE void score(int step) {
    float4 even = {}, odd = {};
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const uint4 q = reinterpret_cast<const uint4*>(shared_.heads[g_])[4 * i + t_];
      const uint4 low = keys_[i][0], high = keys_[i][1];
      sm80::mma<T>(even, {low.x, high.x, low.y, high.y}, q.x, q.y);
      sm80::mma<T>(odd, {low.z, high.z, low.w, high.w}, q.z, q.w);
    }
    const float dots[4] = {even.x + odd.x, even.y + odd.y, even.z + odd.z, even.w + odd.w};
    auto* logits = reinterpret_cast<float(*)[kTileKeys]>(shared_.logits[step % 2][warp_]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = g_ + i / 2 * 8;
      logits[2 * t_ + i % 2][key] = work_.live.has(work_.first_key(step, warp_) + key)
                                        ? dots[i] * (p_.scale * kLog2E)
                                        : -kInfinity;
    }
  }

  OPFORGE_DEVICE void accumulate(int step) {
    float4 logits[kTeam];
    OnlineSoftmax next{state.max};
#pragma unroll
    for (int j = 0; j < kTeam; ++j) {
      const float4 s = logits[j] = shared_.logits[step % 2][first_of_team_ + j][g_][t_];
      next.max = fmaxf(next.max, fmaxf(fmaxf(s.x, s.y), fmaxf(s.z, s.w)));
    }
    next.max = simt::warp_reduce(next.max, simt::Larger{}, 4);
    const auto weight = [&](float logit) { return simt::fast_exp2(logit - next.origin()); };
    const float correction = weight(state.max);
    next.sum = state.sum * correction;
    const float even = simt::shuffle(correction, 8 * t_),
                odd = simt::shuffle(correction, 8 * t_ + 4);
#pragma unroll
    for (float4& sum : acc) sum = {sum.x * even, sum.y * odd, sum.z * even, sum.w * odd};

#pragma unroll
    for (int j = 0; j < kTeam; ++j) {
      const float4 s = logits[j], w = {weight(s.x), weight(s.y), weight(s.z), weight(s.w)};
      next.sum += (w.x + w.y) + (w.z + w.w);
      const uint32_t first = simt::convert_pair<T>(w.x, w.y),
                     second = simt::convert_pair<T>(w.z, w.w);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // From two channels of one key to one channel of two keys.
        const auto pair = [&](int key, int selector) {
          return __byte_perm((&values_[j][key].x)[i], (&values_[j][key + 1].x)[i], selector);
        };
        sm80::mma<T>(acc[i], {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)},
                     first, second);
      }
    }
    state = next;
  }

  const Params& p_;
  const Work& work_;
  MainloopShared<T, kDim>& shared_;
  const int warp_ = threadIdx.x / 32, first_of_team_ = warp_ - warp_ % kTeam;
  const int g_ = threadIdx.x % 32 / 4, t_ = threadIdx.x % 4;
  const char *keys_at_, *values_at_[kTeam];
  uint32_t live_rows_;  ///< A bit for each of this lane's keys, and then for each of its values.
  uint4 keys_[kDim / 32][2], values_[kTeam][4];
};

}  // namespace opforge::fused_decode
