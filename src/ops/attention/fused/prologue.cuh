// The prologue of fused decode attention, from the projections to shared memory and the cache.
#pragma once

#include "ops/attention/fused/mainloop.cuh"
#include "ops/rope/mixer.cuh"

namespace opforge::fused_decode {

using namespace simt;

/// QK-norm and RoPE, with 16 lanes to a head: the queries, then the key, then the value.
template <class T, int kDim>
class Prologue {
  static constexpr int N = kDim / Params::kLanesPerHead;

 public:
  OPFORGE_DEVICE Prologue(const Params& p, const Work& work)
      : p_(p.prologue),
        index_(lane_index(work.block.seq.index)),
        has_norm_(side().weight.data),
        mixer_(mixer()) {
    const RowBlock& block = work.block;
    x_ = head_ < kRows ? p.row_of<T>(p.q, block, head_)
                       : side().source.template at<T>(block.seq.index, block.kv_head);
    const int64_t slot = shuffle(index_.value(), Params::kMostAxes);
    is_padding_ = !in_range(slot, p_.cache.num_slots);
    if (!is_padding_ && in_range(head_ - kRows, 2) && work.rank == 0 && block.first_row == 0)
      cached_ = p_.cache.sides[head_ > kRows].head_at<T>(slot, p_.cache.block_size, block.kv_head) +
                column_;
    asm volatile("" : "+l"(x_), "+l"(cached_));  // Or they are worked out after the wait.
  }

  OPFORGE_DEVICE bool is_padding() const { return is_padding_; }

  OPFORGE_DEVICE void start() {
    index_.reread();
    if (head_ < kRows + 2) own_ = load<N>(x_ + column_), mates_ = load<N>(x_ + mixer_.partner);
  }

  /// Whether the token's positions and slot are still as they were.
  OPFORGE_DEVICE bool holds() const { return index_.holds(); }

  OPFORGE_DEVICE void finish(MainloopShared<T, kDim>& shared) {
    if (head_ >= kRows + 2) return;
    float squares[2] = {};
    const Vector<float, N> values = as_float(own_);
#pragma unroll
    for (int i = 0; i < N; ++i) squares[i % 2] += values[i] * values[i];
    const float mean = warp_reduce(squares[0] + squares[1], Plus{}, Params::kLanesPerHead) / kDim;
    own_ =
        round_to<T>(mixer_(own_, mates_, p_.rotary.is_neox, has_norm_ ? rsqrtf(mean + p_.eps) : 1));
    store(&shared.heads[head_][column_], own_);
    if (is_padding_) store(&shared.heads[head_][column_], Vector<T, N>{});
  }

  OPFORGE_DEVICE void write_cache() const {
    if (cached_) store(cached_, own_);
  }

 private:
  OPFORGE_DEVICE const PrologueSide& side() const {
    return p_.sides[(head_ >= kRows) + (head_ > kRows)];
  }

  /// The first lanes have the token's position on each axis, and the others its slot.
  OPFORGE_DEVICE Guess lane_index(int token) const {
    const int axis = threadIdx.x % 32;
    const bool is_position = axis < p_.rotary.num_axes;
    return {is_position ? p_.rotary.positions : p_.cache.slots, is_position ? axis : token,
            is_position ? token : 0};
  }

  OPFORGE_DEVICE Mixer<T, N> mixer() const {
    static_assert(Params::kMostAxes == 3);
    const int64_t first = shuffle(index_.value(), 0), second = shuffle(index_.value(), 1),
                  third = shuffle(index_.value(), 2);
    const auto position_on = [=](int64_t axis) {
      return axis == 0 ? first : axis == 1 ? second : third;
    };
    return {p_, side().weight, head_ <= kRows, position_on, column_};
  }

  const int head_ = threadIdx.x / Params::kLanesPerHead;
  const int column_ = threadIdx.x % Params::kLanesPerHead * N;
  const PrologueParams& p_;
  Guess index_;
  const bool has_norm_;
  const Mixer<T, N> mixer_;
  bool is_padding_;
  const T* x_;
  T* cached_ = nullptr;
  Vector<T, N> own_, mates_;
};

}  // namespace opforge::fused_decode
