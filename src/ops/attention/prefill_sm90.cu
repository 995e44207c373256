// Prefill on Hopper, as in FlashAttention-3 (Shah et al., 2024): persistent and warp-specialised. A
// consumer's softmax of one step runs beside its own P V of the step before, and the two consumers
// ping-pong, so that one's softmax also hides behind the other's MMAs.
//
//   Tile      128 GQA-packed rows, 64 to a consumer warpgroup, by 128 keys, or 80 for values over
//             128; wgmma. Where row blocks are few they have 64 rows, and one consumer works alone
//   Pipeline  One producer warpgroup. Q, K and V have one to three stages each
#include "arch/sm90/wgmma.cuh"
#include "ops/attention/key_loader.cuh"
#include "ops/attention/softmax.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace sm90;

constexpr int kThreads = 3 * kWarpgroup;

struct HopperParams : PrefillParams {
  AttentionParams staged;  ///< The same call on the staged keys, which the maps then describe.
  CacheMaps maps;
};

template <int kDim_, int kValueDim_ = kDim_, bool kGates_ = false>
struct Tiling {
  static constexpr bool kGates = kGates_;
  static constexpr int kDim = kDim_, kValueDim = kValueDim_;
  static constexpr int kKeys = kValueDim > 128 ? 80 : 128;
  static constexpr int kQueryStages = kDim > 128 ? 1 : 2;
  static constexpr int kKeyStages = kDim > 64 ? 2 : 3;
  static constexpr int kValueStages = kDim > 128 ? 2 : 3;

  struct Shared {
    HeadTile<kSm90PrefillRows, kDim> q[kQueryStages];
    HeadTile<kKeys, kDim> keys[kKeyStages];
    HeadTile<kKeys, kValueDim> values[kValueStages];
    Pipeline<kQueryStages> q_pipeline;
    Pipeline<kKeyStages> key_pipeline;
    Pipeline<kValueStages> value_pipeline;
    /// By phase: they come with q, but stay in use after it. One without rows ends the consumers.
    PrefillTile blocks[2][kQueryStages];
    int tickets[2];
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

template <class T, class Tile>
class Producer {
  static constexpr int kKeys = Tile::kKeys;
  /// With one stage, they would hold up the first keys.
  static constexpr bool kQueriesLead = Tile::kQueryStages > 1;

 public:
  OPFORGE_DEVICE Producer(const HopperParams& p, typename Tile::Shared& shared)
      : p_(p), shared_(shared) {}

  OPFORGE_DEVICE void run() {
    const int count = p_.num_tiles();
    for (int index = blockIdx.x, parity = 0;; parity ^= 1) {
      const PrefillTile block = p_.work(count, index);
      if (kQueriesLead || block.rows == 0) load_queries(block);
      if (block.rows == 0) break;
      int ticket = 0;  // Without a queue, that is past the end.
      const KeyRange live = p_.live_keys(block.seq);
      const KeySteps steps = steps_of<kKeys>(p_, block);
      const AttentionParams& source = block.is_staged ? p_.staged : p_;
      for (int step = 0; step < steps.count; ++step) {
        if (threadIdx.x == 0 && step == steps.count - 1 && p_.queue)
          ticket = atomicAdd(&p_.queue->taken, 1);
        const KeyLoader<T, kKeys> loader(source, p_.maps, block, live,
                                         (steps.first + step) * kKeys);
        loader.load_keys(shared_.key_pipeline, shared_.keys, key_at_);
        if (!kQueriesLead && step == 0) load_queries(block);
        loader.load_values(shared_.value_pipeline, shared_.values, value_at_);
      }
      if (Tile::kGates) prefetch_gates(block);
      if (threadIdx.x == 0) shared_.tickets[parity] = gridDim.x + ticket;
      sync_warpgroup(0);
      index = shared_.tickets[parity];
    }
    if (p_.takes_all()) clear_padding<T, 4>(p_);
    await_all_copies();
  }

 private:
  OPFORGE_DEVICE void prefetch_gates(const PrefillTile& block) const {
    const T* row = p_.template row_of<T>(p_.gate, block, threadIdx.x);
    for (int channel = 0; channel < p_.value_dim; channel += 64) prefetch_line(row + channel);
  }

