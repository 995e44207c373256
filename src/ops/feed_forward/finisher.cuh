// The warps that fetch each step's input, add up the boxes' products in order, and are the
// epilogue. A thread has one row of one token in each tile of 8 tokens.
#pragma once

#include "ops/feed_forward/schedule.cuh"
#include "ops/gemm/epilogue.cuh"

namespace opforge::feed_forward {

template <int kTiles>
class Finisher {
 public:
  OPFORGE_DEVICE explicit Finisher(const KernelParams& p)
      : p_(p), gatherer_(shared().gathered, p.num_tokens) {}

  /// Those that have tokens.
  static OPFORGE_DEVICE int warps(const Params& p) {
    return least(ceil_div(p.num_tokens, 2), kFinishers);
  }

  OPFORGE_DEVICE void run() {
    for (int channel = 64 * finisher_thread(); channel < p_.hidden_size && blockIdx.x < 2;
         channel += 64 * kFinisherThreads)
      simt::prefetch_line((blockIdx.x == 0 ? p_.norm_weight : p_.in_norm_weight) + channel);
    simt::pdl_wait();
    const bool has_tokens = finisher_thread() / 32 < warps(p_);
    for_own_units(
        p_, shared().routes, [&](Role role) { begin(role); },
        [&](Unit unit) {
          if (has_tokens) finish(unit);
        });
  }

 private:
  static OPFORGE_DEVICE int row() { return threadIdx.x % kUnitRows; }

  /// Threads past the last token repeat it.
  OPFORGE_DEVICE int token(int n) const {
    return least(8 * n + finisher_thread() / kUnitRows, p_.num_tokens - 1);
  }
  OPFORGE_DEVICE bool writes(int n) const {
    return 8 * n + finisher_thread() / kUnitRows < p_.num_tokens;
  }

  OPFORGE_DEVICE void begin(Role role) {
    if (role == kTriggeringStep) simt::pdl_launch_dependents();
    const Input& from = p_.inputs[role];
    BFloat16* rows = Shared::input(p_, 0) + from.offset;
    if (from.width > 0) {
      sync_finishers();  // All are done with the last input.
      gatherer_.gather(rows, p_.shared.input_stride, from, role != kOutProj);
      sync_finishers();
      if (role == kLogits) shared().routes.choose(p_, rows);
    }
    if (finisher_thread() == 0) Barrier::arrive(&shared().has_input[role]);
    if (role == kLogits && from.width > 0) shared().routes.weigh(p_, rows);
    if (role == kFirstSum || role == kSecondSum) find_scales();
  }

  OPFORGE_DEVICE void find_scales() {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      const auto* parts =
          reinterpret_cast<const float4*>(Shared::input(p_, token(n)) + p_.hidden_size);
      float squares = 0;
#pragma unroll 1
      for (int i = row(); i < p_.hidden_size / kUnitRows / 4; i += kUnitRows)
        squares += parts[i].x + parts[i].y + parts[i].z + parts[i].w;
      squares = simt::warp_reduce(squares, simt::Plus{}, kUnitRows);
      scales_[n] = rsqrtf(__fdividef(squares, p_.hidden_size) + p_.eps);
    }
  }

