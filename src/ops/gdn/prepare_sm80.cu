// Chunked Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), first step: lists the chunks, and
// makes the WY representation of each (Yang et al., 2024), all in parallel. With the layer's ends,
// it first makes a chunk's queries, keys and values by their convolution.
//
//   Tile      Per warpgroup, a chunk of 64 tokens of two value heads, with a warp for each
//             triangular matrix; mma.sync
//   Pipeline  Persistent, with up to four warpgroups out of step in a CTA. That fills an SM, so a
//             smaller grid leaves whole ones to the recurrence
#include "ops/gdn/chunk_conv.cuh"
#include "ops/gdn/chunk_wy.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kListThreads = 256;
constexpr int kWarpgroupThreads = 32 * kChunkWarps;
constexpr int kMostWarpgroups = 4;  ///< With more, registers spill.
constexpr int kStaggerNanoseconds = 2000;

/// The order of the lists depends on timing, but no result depends on that order.
__global__ __launch_bounds__(kListThreads) void list_kernel(const __grid_constant__ ChunkParams p) {
  __shared__ int num_runs;
  __shared__ unsigned long long num_chunks;
  if (threadIdx.x == 0) num_runs = 0, num_chunks = 0;
  __syncthreads();
  pdl_wait_and_launch();
  for (int index = threadIdx.x; index < p.batch.num_runs(); index += kListThreads) {
    const Run run = p.batch.run(index);
    if (!p.is_chunked(run)) continue;
    const int count = ceil_div(run.length, kChunk);
    const auto first = atomicAdd(&num_chunks, count);
    const int place = atomicAdd(&num_runs, 1);
    // Only offsets that fall can overflow a list.
    if (place < p.max_runs) {
      p.runs[place] =
          first + count <= p.max_chunks ? ChunkedRun{run, static_cast<int>(first)} : ChunkedRun{};
    }
  }
  for (int i = threadIdx.x; i < p.max_chunks; i += kListThreads) p.chunks[i] = {};
  for (int64_t i = threadIdx.x; i < int64_t{p.max_chunks} * p.num_k_heads; i += kListThreads) {
    p.pairs_done[i] = 0;
  }
  __syncthreads();
  for (int place = threadIdx.x / 32; place < p.max_runs; place += kListThreads / 32) {
    const ChunkedRun entry = place < num_runs ? p.runs[place] : ChunkedRun{};
    if (place >= num_runs && threadIdx.x % 32 == 0) p.runs[place] = entry;
    for (int i = threadIdx.x % 32; i * kChunk < entry.run.length; i += 32) {
      p.chunks[entry.first_chunk + i] = chunk_of(entry.run, i);
    }
  }
}

OPFORGE_INLINE int64_t count_tasks(const ChunkParams& p) {
  return int64_t{p.max_chunks} * p.num_k_heads * p.pairs_per_key();
}

OPFORGE_DEVICE int warpgroup() { return threadIdx.x / kWarpgroupThreads; }

template <int kKeyDim>
OPFORGE_DEVICE WyInputs<kKeyDim>& own_inputs() {
  return aligned_shared<WyInputs<kKeyDim>>()[warpgroup()];
}

OPFORGE_DEVICE void sync_warpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup()), "n"(kWarpgroupThreads) : "memory");
}

/// The CTA's next task, once this warpgroup has ended its last. Schedulers favour some warpgroups,
/// so with fixed shares the others would fall behind, and hold up the recurrence.
template <int kKeyDim>
OPFORGE_DEVICE unsigned draw_task() {
  unsigned& ticket = own_inputs<kKeyDim>().ticket;
  if (threadIdx.x % kWarpgroupThreads == 0)
    ticket = atomicAdd(&aligned_shared<WyInputs<kKeyDim>>()->tickets_drawn, 1);
  sync_warpgroup();
  return shuffle(ticket, 0) * gridDim.x + blockIdx.x;
}

