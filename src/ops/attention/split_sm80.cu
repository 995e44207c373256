// Decode, and other short sequences. All their keys, for every head, are laid end to end and cut
// into equal shares, one per worker; so the balance follows the lengths on the device. A second
// launch merges, in a fixed order, the rows that were cut.
#include "ops/attention/warp.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kKeys = 16;  ///< In one step of one warp, which is the unit of work.
constexpr int kStages = 3;

template <int kDim>
struct Worker {
  using Stage = KeysAndValues<kKeys, kDim>;

  /// A warp's own ring of stages, which afterwards holds its results.
  union Memory {
    Memory() = delete;
    Stage stages[kStages];
    struct {
      float sums[kSplitRows][kDim + 8];
      Mass masses[kSplitRows];
    } results;
  };

  static constexpr int kWarps = kSplitSharedBytes / sizeof(Memory);
  /// What starting on new rows costs, in steps.
  static constexpr int kStartCost = 2 * kWarps;
  /// Below this, another worker adds more merging than it saves.
  static constexpr int kLeastShare = 2 * kWarps;
};

/// A short sequence's work: `blocks` row blocks of `length` units each.
struct Load {
  Sequence seq;
  KeyRange live;
  KeySteps steps;
  int blocks, length;

  OPFORGE_DEVICE Load(const AttentionParams& p, int index, int start_cost)
      : seq(p.sequence(index)), live(p.live_keys(seq)), steps(steps_over<kKeys>(live)),
        blocks(is_short(p, seq) ? p.num_kv_heads * ceil_div(seq.q_len * p.group, kSplitRows) : 0),
        length(start_cost + steps.count) {}

  OPFORGE_DEVICE int64_t units() const { return int64_t{blocks} * length; }

  OPFORGE_DEVICE RowBlock block(const AttentionParams& p, int index) const {
    const int rows = seq.q_len * p.group;
    const int per_head = ceil_div(rows, kSplitRows);
    const int first_row = index % per_head * kSplitRows;
    return {seq, index / per_head, first_row, least(kSplitRows, rows - first_row)};
  }
};

/// This worker's units, counted from the start of sequence `first_seq`.
struct Share {
  int first_seq;
  int64_t begin, end, size;
};

/// Every warp works this out for itself, each lane adding up a run of the sequences.
template <class W>
OPFORGE_DEVICE Share find_share(const SplitParams& p) {
  const int lane = threadIdx.x % 32;
  const int run = ceil_div(p.num_seqs, 32);
  int64_t own = 0;
#pragma unroll 2
  for (int i = lane * run; i < least((lane + 1) * run, p.num_seqs); ++i) {
    own += Load(p, i, W::kStartCost).units();
  }
  int64_t through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  const int64_t total = shuffle(through, 31);
  const int64_t size = greatest<int64_t>(quotient(total + p.num_workers - 1, p.num_workers), W::kLeastShare);
  const int64_t begin = blockIdx.x * size;
  if (begin >= total) return {};
  const int owner = first_lane(ballot(through > begin));
  const int64_t skipped = shuffle(through - own, owner);
  return {owner * run, begin - skipped, least(begin + size, total) - skipped, size};
}

/// A weighted sum of four channels, that other such sums can be added to.
struct Partial {
  Mass mass;
  Pack<float, 4> sums{};

  OPFORGE_DEVICE void add(const Partial& other) {
    const float before = mass.max;
    mass.max = fmaxf(before, other.mass.max);
    const float own = fast_exp2(before - mass.origin());
    const float theirs = fast_exp2(other.mass.max - mass.origin());
    mass.sum = mass.sum * own + other.mass.sum * theirs;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = sums[i] * own + other.sums[i] * theirs;
  }

  template <class T>
  OPFORGE_DEVICE void write(const AttentionParams& p, const RowBlock& block, int row, int column) {
    const int token = p.token_of(block, row), head = p.head_of(block, row);
    const float factor = p.finish<T>(token, head, mass, column == 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] *= factor;
    store_floats(p.out.at<T>(token, head) + column, sums);
  }
};