  OPFORGE_DEVICE void finish(Unit unit) {
    if (unit.role == kOutProj || unit.role == kDown) return add_to_stream(unit);
    const int own = unit.index * kUnitRows + row();
    const int column = own + (unit.role == kExtra ? p_.matrices[kIn].rows : 0);
    const bool is_output = unit.role >= kIn && own < p_.matrices[unit.role].rows;
    const float bias = is_output && p_.bias.data ? p_.bias.at<BFloat16>(column) : 0;
    float sums[kTiles];
    add_up(sums, p_.matrices[unit.role].boxes);
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      const float product = sums[n] * scales_[n];
      if (unit.role >= kIn) {
        if (is_output && writes(n))
          p_.out.row<BFloat16>(0, token(n))[column] = simt::round_to<BFloat16>(product + bias);
      } else if (unit.role == kRouter) {
        if (writes(n))
          publish_word(p_.inputs[kLogits], token(n), 2 * own, Routes::word_of(p_, own, product));
      } else {
        const float up = simt::shuffle_xor(product, kUnitRows / 2);
        if (writes(n) && row() < kUnitRows / 2) activate(unit, token(n), product, up);
      }
    }
  }

  /// The first lanes await and release a stage each.
  OPFORGE_DEVICE void add_up(float (&sums)[kTiles], int boxes) {
    constexpr int kAtOnce = 4;
    const int lane = threadIdx.x % 32;
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    while (boxes > 0) {
      const int count = least(least(boxes, kAtOnce), p_.shared.stages - at_.stage);
      const float* products = Shared::products_in(p_, at_.stage) + row();
      const int own = at_.stage + least(lane, count - 1);
      shared().products.await_full({own, at_.phase});
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
        for (int n = 0; n < kTiles; ++n)
          sums[n] += i < count ? products[(i * p_.num_tokens + token(n)) * kUnitRows] : 0;
      }
      __syncwarp();
      if (lane < count) shared().products.release_own(own);
      at_.advance(p_, count);
      boxes -= count;
    }
  }

  /// `sum` holds the stream between the two additions.
  OPFORGE_DEVICE void add_to_stream(Unit unit) {
    const bool is_first = unit.role == kOutProj;
    const int column = unit.index * kUnitRows + row();
    const BFloat16 weight = (is_first ? p_.norm_weight : p_.in_norm_weight)[column];
    BFloat16 residuals[kTiles];
#pragma unroll
    for (int n = 0; n < kTiles; ++n)
      residuals[n] = (is_first ? p_.residual : p_.sum).template row<BFloat16>(0, token(n))[column];
    const int routed = is_first ? 0 : shared().routes.count() * p_.matrices[kRoutedDown].boxes;
    const Input& to = p_.inputs[is_first ? kFirstSum : kSecondSum];
    float sums[kTiles];
    add_up(sums, p_.matrices[unit.role].boxes + routed);
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      const BFloat16 rounded = simt::round_to<BFloat16>(sums[n] + to_float(residuals[n]));
      const float value = to_float(rounded);
      const float squares = simt::warp_reduce(value * value, simt::Plus{}, kUnitRows);
      if (!writes(n)) continue;
      // Without its sign and its last bit, neither half of a float looks unwritten.
      if (row() == 0)
        publish_word(to, token(n), p_.hidden_size + 2 * unit.index,
                     __float_as_uint(squares) & 0x7ffffffe);
      publish(to, token(n), column, value * (to_float(weight) + p_.weight_offset));
      p_.sum.row<BFloat16>(0, token(n))[column] = rounded;
    }
  }

  /// Activations take their experts' weights with them, so that down is one sum over all experts.
  OPFORGE_DEVICE void activate(Unit unit, int token, float gate, float up) const {
    const int num_experts = p_.matrices[kRoutedUp].experts;
    int column = unit.index * (kUnitRows / 2) + row();
    float weight = 1;
    if (unit.place >= 0) {
      const int choice = shared().routes.choice(unit.place, token);
      if (choice < 0) return;
      column += first_activation(p_, choice);
      weight = shared().routes.weight(token * p_.top_k + choice);
    } else if (p_.matrices[kRouter].rows > num_experts) {
      const BFloat16* logits = Shared::input(p_, token) + p_.inputs[kLogits].offset;
      weight = sigmoid<simt::Math>(to_float(logits[2 * num_experts]));
    }
    publish(p_.inputs[kActivations], token, column, weight * simt::gated(p_.activation, gate, up));
  }

  const KernelParams& p_;
  Gatherer gatherer_;
  Cursor at_;
  float scales_[kTiles] = {};  ///< Of the latest norm.
};

}  // namespace opforge::feed_forward
