// How the split-KV kernel's CTAs find their work, after Stream-K (Osama et al., 2023) and
// LeanAttention (Sanovar et al., 2024). The keys of all short sequences, for every row block, are
// laid end to end and cut into equal shares, so the balance follows the lengths on the device.
//
// The unit is one step of one warp. A share can then span row blocks, and each start on one is
// slow. So where row blocks are few, each is cut into units of at most `grain` steps, and a share
// is one unit.
#pragma once

#include "ops/attention/tiles.cuh"

namespace opforge::sm80 {

// Measured on an H100, in steps.
inline constexpr int kStartCost = 3;  ///< Of starting on a row block.
/// The size of a unit: while there are so few steps for each CTA, and at the least otherwise.
inline constexpr int kFewSteps = 2, kGrainOfFew = 4, kLeastGrain = 6;

/// For a `total` of steps. Rounding up adds less than one unit to each row block, so `ctas` leaves
/// out one for each. Small units add to the merging, which is fastest with at most half the CTAs.
OPFORGE_DEVICE int grain_for(int64_t total, int ctas) {
  return total <= kFewSteps * ctas ? kGrainOfFew
                                   : greatest<int>(quotient(total + ctas - 1, ctas), kLeastGrain);
}

/// From a copy in shared memory, if there is one.
struct Sequences {
  const AttentionParams& p;
  const Sequence* copy;

  OPFORGE_DEVICE Sequence operator[](int index) const {
    return copy ? copy[index] : p.sequence(index);
  }
};

/// A short sequence's work: `blocks` row blocks of `length` units each.
template <int kKeys>
struct Load {
  Sequence seq;
  KeyRange live;
  KeySteps steps;
  int blocks, length;

  OPFORGE_DEVICE Load(const AttentionParams& p, const Sequence& sequence, int grain)
      : seq(sequence),
        live(p.live_keys(seq)),
        steps(steps_over<kKeys>(live)),
        blocks(is_short(p, seq) ? p.num_kv_heads * blocks_per_head(p) : 0),
        length(grain > 0 ? ceil_div(steps.count, grain) : kStartCost + steps.count) {}

  OPFORGE_DEVICE int blocks_per_head(const AttentionParams& p) const {
    return ceil_div(seq.q_len * p.gqa_ratio, kSplitKvRows);
  }
  OPFORGE_DEVICE int64_t units() const { return int64_t{blocks} * length; }

  OPFORGE_DEVICE int step_at(int unit, int grain) const {
    return steps.first + (grain > 0 ? least(unit * ceil_div(steps.count, length), steps.count)
                                    : greatest(unit - kStartCost, 0));
  }

  OPFORGE_DEVICE RowBlock block(const AttentionParams& p, int index) const {
    const int head = blocks == p.num_kv_heads ? index : index / blocks_per_head(p);
    const int first_row = (index - head * blocks_per_head(p)) * kSplitKvRows;
    return {seq, head, first_row, least(kSplitKvRows, seq.q_len * p.gqa_ratio - first_row)};
  }
};

/// A CTA's place in its share. One thread moves it on, in shared memory, for all warps to read.
struct Place {
  // What is left of the share, in units from the start of block.seq.
  int64_t begin, end;
  int64_t share;
  int grain;  ///< 0 for units of one step.

  /// The part of the share that is in hand, which is units [from, to) of the `length` of `block`.
  RowBlock block;
  int from, to, length;
  KeyRange live;
  int first_step, end_step;
  bool idle;  ///< The CTA has no share.

  /// By one warp, each lane adding up a run of the sequences.
  template <int kKeys>
  OPFORGE_DEVICE void start(const SplitKvParams& p, Sequences sequences) {
    const int lane = threadIdx.x, run = ceil_div(p.num_seqs, 32);
    int64_t own, through, total;
    int coarse = 0;
#pragma unroll 1
    for (;;) {
      int blocks = 0;
      own = 0;
#pragma unroll 1
      for (int i = lane * run; i < least((lane + 1) * run, p.num_seqs); ++i) {
        const Load<kKeys> load(p, sequences[i], coarse);
        own += load.units();
        blocks = least(blocks + load.blocks, p.partials.num_ctas);
      }
      through = own;
      for (int distance = 1; distance < least(p.num_seqs, 32); distance *= 2) {
        const int64_t earlier = simt::shuffle_up(through, distance);
        if (lane >= distance) through += earlier;
      }
      total = simt::shuffle(through, least(p.num_seqs, 32) - 1);
      blocks = simt::warp_sum(blocks);
      if (coarse > 0 || blocks == 0 || 2 * blocks > p.partials.num_ctas) break;
      coarse = grain_for(total - kStartCost * blocks, p.partials.num_ctas - blocks);
    }
    const int64_t size =
        coarse > 0
            ? 1
            : greatest<int64_t>(quotient(total + p.partials.num_ctas - 1, p.partials.num_ctas),
                                kStartCost + 1);
    const int64_t at = blockIdx.x * size, skipped = through - own;
    if (at >= total && lane == 0) idle = true;
    if (at >= skipped && at < through) {
      share = size, grain = coarse;
      take<kKeys>(p, sequences, lane * run, at - skipped, least(at + size, total) - skipped);
    }
  }

  /// By one thread.
  template <int kKeys>
  OPFORGE_DEVICE void advance(const SplitKvParams& p) {
    take<kKeys>(p, {p, nullptr}, block.seq.index, begin, end);
  }

  /// Of the CTA's first part. Whoever begins a row block may have another to merge.
  OPFORGE_DEVICE Merging merging() const {
    const int cta = blockIdx.x;
    if (idle || (grain > 0 ? length == 1 : from == 0)) return {};
    if (grain > 0) return {block, cta - from, length, from, length};
    const auto ctas_for = [&](int units) {
      return static_cast<int>(quotient(units + share - 1, share));
    };
    const int earlier = ctas_for(from), later = ctas_for(length - to);
    return {block, cta - earlier, earlier + later + 1, earlier - 1, earlier + later};
  }

 private:
  /// Takes the part at `at`, counted from the start of sequence `index` like `limit`.
  template <int kKeys>
  OPFORGE_DEVICE void take(const AttentionParams& p, Sequences sequences, int index, int64_t at,
                           int64_t limit) {
    Load<kKeys> load(p, sequences[index], grain);
    while (at >= load.units()) {
      at -= load.units();
      limit -= load.units();
      load = Load<kKeys>(p, sequences[++index], grain);
    }
    const auto which = static_cast<int>(quotient(at, load.length));
    const int64_t start = int64_t{which} * load.length;
    const auto first = static_cast<int>(at - start);
    const auto last = static_cast<int>(least<int64_t>(limit - start, load.length));
    begin = start + last, end = limit;
    block = load.block(p, which);
    from = first, to = last, length = load.length;
    live = load.live;
    first_step = load.step_at(first, grain), end_step = load.step_at(last, grain);
    idle = false;
  }
};

}  // namespace opforge::sm80
