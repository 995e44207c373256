// How CTAs hand each other a step's results, with no fence, flag or barrier: the buffer starts out
// full of a NaN that no rounding gives, and a reader polls until none is left. That takes one trip
// to the L2 each way, as in Lamport-style all-reduces.
#pragma once

#include "arch/sm80/mma.cuh"
#include "arch/sm90/pipeline.cuh"
#include "ops/feed_forward/params.h"

namespace opforge::feed_forward {

inline constexpr int kFinisherThreads = 32 * kFinishers;
inline constexpr uint32_t kUnwritten = 0xffff;  ///< Rounding turns every NaN into 0x7fff.

OPFORGE_DEVICE int finisher_thread() { return threadIdx.x; }

OPFORGE_DEVICE void sync_finishers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kFinisherThreads) : "memory");
}

OPFORGE_DEVICE void publish(const Input& to, int token, int column, float value) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to.data + token * to.width + column),
               "h"(simt::round_to<BFloat16>(value).bits)
               : "memory");
}

/// In two columns, neither of which may look unwritten.
OPFORGE_DEVICE void publish_word(const Input& to, int token, int column, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to.data + token * to.width + column),
               "r"(word)
               : "memory");
}

/// One finisher warp's part in bringing inputs into shared memory. It takes whole tokens' rows, or
/// pieces of them where there are more warps than tokens.
class Gatherer {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  using Barriers = uint64_t[kFinishers];

  OPFORGE_DEVICE Gatherer(Barriers& barriers, int num_tokens)
      : barrier_(&barriers[warp()]),
        shift_(num_tokens == 1 ? 2 : num_tokens == 2),
        jobs_((1u << ((num_tokens << shift_) + kFinishers - 1 - warp()) / kFinishers) - 1) {}

  /// If it `polls`, it goes on until all has been published.
  OPFORGE_DEVICE void gather(BFloat16* rows, int stride, const Input& from, bool polls) {
    const int runs = from.width / 8u, piece = warp() & ((1 << shift_) - 1), lane = threadIdx.x % 32;
    const int begin = runs * piece >> shift_, count = (runs * (piece + 1) >> shift_) - begin;
    const auto token = [&](int job) { return (job * kFinishers + warp()) >> shift_; };
    const auto row = [&](int job) {
      return reinterpret_cast<uint4*>(rows + token(job) * stride) + begin;
    };
    for (uint32_t missing = jobs_; missing != 0;) {
      if (lane == 0) Barrier::arrive_and_expect_tx(barrier_, __popc(missing) * count * 16);
      if (missing >> lane & 1) {
        cute::SM90_BULK_COPY_G2S::copy(from.data + token(lane) * from.stride + 8 * begin, barrier_,
                                       row(lane), count * 16);
      }
      Barrier::wait(barrier_, phase_);
      phase_ ^= 1;
      if (!polls) return;
#pragma unroll 1
      for (int job = 0; missing >> job != 0; ++job) {
        if (missing >> job & 1 && is_written(row(job), count)) missing ^= 1 << job;
      }
    }
  }

 private:
  static OPFORGE_DEVICE int warp() { return finisher_thread() / 32u; }

  static OPFORGE_DEVICE bool is_written(const uint4* runs, int count) {
    constexpr int kAtOnce = 5;
    uint32_t largest = 0;
#pragma unroll 1
    for (int first = threadIdx.x % 32; first < count; first += 32 * kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint4 run = runs[least(first + 32 * i, count - 1)];
        largest = __vimax3_u16x2(largest, __vimax3_u16x2(run.x, run.y, run.z), run.w);
      }
    }
    return simt::ballot(largest >> 16 == kUnwritten || (largest & 0xffff) == kUnwritten) == 0;
  }

  uint64_t* barrier_;
  int shift_;      ///< The log of a row's pieces.
  uint32_t jobs_;  ///< A bit for each of this warp's.
  uint32_t phase_ = 0;
};

}  // namespace opforge::feed_forward
