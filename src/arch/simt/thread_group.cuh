// Kernels that reduce rows give each row a *team* of blockDim.x threads: part of a warp for short
// rows, with blockDim.y teams in a block, or a whole block. A team reads a row in *spans* of
// kPacks packs per thread.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"

namespace opforge::simt {

inline constexpr int kMaxTeam = 512;

struct Teams {
  Grid grid;
  int packs;  ///< Per thread and span: 1, 2 or 4.
};

/// Few rows get as many threads as they can use, for latency. Many rows get more packs per thread,
/// which keeps more bytes in flight.
inline Teams plan_teams(int64_t num_rows, int64_t packs_per_row, const DeviceInfo& device) {
  const bool fills_device = num_rows * packs_per_row >= int64_t{device.num_units} * 4096;
  int packs = fills_device && packs_per_row >= 8 ? 2 : 1;
  while (packs < 4 && packs_per_row > packs * (fills_device ? 256 : kMaxTeam)) packs *= 2;
  const int64_t wanted = least<int64_t>(ceil_div(packs_per_row, packs), kMaxTeam);
  if (wanted > kWarpSize) {
    return {{num_rows, dim3(static_cast<unsigned>(round_up(wanted, kWarpSize)))}, packs};
  }
  const auto size = static_cast<unsigned>(next_power_of_two(wanted));
  const unsigned per_block = 128 / size;
  return {{ceil_div(num_rows, per_block), dim3(size, per_block)}, packs};
}

/// Calls f(Type<T>, Constant<N>, Constant<kPacks>, grid) for rows of `width` elements.
template <class F>
void dispatch_teams(DType dtype, int64_t num_rows, int64_t width, int vector,
                    const DeviceInfo& device, F&& f) {
  dispatch_float(dtype, [&](auto type) {
    constexpr int kFull = kFullPack<type_of<decltype(type)>>;
    if (vector < kFull) {
      f(type, Constant<1>{}, Constant<4>{}, plan_teams(num_rows, width, device).grid);
    } else {
      const Teams teams = plan_teams(num_rows, width / kFull, device);
      dispatch_value<1, 2, 4>(teams.packs,
                              [&](auto packs) { f(type, Constant<kFull>{}, packs, teams.grid); });
    }
  });
}

/// The number of this thread's team in the grid.
OPFORGE_DEVICE int64_t team_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

/// Combines `value` over the team; all get the result. Each call in a kernel needs its own kSite.
template <int kSite = 0, class Op>
OPFORGE_DEVICE float team_reduce(float value, Op op, float identity) {
  if (blockDim.x <= kWarpSize) return warp_reduce(value, op, blockDim.x);
  __shared__ float partials[kMaxTeam / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_reduce(value, op);
  if (lane == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarpSize ? partials[lane] : identity, op);
}

/// One thread's share of the span that starts at column `begin` of a row that ends at `end`.
template <int N, int kPacks>
struct Span {
  /// plan_teams() gives fewer packs only to rows that fit in one span.
  static constexpr bool kRepeats = kPacks == 4;

  int64_t begin, end;

  OPFORGE_DEVICE bool empty() const { return begin >= end; }
  OPFORGE_DEVICE Span next() const { return {begin + blockDim.x * (N * kPacks), end}; }

  /// Calls f(i, column) for each of this thread's packs that lies in the row.
  template <class F>
  OPFORGE_DEVICE void for_each(F f) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t column = begin + (i * blockDim.x + threadIdx.x) * N;
      if (column < end) f(i, column);
    }
  }

  /// Packs outside the row hold `fill`.
  template <class T>
  OPFORGE_DEVICE Pack<Pack<T, N>, kPacks> read(const T* row, float fill = 0) const {
    Pack<float, N> filler;
#pragma unroll
    for (int j = 0; j < N; ++j) filler[j] = fill;
    Pack<Pack<T, N>, kPacks> packs;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = narrow<T>(filler);
    for_each([&](int i, int64_t column) { packs[i] = load<N>(row + column); });
    return packs;
  }
};

/// Folds every element of `packs` into `value` with f(value, element).
template <class T, int N, int kPacks, class F>
OPFORGE_DEVICE float fold(const Pack<Pack<T, N>, kPacks>& packs, float value, F f) {
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const Pack<float, N> values = widen(packs[i]);
#pragma unroll
    for (int j = 0; j < N; ++j) value = f(value, values[j]);
  }
  return value;
}

}  // namespace opforge::simt