/// Inlined, its addresses would be hoisted out of the loop over tasks, and spill.
template <class T, int kKeyDim>
__device__ __noinline__ void write_wy(ChunkWy* wy, LaneGates gates, bool keys_are_scaled) {
  __builtin_assume(__isGlobal(wy));
  // Neighbouring warpgroups swap the kinds, or the longer one would always load the same
  // schedulers.
  const bool solves = (chunk_warp() + warpgroup()) % 2 == 0;
  WyWriter<T, kKeyDim>(own_inputs<kKeyDim>(), gates).write(*wy, solves, keys_are_scaled);
}

template <class T, int kKeyDim, bool kConvolves>
class Task {
 public:
  OPFORGE_DEVICE Task(const ChunkParams& p, unsigned number) : p_(p) {
    const int pairs = p.pairs_per_key();
    index_ = number / pairs / p.num_k_heads;
    k_head_ = number / pairs % p.num_k_heads;
    member_ = number % pairs * 2 + chunk_warp() / 2;
    chunk_ = index_ < p.max_chunks ? p.chunks[index_] : Chunk{};
  }

  OPFORGE_DEVICE bool exists() const { return chunk_.length > 0; }
  OPFORGE_DEVICE int* count() const {
    return p_.pairs_done + int64_t{index_} * p_.num_k_heads + k_head_;
  }

  OPFORGE_DEVICE void start_loads() {
    if (!kConvolves) {
      load_chunk<T>(inputs().rows[0], p_.k, chunk_, k_head_, 0, p_.key_dim);
      load_chunk<T>(inputs().rows[1], p_.q, chunk_, k_head_, 0, p_.key_dim);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x % 32 * 2 + i, token = chunk_.begin + row;
      const bool exists = row < chunk_.length && member_ < p_.gva_ratio;
      gates_.g[i] = exists ? p_.g.at<T>(token * p_.g.row_stride + head()) : 0;
      gates_.beta[i] = exists ? p_.beta.at<T>(token * p_.beta.row_stride + head()) : 0;
    }
  }

  OPFORGE_DEVICE void finish_loads() { kConvolves ? convolve() : await_all_copies(); }

  OPFORGE_DEVICE void finish() {
    sync_warpgroup();
    measure(0, 1);
    measure(1, p_.scale);
    sync_warpgroup();
    const bool scales_keys = std::is_same_v<T, Half> && p_.normalizes;
    if (scales_keys && member_ < 2) write_scaled_keys();
    if (member_ < p_.gva_ratio) {
      write_wy<T, kKeyDim>(p_.wy + int64_t{index_} * p_.num_v_heads + head(), gates_, scales_keys);
    }
  }

 private:
  static OPFORGE_DEVICE WyInputs<kKeyDim>& inputs() { return own_inputs<kKeyDim>(); }
  OPFORGE_DEVICE int head() const { return k_head_ * p_.gva_ratio + member_; }

  /// Among those of q, k and v. The warps take the keys, the first values, the queries and the
  /// second values.
  OPFORGE_DEVICE int convolved_head() const {
    if (chunk_warp() % 2 == 1) return 2 * p_.num_k_heads + least(head(), p_.num_v_heads - 1);
    return k_head_ + (chunk_warp() == 0 ? p_.num_k_heads : 0);
  }

  /// Of the tasks that share a key head, only the first writes out its queries and keys.
  OPFORGE_DEVICE void convolve() {
    const bool has_values = shuffle(chunk_warp() % 2, 0);
    if (shuffle(has_values && member_ >= p_.gva_ratio, 0)) return;
    const int column = threadIdx.x % 32 * kPatchChannels,
              channel = convolved_head() * kKeyDim + column;
    const PatchRows<T> out(p_.ends.conv.out, chunk_, channel);
    PatchFilter<T> filter(p_.ends.conv, chunk_, channel);
#pragma unroll 1
    for (int first = 0; first < kChunk; first += kPatchTokens) {
      const Patch results = filter.next(first);
#pragma unroll
      for (int i = 0; i < kPatchTokens; ++i)
        out.store(first + i, results[i], has_values || member_ < 2);
      if (has_values) continue;
#pragma unroll
      for (int i = 0; i < kPatchTokens; ++i)
        in_patch(inputs().rows[chunk_warp() / 2], first, column, i) = results[i];
    }
  }