  OPFORGE_DEVICE void load_queries(const PrefillTile& block) {
    const int row = threadIdx.x;
    const T* source = row < block.rows ? p_.template row_of<T>(p_.q, block, row) : nullptr;
    shared_.q_pipeline.await_empty(q_at_);
    if (threadIdx.x == 0) {
      shared_.blocks[q_at_.phase][q_at_.stage] = block;
      shared_.q_pipeline.expect(q_at_, 0);
    }
    load_rows<32>(shared_.q[q_at_.stage], threadIdx.x / 32 * 32, source, p_.head_dim, false);
    shared_.q_pipeline.arrive_after_copies(q_at_);
    q_at_.advance();
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  Cursor<Tile::kQueryStages> q_at_;
  Cursor<Tile::kKeyStages> key_at_;
  Cursor<Tile::kValueStages> value_at_;
};

template <class T, class Tile, bool kBends>
class Consumer {
  static constexpr int kKeys = Tile::kKeys, kDim = Tile::kDim;

 public:
  OPFORGE_DEVICE Consumer(const HopperParams& p, typename Tile::Shared& shared, int index)
      : p_(p), shared_(shared), index_(index) {}

  OPFORGE_DEVICE void run() {
    if (index_ == 1) pingpong_arrive(index_);
    float s[kKeys / 2];
    bool has_rows = start_block(s);
    cute::warpgroup_wait<0>();
    pin(s);
    while (has_rows) {
      has_rows = attend(s);
      cute::warpgroup_wait<0>();
      pin(s);
    }
  }

 private:
  /// Starts the next row block's first MMA, which means nothing if there is no such block.
  OPFORGE_DEVICE bool start_block(float (&s)[kKeys / 2]) {
    shared_.q_pipeline.await_full(q_at_);
    const bool has_rows = shuffle(shared_.blocks[q_at_.phase][q_at_.stage].rows, 0) > 0;
    if (has_rows) shared_.key_pipeline.await_full(key_at_);
    start_keys(s);
    return has_rows;
  }

  /// Goes on from the first scores in `s`, and ends with start_block().
  OPFORGE_DEVICE bool attend(float (&s)[kKeys / 2]) {
    const PrefillTile& block = shared_.blocks[q_at_.phase][q_at_.stage];
    const KeySteps steps = steps_of<kKeys>(p_, block);
    const int count = shuffle(steps.count, 0);
    WarpSoftmax<T, kBends> softmax(p_, block, index_ * 64 + threadIdx.x % kWarpgroup / 32 * 16);
    float acc[Tile::kValueDim / 2] = {};
    uint4 weights[kKeys / 16];
    const auto weigh = [&](int step) {
      pin(s);
      shared_.key_pipeline.release(key_at_.stage);
      key_at_.advance();
      if (step == count - 1) shared_.q_pipeline.release(q_at_.stage);
      softmax.weigh(s, (steps.first + step) * kKeys);
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) weights[n] = as_operand<T>(s, n);
    };
    const auto finish_values = [&](auto later_mmas) {
      cute::warpgroup_wait<later_mmas>();
      pin(acc);
      shared_.value_pipeline.release(value_at_.stage);
      value_at_.advance();
    };

    weigh(0);
    round_weights();
#pragma unroll 1
    for (int step = 1; step < count; ++step) {
      shared_.key_pipeline.await_full(key_at_);
      if (p_.tile_rows > 64) pingpong_wait(index_);
      start_keys(s);
      start_values(acc, weights);
      if (p_.tile_rows > 64) pingpong_arrive(index_);
      cute::warpgroup_wait<1>();
      weigh(step);
      finish_values(Constant<0>{});
      round_weights();
      Tile::kValueDim > 128 ? softmax.rescale_if_needed(acc) : softmax.rescale(acc);
    }
    start_values(acc, weights);
    q_at_.advance();
    if (shuffle(block.parts, 0) > 1) {
      finish_values(Constant<0>{});
      softmax.write_partial(acc, p_.partials, p_.partial_row(block));
      return start_block(s);
    }
    // If the next queries are there already, their MMA runs beside the epilogue.
    constexpr bool kEarly = Tile::kQueryStages > 1;
    const bool has_more = kEarly && start_block(s);
    const auto ends = softmax.finish();
    finish_values(Constant<int{kEarly}>{});
    softmax.template write<Tile::kGates>(acc, ends);
    return kEarly ? has_more : start_block(s);
  }

