// Absorbed MLA on Hopper, after FlashMLA (Li and Liu, 2025). 64 rows of results fill the registers
// of two warpgroups, so each has half of the channels. The first also makes the scores and their
// softmax, and hands the weights to the second. A latent is loaded once, as key and as value.
//
//   Tile      64 rows of queries' heads by 64 latents; wgmma
//   Pipeline  One producer warpgroup, and two stages of latents, which with Q fill shared memory
#include "arch/sm90/wgmma.cuh"
#include "ops/attention/key_loader.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/attention/wide_work.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace sm90;

constexpr int kRows = kSm90LatentRows, kKeys = kSm90LatentKeys, kStages = 2,
              kChannels = kMaxHeadDim / 2;

/// From so many steps for each SM, the memory sets the pace. The first latents are then prefetched,
/// and those that only one row block reads leave the L2 first.
constexpr int kLongSteps = 4;

struct LatentParams : PrefillParams {
  CacheMaps maps;
  int early_keys;  ///< That each CTA prefetches before the PDL wait.
};

struct Shared {
  HeadTile<kRows, kMaxLatentDim> q;
  HeadTile<kKeys, kMaxLatentDim> latents[kStages];
  // From each thread of the first consumer to its like in the second.
  union {
    uint4 weights[kKeys / 16][kWarpgroup];
    Vector<OnlineSoftmax, 2> last_states[kWarpgroup];
  };
  float2 corrections[kWarpgroup];
  Pipeline<1> q_pipeline, handover;
  Pipeline<kStages> pipeline;
  PrefillTile block;
};
static_assert(sizeof(Shared) <= 227 * 1024);

/// One to a thread, by the lengths and the table as they are.
OPFORGE_DEVICE void prefetch_first_latents(const LatentParams& p) {
  const PrefillTile tile = split_keys(p, /*guesses=*/true);
  if (tile.rows == 0) return;
  const int key = steps_of<kKeys>(p, tile).first * kKeys + threadIdx.x;
  const auto* row =
      static_cast<const char*>(p.keys.at(p.place(tile.seq, p.live_keys(tile.seq), key), 0));
  for (int at = 0; row && at < p.head_dim * (p.is_fp8 ? 1 : 2); at += 128) prefetch_line(row + at);
}

template <class T>
OPFORGE_DEVICE void produce(const LatentParams& p, Shared& shared, KeySteps steps) {
  constexpr int kShare = kRows / 4;
  const PrefillTile& block = shared.block;
  const KeyRange live = p.live_keys(block.seq);
  Cursor<kStages> at;
#pragma unroll 1
  for (int step = 0; step < steps.count; ++step) {
    KeyLoader<T, kKeys>(p, p.maps, block, live, (steps.first + step) * kKeys)
        .load_keys(shared.pipeline, shared.latents, at);
    if (step > 0) continue;
    const int first_row = threadIdx.x / 32 * kShare, row = first_row + threadIdx.x % kShare;
    load_rows<kShare>(shared.q, first_row,
                      row < block.rows ? p.row_of<T>(p.q, block, row) : nullptr, p.head_dim, false);
    shared.q_pipeline.arrive_after_copies({});
  }
  await_all_copies();
}

template <class T, bool kLeads>
class Consumer {
 public:
  OPFORGE_DEVICE Consumer(const LatentParams& p, Shared& shared)
      : p_(p), shared_(shared), softmax_(p, shared.block, thread() / 32 * 16) {}

