// A warp runs alone until the next barrier, and a lane until the next shuffle, so that any exchange
// through memory without a barrier reads stale data. The order turns round from CTA to CTA and from
// launch to launch, so that it does not matter who would have had to come first.
#include "scheduler.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "fibre.h"

namespace host_simt {
namespace {

constexpr int kLanes = HOST_SIMT_LANES;
constexpr int kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 48 << 10;

enum class State { ready, exchanging, at_barrier, done };

void run_threads();

struct Thread {
  Fibre fibre{run_threads};
  dim3 index;
  State state = State::done;
  uint64_t offer = 0;
};

std::vector<Thread> threads;
Thread* current;
Exchange exchanged;
const std::function<void()>* body;
const char* fault;
bool backwards;

void wait(State state) {
  current->state = state;
  Fibre::suspend();
}

void run_threads() {
  for (;;) {
    (*body)();
    wait(State::done);
  }
}

int in_order(int i, int count) { return backwards ? count - 1 - i : i; }

/// Until each lane is at a barrier or done. Returns whether any is at a barrier.
bool run_warp(Thread* lanes, int count) {
  const auto any = [&](State state) {
    return std::any_of(lanes, lanes + count, [&](const Thread& t) { return t.state == state; });
  };
  for (;;) {
    for (int i = 0; i < count; ++i) {
      lane = in_order(i, count);
      current = lanes + lane;
      threadIdx = current->index;
      if (current->state != State::done) current->fibre.resume();
    }
    if (!any(State::exchanging)) return any(State::at_barrier);
    if (any(State::at_barrier)) fault = "a warp is split between a shuffle and a barrier";
    if (fault) return false;
    exchanged.votes = 0;
    for (int i = 0; i < kLanes; ++i) {
      const bool present = i < count && lanes[i].state == State::exchanging;
      exchanged.values[i] = present ? lanes[i].offer : ~uint64_t{0};
      exchanged.votes |= uint64_t{present && lanes[i].offer != 0} << i;
    }
  }
}

void run_block(int size) {
  for (int i = 0; i < size; ++i) {
    threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    threads[i].state = State::ready;
  }
  const int warps = (size + kLanes - 1) / kLanes;
  for (bool waiting = true; waiting && !fault;) {
    waiting = false;
    for (int i = 0; i < warps && !fault; ++i) {
      const int first = in_order(i, warps) * kLanes;
      waiting |= run_warp(&threads[first], std::min(kLanes, size - first));
    }
  }
}

}  // namespace

const Exchange& exchange(uint64_t value, bool names_every_lane) {
  if (!names_every_lane) fault = "a shuffle's mask leaves out lanes";
  current->offer = value;
  wait(State::exchanging);
  return exchanged;
}

void barrier() { wait(State::at_barrier); }

const char* launch(const std::function<void()>& kernel, dim3 blocks, dim3 block_threads,
                   size_t shared_bytes) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const auto size = static_cast<int>(block_threads.x * block_threads.y * block_threads.z);
  if (size < 1 || size > kMostThreads) return "a block must have 1 to 1024 threads";
  if (shared_bytes > kMostSharedBytes) return "a block must have at most 48 KiB of shared memory";
  if (fault) threads.clear();  // They were left in the middle of a kernel.
  threads.resize(kMostThreads);

  static bool first_backwards = false;
  first_backwards = !first_backwards;
  std::vector<unsigned char> shared;
  body = &kernel;
  fault = nullptr;
  gridDim = blocks;
  blockDim = block_threads;
  for (unsigned block = 0; block < blocks.x && !fault; ++block) {
    shared.assign(shared_bytes, 0xff);
    dynamic_shared = shared.data();
    blockIdx = {first_backwards ? blocks.x - 1 - block : block, 0, 0};
    backwards = first_backwards != (block % 2 == 1);
    run_block(size);
  }
  return fault;
}

}  // namespace host_simt