OPFORGE_DEVICE int64_t partial_row(const SplitParams& p, int worker, bool began, int row) {
  return (worker * 2 + began) * p.max_rows + row;
}

/// Takes `block` through steps [begin, end), the warps in turn, and leaves each warp's results.
template <class T, int kDim>
OPFORGE_DEVICE void attend(const SplitParams& p, const RowBlock& block, KeyRange live, int begin, int end) {
  using W = Worker<kDim>;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  auto& memory = dynamic_shared<typename W::Memory>()[warp];
  const int count = ceil_div(greatest(end - begin - warp, 0), W::kWarps);
  const auto first_key = [&](int i) { return (begin + warp + i * W::kWarps) * kKeys; };
  const auto look_up = [&](int i) { return p.place(block.seq, live, first_key(i) + lane % kKeys); };

  // The block table is read one turn of the ring ahead of the keys.
  KeyPlace places[kStages - 1];
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) places[i] = look_up(i);
  WarpAttention<T, kDim> attention(p, block, 0);
#pragma unroll 1
  for (int i = 1 - kStages; i < count; ++i) {
    const int ahead = i + kStages - 1;
    __syncwarp();
    if (ahead < count) memory.stages[ahead % kStages].template load<T, kKeys>(p, block.kv_head, 0, places[0]);
    commit_copies();
    places[0] = places[1];
    if (ahead + 2 < count) places[1] = look_up(ahead + 2);
    if (i < 0) continue;
    await_copies<kStages - 1>();
    __syncwarp();
    attention.attend(memory.stages[i % kStages], first_key(i));
  }
  __syncwarp();

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = lane / 4 + 8 * h;
    const Mass mass = attention.softmax.mass(h);
    if (row >= block.rows) continue;
    if (lane % 4 == 0) memory.results.masses[row] = mass;
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      *reinterpret_cast<float2*>(&memory.results.sums[row][8 * j + lane % 4 * 2]) = {
          attention.sums[4 * j + 2 * h], attention.sums[4 * j + 2 * h + 1]};
    }
  }
}

/// Adds up the warps' results, into the output if they cover all keys, or else into the workspace.
template <class T, int kDim>
OPFORGE_DEVICE void hand_over(const SplitParams& p, const RowBlock& block, bool began, bool ended) {
  using W = Worker<kDim>;
  const auto* memories = dynamic_shared<typename W::Memory>();
#pragma unroll 2
  for (int i = threadIdx.x * 4; i < block.rows * kDim; i += W::kWarps * 32 * 4) {
    const int row = i / kDim, column = i % kDim;
    if (column >= p.head_dim) continue;
    Partial total;
#pragma unroll
    for (int warp = 0; warp < W::kWarps; ++warp) {
      const auto& results = memories[warp].results;
      total.add({results.masses[row], load<4>(&results.sums[row][column])});
    }
    if (began && ended) {
      total.write<T>(p, block, row, column);
    } else {
      const int64_t to = partial_row(p, blockIdx.x, began, row);
      store(p.sums + to * p.head_dim + column, total.sums);
      if (column == 0) p.masses[to] = total.mass;
    }
  }
}

template <class T, int kDim>
__global__ __launch_bounds__(32 * Worker<kDim>::kWarps, 2) void split_kernel(const __grid_constant__ SplitParams p) {
  using W = Worker<kDim>;
  await_predecessor();
  if (threadIdx.x == 0) p.unfinished[blockIdx.x].more = 0;

  Share share = find_share<W>(p);
  for (int index = share.first_seq; share.end > 0; ++index) {
    const Load load(p, index, W::kStartCost);
    for (int64_t at = greatest<int64_t>(share.begin, 0); at < least(share.end, load.units());) {
      const auto which = static_cast<int>(quotient(at, load.length));
      const int64_t start = int64_t{which} * load.length;
      const auto from = static_cast<int>(at - start);
      const auto to = static_cast<int>(least<int64_t>(share.end - start, load.length));
      const RowBlock block = load.block(p, which);
      const int first_step = load.steps.first - W::kStartCost;
      attend<T, kDim>(p, block, load.live, first_step + greatest(from, int{W::kStartCost}), first_step + to);
      __syncthreads();
      hand_over<T, kDim>(p, block, from == 0, to == load.length);
      if (from == 0 && to < load.length && threadIdx.x == 0) {
        p.unfinished[blockIdx.x] = {block, static_cast<int>(quotient(load.length - to + share.size - 1, share.size))};
      }
      __syncthreads();
      at = start + to;
    }
    share.begin -= load.units();
    share.end -= load.units();
  }
}