  OPFORGE_DEVICE void run(KeySteps steps) {
    if (kLeads) shared_.q_pipeline.await_full({});
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, at_.advance()) {
      uint4 weights[kKeys / 16];
      shared_.pipeline.await_full(at_);
      const float2 corrections =
          kLeads ? weigh(weights, (steps.first + step) * kKeys) : take_over(weights);
      add_values(weights, corrections);
      shared_.pipeline.release(at_.stage);
    }
    hand_over([&] {
      kLeads ? shared_.last_states[thread()] = softmax_.states()
             : softmax_.states() = shared_.last_states[thread()];
    });
    const int first_channel = kLeads ? 0 : kChannels;
    if (shared_.block.parts > 1)
      return softmax_.write_partial(acc_, p_.partials, p_.partial_row(shared_.block),
                                    first_channel);
    softmax_.write(acc_, softmax_.finish(kLeads), first_channel);
  }

 private:
  static OPFORGE_DEVICE int thread() { return threadIdx.x % kWarpgroup; }

  /// `access` writes in the first consumer, and reads in the second.
  template <class F>
  OPFORGE_DEVICE void hand_over(F access) {
    kLeads ? shared_.handover.await_empty(handed_) : shared_.handover.await_full(handed_);
    access();
    kLeads ? void(shared_.handover.expect(handed_, 0)) : shared_.handover.release_own(0);
    handed_.advance();
  }

  OPFORGE_DEVICE float2 weigh(uint4 (&weights)[kKeys / 16], int first_key) {
    float s[kKeys / 2];
    const uint64_t q = descriptor(shared_.q.atoms[0]),
                   keys = descriptor(shared_.latents[at_.stage].atoms[0]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int d = 0; d < kMaxLatentDim / 16; ++d) {
      const auto along = [&](int rows) {
        return d / 4 * (rows / 16) * kNext16Rows + d % 4 * kNext16Columns;
      };
      wgmma<T, kKeys, false>(s, moved(q, along(kRows)), moved(keys, along(kKeys)), d > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(s);
    softmax_.weigh(s, first_key);
    const float2 corrections{softmax_.correction(0), softmax_.correction(1)};
    hand_over([&] {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n)
        store_word(&shared_.weights[n][thread()], weights[n] = as_operand<T>(s, n));
      shared_.corrections[thread()] = corrections;
    });
    return corrections;
  }

  OPFORGE_DEVICE float2 take_over(uint4 (&weights)[kKeys / 16]) {
    float2 corrections;
    hand_over([&] {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) weights[n] = shared_.weights[n][thread()];
      corrections = shared_.corrections[thread()];
    });
    return corrections;
  }

  OPFORGE_DEVICE void add_values(uint4 (&weights)[kKeys / 16], float2 corrections) {
    if (__any_sync(kAllLanes, corrections.x != 1 || corrections.y != 1)) {
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) acc_[i] *= i / 2 % 2 ? corrections.y : corrections.x;
    }
    const uint64_t values =
        descriptor(shared_.latents[at_.stage].atoms[kLeads ? 0 : kChannels / 64]);
    pin(acc_), pin(weights);
    cute::warpgroup_arrive();
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n)
      wgmma_from_registers<T, true>(acc_, weights[n], moved(values, n * kNext16Rows));
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(acc_);
  }

  const LatentParams& p_;
  Shared& shared_;
  WarpSoftmax<T, false> softmax_;
  Cursor<kStages> at_;
  Cursor<1> handed_;
  float acc_[kChannels / 2] = {};
};

template <class T>
__global__ __launch_bounds__(3 * kWarpgroup,
                             1) void latent_kernel(const __grid_constant__ LatentParams p) {
  auto& shared = *aligned_shared<Shared>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x == 0) {
    if (p.maps.box_rows > 0) cute::prefetch_tma_descriptor(&p.maps.keys);
    shared.q_pipeline.init(kWarpgroup, 1);
    shared.handover.init(kWarpgroup, kWarpgroup);
    shared.pipeline.init(kWarpgroup, 2 * 4);
  }
  if (threadIdx.x < p.early_keys) prefetch_first_latents(p);
  await_work(p, shared.block);
  launch_merge();
  clear_padding<T, 3 * 4>(p);
  if (shared.block.rows == 0) return;
  KeySteps steps = steps_of<kKeys>(p, shared.block);
  steps.count = shuffle(steps.count, 0);

  if (warpgroup == 0) {
    shrink_registers<56>();
    produce<T>(p, shared, steps);
  } else {
    grow_registers<224>();
    warpgroup == 1 ? Consumer<T, true>(p, shared).run(steps)
                   : Consumer<T, false>(p, shared).run(steps);
  }
}

}  // namespace

void attention_latent_sm90(const PrefillParams& p, const Launch& launch) {
  const bool is_long =
      int64_t{p.num_seqs} * p.max_kv_len >= int64_t{kLongSteps} * kKeys * launch.device.num_units;
  LatentParams params{p, describe_cache(p, kKeys), is_long && splits_keys(p) ? kStages * kKeys : 0};
  if (is_long && p.num_tokens * p.gqa_ratio <= kRows * p.num_seqs) params.maps.hint = kReadOnce;
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(latent_kernel<type_of<decltype(type)>>,
                {p.max_tiles, 3 * kWarpgroup, sizeof(Shared)}, launch, params);
  });
}

}  // namespace opforge
