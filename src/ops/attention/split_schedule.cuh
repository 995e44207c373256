// How the split kernel's workers find their work. The keys of all short sequences, for every row
// block, are laid end to end and cut into equal shares, so the balance follows the lengths on the
// device. The unit is one step of one warp.
#pragma once

#include "ops/attention/tiles.cuh"

namespace opforge::sm80 {

inline constexpr int kStartCost = 3;   ///< Of starting on a row block.
inline constexpr int kLeastShare = 4;  ///< Below this, more workers only add merging.

/// A short sequence's work: `blocks` row blocks of `length` units each.
template <int kKeys>
struct Load {
  Sequence seq;
  KeyRange live;
  KeySteps steps;
  int blocks, length;

  OPFORGE_DEVICE Load(const AttentionParams& p, int index)
      : seq(p.sequence(index)),
        live(p.live_keys(seq)),
        steps(steps_over<kKeys>(live)),
        blocks(is_short(p, seq) ? p.num_kv_heads * blocks_per_head(p) : 0),
        length(kStartCost + steps.count) {}

  OPFORGE_DEVICE int blocks_per_head(const AttentionParams& p) const {
    return ceil_div(seq.q_len * p.group, kSplitRows);
  }
  OPFORGE_DEVICE int64_t units() const { return int64_t{blocks} * length; }

  OPFORGE_DEVICE RowBlock block(const AttentionParams& p, int index) const {
    const int head = blocks == p.num_kv_heads ? index : index / blocks_per_head(p);
    const int first_row = (index - head * blocks_per_head(p)) * kSplitRows;
    return {seq, head, first_row, least(kSplitRows, seq.q_len * p.group - first_row)};
  }
};

/// A worker's place in its share. One thread moves it on, in shared memory, for all warps to read.
struct Place {
  // What is left of the share, in units from the start of block.seq.
  int64_t begin, end;
  int64_t share;

  /// The part of the share that is in hand, which is units [from, to) of the `length` of `block`.
  RowBlock block;
  int from, to, length;
  KeyRange live;
  int first_step, end_step;
  bool idle;  ///< The worker has no share.

  /// Takes the part at `at`, counted from the start of `load`'s sequence like `limit`.
  template <int kKeys>
  OPFORGE_DEVICE void take(const AttentionParams& p, Load<kKeys> load, int64_t at, int64_t limit) {
    while (at >= load.units()) {
      at -= load.units();
      limit -= load.units();
      load = Load<kKeys>(p, load.seq.index + 1);
    }
    const auto which = static_cast<int>(quotient(at, load.length));
    const int64_t start = int64_t{which} * load.length;
    const auto first = static_cast<int>(at - start);
    const auto last = static_cast<int>(least<int64_t>(limit - start, load.length));
    begin = start + last, end = limit;
    block = load.block(p, which);
    from = first, to = last, length = load.length;
    live = load.live;
    first_step = load.steps.first + greatest(first - kStartCost, 0);
    end_step = load.steps.first + last - kStartCost;
    idle = false;
  }

  /// By one warp, each lane adding up a run of the sequences.
  template <int kKeys>
  OPFORGE_DEVICE void start(const SplitParams& p) {
    const int lane = threadIdx.x;
    const int run = ceil_div(p.num_seqs, 32);
    const Load<kKeys> first(p, least(lane * run, p.num_seqs - 1));
    int64_t own = lane * run < p.num_seqs ? first.units() : 0;
#pragma unroll 1
    for (int i = lane * run + 1; i < least((lane + 1) * run, p.num_seqs); ++i)
      own += Load<kKeys>(p, i).units();
    int64_t through = own;
    for (int distance = 1; distance < least(p.num_seqs, 32); distance *= 2) {
      const int64_t earlier = __shfl_up_sync(simt::kAllLanes, through, distance);
      if (lane >= distance) through += earlier;
    }
    const int64_t total = simt::shuffle(through, least(p.num_seqs, 32) - 1);
    const int64_t size =
        greatest<int64_t>(quotient(total + p.num_workers - 1, p.num_workers), kLeastShare);
    const int64_t at = blockIdx.x * size, skipped = through - own;
    if (at >= total && lane == 0) idle = true;
    if (at >= skipped && at < through) {
      share = size;
      take(p, first, at - skipped, least(at + size, total) - skipped);
    }
  }

  /// By one thread.
  template <int kKeys>
  OPFORGE_DEVICE void advance(const SplitParams& p) {
    take(p, Load<kKeys>(p, block.seq.index), begin, end);
  }

  OPFORGE_DEVICE Continued continued() const {
    const auto workers_for = [&](int units) {
      return static_cast<int>(quotient(units + share - 1, share));
    };
    const int earlier = workers_for(from);
    return {block, static_cast<int>(blockIdx.x) - earlier, earlier + workers_for(length - to)};
  }
};

}  // namespace opforge::sm80
