// The second half of split-KV: adds up the partial results of each row, in a fixed order.
//
//   Tile      Per thread, four channels of one row
//   Pipeline  Five partial results in flight. Which rows to merge is known before the PDL wait
#include "ops/attention/partial.cuh"
#include "ops/attention/tiles.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kMergeThreads = 128;
constexpr int kInFlight = 5;  ///< Partial results that a thread loads at once.

/// The CTAs that had parts of some rows also share their merging, with CTAs of this kernel for
/// each. Consecutive threads take consecutive vectors of channels; the fewer vectors a CTA has, the
/// more threads share each one's partial results.
template <class T>
__global__ __maxnreg__(56) void merge_kernel(const __grid_constant__ MergePartialsParams p) {
  constexpr int kMergeWarps = kMergeThreads / 32;
  auto* exchange = aligned_shared<Partial>();
  pdl_launch_dependents();
  forget_cached_lines();
  Merging work = p.partials.mergings[blockIdx.x >> p.spread_shift];
  work.rank = (work.rank << p.spread_shift) + (blockIdx.x & ((1 << p.spread_shift) - 1));
  work.sharers <<= p.spread_shift;
  clear_padding<T, kMergeWarps>(p);
  if (blockIdx.x == 0 && work.sharers == 0) pdl_wait();  // At least one CTA must.
  if (work.sharers == 0) return;

  const int vectors_per_row = p.value_dim / 4;
  const int share = round_up(ceil_div(work.block.rows * vectors_per_row, work.sharers), 4);
  const int begin = work.rank * share;
  const int end = least(begin + share, work.block.rows * vectors_per_row);
  const int bits = 32 - __clz(least(share, +kMergeThreads) - 1);
  const int vectors = 1 << bits;
  for (int first = begin; first < end; first += vectors) {
    const int vec = first + (threadIdx.x & (vectors - 1));
    const int row = vec / vectors_per_row, column = vec % vectors_per_row * 4;
    const Target<T> target(p, work.block, row, column);
    pdl_wait();
    Partial own[1];
    for (int next = threadIdx.x >> bits; next < work.parts && vec < end;) {
      Partial parts[1 + kInFlight] = {own[0]};
#pragma unroll
      for (int i = 1; i <= kInFlight; ++i, next += kMergeThreads >> bits) {
        const int from = p.partials.row(work.first_cta + next, next == 0, row);
        if (next < work.parts)
          parts[i] = {p.partials.states[from],
                      load<4>(p.partials.acc + from * p.value_dim + column)};
      }
      own[0] = Partial::sum_of(parts);
    }
    if (vectors == kMergeThreads) {
      if (vec < end) target.write(p, own[0]);
      continue;
    }
    exchange[threadIdx.x] = Partial::sum_of(own, vectors);
    __syncthreads();
    if (threadIdx.x < vectors && vec < end) {
      Partial parts[kMergeWarps];
#pragma unroll
      for (int i = 0; i < kMergeWarps; ++i) {
        const int thread = threadIdx.x + i * greatest(vectors, 32);
        if (thread < kMergeThreads) parts[i] = exchange[thread];
      }
      target.write(p, Partial::sum_of(parts));
    }
  }
}

}  // namespace

void merge_partials_sm80(const MergePartialsParams& p, const Launch& launch) {
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(
        merge_kernel<type_of<decltype(type)>>,
        {p.partials.num_ctas << p.spread_shift, kMergeThreads, sizeof(Partial) * kMergeThreads},
        launch, p);
  });
}

}  // namespace opforge