  /// Starts s = q * keys^T.
  OPFORGE_DEVICE void start_keys(float (&s)[kKeys / 2]) {
    const uint64_t q = descriptor(shared_.q[q_at_.stage].atoms[0], index_ * 64);
    const uint64_t keys = descriptor(shared_.keys[key_at_.stage].atoms[0]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      const auto along = [&](int rows) {
        return d / 4 * (rows / 16) * kNext16Rows + d % 4 * kNext16Columns;
      };
      wgmma<T, kKeys, false>(s, q + along(kSm90PrefillRows), keys + along(kKeys), d > 0);
    }
    cute::warpgroup_commit_batch();
  }

  /// Starts acc += weights * values.
  OPFORGE_DEVICE void start_values(float (&acc)[Tile::kValueDim / 2],
                                   uint4 (&weights)[kKeys / 16]) {
    const uint64_t values = descriptor(shared_.values[value_at_.stage].atoms[0]);
    shared_.value_pipeline.await_full(value_at_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n)
      wgmma_from_registers<T, true>(acc, weights[n], values + n * kNext16Rows);
    cute::warpgroup_commit_batch();
  }

  const HopperParams& p_;
  typename Tile::Shared& shared_;
  int index_;
  Cursor<Tile::kQueryStages> q_at_;
  Cursor<Tile::kKeyStages> key_at_;
  Cursor<Tile::kValueStages> value_at_;
};

/// Bending logits takes registers that the plain kernel needs.
template <class T, class Tile, bool kBends>
__global__ __launch_bounds__(kThreads,
                             1) void prefill_kernel(const __grid_constant__ HopperParams p) {
  auto& shared = *aligned_shared<typename Tile::Shared>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  const int consumers = p.tile_rows / 64;
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(kWarpgroup + 1, consumers * 4);
    shared.key_pipeline.init(kWarpgroup, consumers * 4);
    shared.value_pipeline.init(kWarpgroup, consumers * 4);
  }
  __syncthreads();
  pdl_wait_and_launch();

  if (warpgroup == 0) {
    shrink_registers<56>();
    Producer<T, Tile>(p, shared).run();
  } else {
    grow_registers<224>();
    if (warpgroup <= consumers) Consumer<T, Tile, kBends>(p, shared, warpgroup - 1).run();
  }
}

AttentionParams on_staged_keys(const PrefillParams& given) {
  AttentionParams p = given;
  if (given.staging.slabs == 0) return p;
  p.is_fp8 = false;
  p.keys = given.staging.keys, p.values = given.staging.values;
  p.block_table = {};
  p.num_blocks = 1;
  p.block_size = Divisor(p.max_kv_len = given.staging.slabs * kStagedSlab);
  return p;
}

template <class T, class Tile>
void launch_prefill(const PrefillParams& p, const Launch& launch) {
  const int64_t ctas =
      least<int64_t>(int64_t{p.max_tiles} * p.num_kv_heads, launch.device.num_units);
  const AttentionParams staged = on_staged_keys(p);
  launch_grid(
      p.bends_logits() ? prefill_kernel<T, Tile, !Tile::kGates> : prefill_kernel<T, Tile, false>,
      {ctas, kThreads, sizeof(typename Tile::Shared)}, launch,
      HopperParams{p, staged, describe_cache(staged, Tile::kKeys)});
}

}  // namespace

void attention_prefill_sm90(const PrefillParams& p, const Launch& launch) {
  if (p.is_wide()) {
    using Tile = Tiling<WideHeads::kExpandedKeyDim, WideHeads::kExpandedValueDim>;
    return dispatch_16_bit(
        p.dtype, [&](auto type) { launch_prefill<type_of<decltype(type)>, Tile>(p, launch); });
  }
  dispatch_heads(p, [&](auto type, auto dim) {
    using T = type_of<decltype(type)>;
    p.gate.data ? launch_prefill<T, Tiling<kMaxNarrowHeadDim, kMaxNarrowHeadDim, true>>(p, launch)
                : launch_prefill<T, Tiling<dim>>(p, launch);
  });
}

}  // namespace opforge
