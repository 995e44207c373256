// Stages of shared memory between producer and consumer warps, each with a full and an empty
// mbarrier.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "arch/sm80/mma.cuh"

namespace opforge::sm90 {

inline constexpr auto kNoCacheHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
/// Such lines leave the L2 so soon that even a CTA running beside this one may miss them.
inline constexpr auto kReadOnce = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

/// Within the CTA, in a way that tells the compiler that all lanes agree.
OPFORGE_DEVICE int warp_index() { return simt::shuffle(threadIdx.x / 32, 0); }

/// A thread's place in the pipeline.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  /// The pipeline may use fewer stages than it has.
  OPFORGE_DEVICE void advance(int stages = kStages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

template <int kStages>
class Pipeline {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  /// By one thread. The arguments count arrivals per phase.
  OPFORGE_DEVICE void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      Barrier::init(&full_[stage], producers);
      Barrier::init(&empty_[stage], consumers);
    }
    cutlass::arch::fence_barrier_init();
  }

  OPFORGE_DEVICE void await_empty(Cursor<kStages> at) {
    Barrier::wait(&empty_[at.stage], at.phase ^ 1);
  }
  OPFORGE_DEVICE void await_full(Cursor<kStages> at) { Barrier::wait(&full_[at.stage], at.phase); }
  /// By a whole warp, without waiting. The vote tells the compiler that all lanes agree.
  OPFORGE_DEVICE bool is_full(Cursor<kStages> at) {
    return __all_sync(simt::kAllLanes, Barrier::test_wait(&full_[at.stage], at.phase, true));
  }

  /// Arrives, and returns the barrier for TMA loads of `bytes` in all to complete on.
  OPFORGE_DEVICE uint64_t* expect(Cursor<kStages> at, uint32_t bytes) {
    Barrier::arrive_and_expect_tx(&full_[at.stage], bytes);
    return &full_[at.stage];
  }

  /// One arrival, for a thread that has filled its part of the stage with ordinary stores.
  OPFORGE_DEVICE void arrive(Cursor<kStages> at) { Barrier::arrive(&full_[at.stage]); }

  /// Arrives once this thread's cp.async copies have landed.
  OPFORGE_DEVICE void arrive_after_copies(Cursor<kStages> at) {
    cutlass::arch::cpasync_barrier_arrive_noinc(&full_[at.stage]);
  }

  /// By a whole warp: one arrival.
  OPFORGE_DEVICE void release(int stage) {
    if (threadIdx.x % 32 == 0) Barrier::arrive(&empty_[stage]);
  }

  /// By a whole warp: one arrival in each of the first `ctas` of the cluster, or for 1 in this CTA.
  /// Made ahead, since a warp that feeds the tensor cores has no time for branches.
  class Releaser {
   public:
    OPFORGE_DEVICE Releaser(Pipeline& pipeline, int ctas)
        : arrives_(threadIdx.x % 32 < ctas),
          first_(cute::set_block_rank(
              cute::cast_smem_ptr_to_uint(pipeline.empty_),
              ctas > 1 ? threadIdx.x % ctas : cute::block_rank_in_cluster())) {}

    OPFORGE_DEVICE void operator()(int stage, bool wanted = true) const {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::
              "r"(first_ + 8 * stage),
          "r"(int{arrives_ && wanted})
          : "memory");
    }

   private:
    bool arrives_;
    uint32_t first_;
  };

  /// One arrival, for a thread that has made ordinary accesses to the stage.
  OPFORGE_DEVICE void release_own(int stage) { Barrier::arrive(&empty_[stage]); }

 private:
  uint64_t full_[kStages], empty_[kStages];
};

/// Orders this thread's ordinary accesses, and those that it has seen, before its TMA copies.
OPFORGE_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async;" ::: "memory"); }

/// aligned_shared(), in a register. In a tight loop the compiler would work it out again each time,
/// from a special register that is slow to read.
template <class T>
OPFORGE_DEVICE T& pinned_shared() {
  const uint32_t address = simt::shuffle(sm80::shared_address(sm80::aligned_shared<T>()), 0);
  return *static_cast<T*>(__cvta_shared_to_generic(address & ~1023u));
}

/// A barrier among the threads of one warpgroup.
OPFORGE_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

/// Ping-pong: two consumer warpgroups alternate at the tensor cores, so that each one's other work
/// hides behind the other's MMAs. The second begins by arriving.
OPFORGE_DEVICE void pingpong_wait(int consumer) {
  asm volatile("bar.sync %0, 256;" ::"r"(4 + consumer) : "memory");
}

OPFORGE_DEVICE void pingpong_arrive(int consumer) {
  asm volatile("bar.arrive %0, 256;" ::"r"(5 - consumer) : "memory");
}

template <int kRegisters>
OPFORGE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
OPFORGE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace opforge::sm90