constexpr int kMergeThreads = 128;
constexpr int kMergeChannels = 32;
constexpr int kInFlight = 8;

/// Tokens before the first sequence and after the last are padding.
template <class T>
OPFORGE_DEVICE void clear_padding(const SplitParams& p) {
  const int64_t begin = p.cu_seqlens_q(0), end = p.cu_seqlens_q(p.num_seqs);
  for (int token = blockIdx.x; token < p.num_tokens; token += gridDim.x) {
    if (token >= begin && token < end) continue;
    for (int head = threadIdx.x / 32; head < p.num_kv_heads * p.group; head += kMergeThreads / 32) {
      const int column = threadIdx.x % 32 * 8;
      if (column < p.head_dim) store(p.out.at<T>(token, head) + column, Pack<T, 8>{});
      if (column == 0 && p.lse.data) *p.lse.at<float>(token, head) = -kInfinity;
    }
  }
}

/// A block takes some channels of what one worker left unfinished: a warp per row, and within it
/// several lanes for each pack of channels, which share the partial results.
template <class T>
__global__ __launch_bounds__(kMergeThreads) void merge_kernel(const __grid_constant__ SplitParams p) {
  constexpr int kPacks = kMergeChannels / 4;
  const int across = ceil_div(p.head_dim, kMergeChannels);
  const int worker = blockIdx.x / across;
  const int lane = threadIdx.x % 32;
  const int column = blockIdx.x % across * kMergeChannels + lane % kPacks * 4;
  await_predecessor();
  const Unfinished work = p.unfinished[worker];
  if (p.cu_seqlens_q.present) clear_padding<T>(p);
  if (work.more == 0) return;

  for (int row = threadIdx.x / 32; row < work.block.rows; row += kMergeThreads / 32) {
    Partial total;
    for (int first = lane / kPacks; first <= work.more && column < p.head_dim; first += kInFlight * 32 / kPacks) {
      Partial parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int next = first + i * 32 / kPacks;
        const int64_t from = partial_row(p, worker + next, next == 0, row);
        if (next <= work.more) parts[i] = {p.masses[from], load<4>(p.sums + from * p.head_dim + column)};
      }
#pragma unroll
      for (const Partial& part : parts) total.add(part);
    }
#pragma unroll
    for (int distance = kPacks; distance < 32; distance *= 2) {
      Partial other{{shuffle_xor(total.mass.max, distance), shuffle_xor(total.mass.sum, distance)}};
#pragma unroll
      for (int i = 0; i < 4; ++i) other.sums[i] = shuffle_xor(total.sums[i], distance);
      total.add(other);
    }
    if (lane < kPacks && column < p.head_dim) total.write<T>(p, work.block, row, column);
  }
}

}  // namespace

void attention_split_sm80(const SplitParams& p, const Launch& launch) {
  dispatch_heads(p, [&](auto type, auto dim) {
    using T = type_of<decltype(type)>;
    launch_grid(split_kernel<T, dim>, {p.num_workers, 32 * Worker<dim>::kWarps, kSplitSharedBytes}, launch, p);
    launch_grid(merge_kernel<T>, {int64_t{p.num_workers} * ceil_div(p.head_dim, kMergeChannels), kMergeThreads}, launch, p);
  });
}

}  // namespace opforge