  /// The factors that normalise this warp's 16 rows, from the diagonal of their Gram matrix.
  OPFORGE_DEVICE void measure(int which, float scale) {
    Block gram;
#pragma unroll
    for (int d = 0; d < kKeyDim / 16; ++d) {
      const uint4 a = load_left(inputs().rows[which], chunk_warp(), d);
      gram.add_mma<T>(a, {a.x, a.z, a.y, a.w});
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Block::row(i) != Block::column(i)) continue;
      inputs().scales[which][16 * chunk_warp() + Block::row(i)] =
          p_.normalizes ? scale * rsqrtf(gram.acc[i] + kNormEpsilon) : scale;
    }
  }

  OPFORGE_DEVICE void write_scaled_keys() {
    for_each_slot<16>(inputs().rows[0], 16 * chunk_warp(), [&](int row, int channel, uint4* slot) {
      row += 16 * chunk_warp();
      if (row >= chunk_.length || channel >= p_.key_dim) return;
      Vector<float, 8> key = load_floats<8>(reinterpret_cast<const T*>(slot));
#pragma unroll
      for (int i = 0; i < 8; ++i) key[i] *= power_below(inputs().scales[0][row]);
      store_floats(p_.keys.at<T>(chunk_.begin + row, k_head_) + channel, key);
    });
  }

  const ChunkParams& p_;
  int index_, k_head_;
  int member_;  ///< This warp's value head, among those of the key head.
  Chunk chunk_;
  LaneGates gates_;
};

template <class T, int kKeyDim, bool kConvolves>
__global__ __launch_bounds__(kMostWarpgroups* kWarpgroupThreads,
                             1) void prepare_kernel(const __grid_constant__ ChunkParams p) {
  if (threadIdx.x == 0) own_inputs<kKeyDim>().tickets_drawn = blockDim.x / kWarpgroupThreads;
  __syncthreads();
  pdl_wait_and_launch();
  const unsigned first = shuffle(warpgroup(), 0) * gridDim.x + blockIdx.x;
  // Warpgroups that kept in step would all load at once, and then all multiply.
  if (warpgroup() > 0) __nanosleep(warpgroup() * kStaggerNanoseconds * (kConvolves ? 2 : 1));
  int* unannounced = nullptr;
  const auto announce = [&] {
    if (unannounced && threadIdx.x % kWarpgroupThreads == 0) count_released(unannounced);
  };
#pragma unroll 1
  for (unsigned number = first; number < count_tasks(p); number = draw_task<kKeyDim>()) {
    Task<T, kKeyDim, kConvolves> task(p, number);
    if (!shuffle(task.exists(), 0)) {
      sync_warpgroup();  // All have read the ticket.
      continue;
    }
    task.start_loads();
    announce();  // Its fence now waits along with the loads.
    unannounced = task.count();
    task.finish_loads();
    task.finish();
  }
  announce();
}

}  // namespace

void delta_prepare_sm80(const ChunkParams& p, const Launch& launch) {
  launch_grid(list_kernel, {1, kListThreads}, launch, p);
  // In pairs, so that the SMs that they leave can take the recurrence's clusters.
  const int cluster = p.has_ends ? 2 : 1;
  const int64_t ctas = round_up(least<int64_t>(count_tasks(p), p.preparing_sms), cluster);
  dispatch_keys(p, [&](auto type, auto dim) {
    constexpr size_t kBytes = sizeof(WyInputs<dim>);
    const int room = least<int>(kMostWarpgroups, launch.device.shared_bytes / kBytes);
    const auto warpgroups = static_cast<int>(least<int64_t>(ceil_div(count_tasks(p), ctas), room));
    using T = type_of<decltype(type)>;
    launch_grid(p.has_ends ? prepare_kernel<T, kNarrowKeyDim, true> : prepare_kernel<T, dim, false>,
                {ctas, warpgroups * kWarpgroupThreads, room * kBytes, cluster}, launch, p);
  });
}

}  // namespace opforge
