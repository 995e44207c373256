// Attention's prologue: QK-norm, RoPE and the cache write. A thread group within a warp takes one
// query, key or value head of one token, or in a large batch a run of them, which share their
// angles and weights. Rotation is linear, so the norm's factor comes last, and no load waits for
// it.
#include "arch/simt/thread_group.cuh"
#include "ops/cache/store.cuh"
#include "ops/rope/mixer.cuh"

namespace opforge {
namespace {

using namespace simt;

struct Params : WithTrigger<PrologueParams> {
  int tokens_ahead;
};

constexpr int kQueries = Params::kQueries, kKeys = Params::kKeys, kValues = Params::kValues;
constexpr int kThreads = 128;
constexpr int kRunHeads = 4;
constexpr int kAheadPerSm = 3;          ///< Tokens between a run and the one that it prefetches.
constexpr int kFillingHeadsPerSm = 32;  ///< From which a thread group takes a run.

OPFORGE_INLINE int count_runs(const PrologueParams& p, int side, int heads) {
  return ceil_div(p.sides[side].num_heads, heads);
}

/// A thread group's heads. Each token has groups for its queries, then its keys, then its values.
/// A group past the last token has no heads, and only takes part in the shuffles.
template <class T, int kHeads>
struct Run {
  int token, side, first_head, count;

  OPFORGE_DEVICE explicit Run(const PrologueParams& p) {
    const int queries = count_runs(p, kQueries, kHeads), keys = count_runs(p, kKeys, kHeads);
    const int64_t wanted = quotient(thread_group_index(), queries + 2 * keys);
    const auto index = static_cast<int>(thread_group_index() - wanted * (queries + 2 * keys));
    token = static_cast<int>(least(wanted, p.cache.num_tokens - 1));
    side = (index >= queries) + (index >= queries + keys);
    first_head = kHeads * (index - (side > kQueries ? queries : 0) - (side > kKeys ? keys : 0));
    count = wanted == token ? least(p.sides[side].num_heads - first_head, kHeads) : 0;
  }

  template <int N>
  OPFORGE_DEVICE Mixer<T, N> mixer(const PrologueParams& p, int column) const {
    const auto position_on = [&](int64_t axis) { return p.rotary.positions(axis, token); };
    return {p, p.sides[side].weight, side != kValues, position_on, column};
  }

  /// Of a head, from each thread's share of its squares.
  OPFORGE_DEVICE float norm_factor(const PrologueParams& p, float squares) const {
    const float mean = __fdividef(warp_reduce(squares, Plus{}, blockDim.x), p.sides[side].width);
    return p.sides[side].weight.data ? rsqrtf(mean + p.eps) : 1;
  }

  template <int N>
  OPFORGE_DEVICE void write(const PrologueParams& p, int64_t slot, int h, int column,
                            const Vector<float, N>& values) const {
    const bool is_padding = !in_range(slot, p.cache.num_slots);
    if (side == kQueries) {
      store(p.out.at<T>(token, first_head + h) + column,
            is_padding ? Vector<T, N>{} : round_to<T>(values));
    } else if (!is_padding) {
      store_in_cache<T>(p.cache, p.cache.sides[side - kKeys], slot, first_head + h, column, values);
    }
  }
};

template <class T, int N>
OPFORGE_DEVICE float add_squares(float sum, const Vector<T, N>& vec) {
  return fold(Vector<Vector<T, N>, 1>{vec}, sum, [](float a, float x) { return a + x * x; });
}

/// The weights and the likely angles of a column, which no other kernel keeps in the L2.
template <class T>
OPFORGE_DEVICE void prefetch_coefficients(const Rotary& rotary, const Coefficients& weight,
                                          int64_t token, int column) {
  if (weight.data) prefetch_line(weight.address<T>(column));
  const int64_t position = peek(rotary.positions, 0, token);
  if (in_range(position, rotary.max_position) && column < 2 * rotary.num_frequencies)
    prefetch_line(rotary.table.address<T>(position * rotary.table.row_stride + column));
}

/// For heads of any width.
template <class T, int N>
__global__ __launch_bounds__(kThreads) void head_kernel(const OPFORGE_GRID_CONSTANT Params p) {
  const Run<T, 1> run(p);
  const PrologueSide& side = p.sides[run.side];
  const T* x = side.source.at<T>(run.token, run.first_head);
  const int first = threadIdx.x * N, step = blockDim.x * N;
  if (first < side.width) prefetch_coefficients<T>(p.rotary, side.weight, run.token, first);
  pdl_wait_and_launch(p.triggers_first);

  const int64_t slot = p.cache.slots(run.token);
  float factor = 0;
#pragma unroll 1
  for (int begin = 0; begin < side.width; begin += step) {
    const bool exists = begin + first < side.width;
    const int column = exists ? begin + first : 0;
    const Vector<T, N> own = load<N>(x + column);
    const Mixer<T, N> mixer = run.template mixer<N>(p, column);
    const Vector<T, N> mates = load<N>(x + mixer.partner);
    if (begin == 0) {
      float squares = exists ? add_squares(0, own) : 0;
#pragma unroll 1
      for (int rest = first + step; rest < side.width; rest += step)
        squares = add_squares(squares, load<N>(x + rest));
      factor = run.norm_factor(p, squares);
    }
    if (exists && run.count > 0)
      run.write(p, slot, 0, column, mixer(own, mates, p.rotary.is_neox, factor));
  }
}

/// For heads of which each thread has one vector. Its mates come by shuffles, so that the registers
/// can hold many heads in flight.
template <class T, int N>
__global__ __launch_bounds__(kThreads) void run_kernel(const OPFORGE_GRID_CONSTANT Params p) {
  const Run<T, kRunHeads> run(p);
  const PrologueSide& side = p.sides[run.side];
  const int count = threadIdx.x * N < side.width ? run.count : 0;
  const int column = count > 0 ? threadIdx.x * N : 0;
  pdl_wait_and_launch(p.triggers_first);

  Vector<T, N> own[kRunHeads] = {};
#pragma unroll
  for (int h = 0; h < kRunHeads; ++h) {
    if (h < count) own[h] = load<N>(side.source.at<T>(run.token, run.first_head + h) + column);
  }
  // The angles are two loads away. Meanwhile the L2 takes in what the next wave will want.
  if (p.tokens_ahead < p.cache.num_tokens - run.token && column * sizeof(T) % 64 == 0) {
#pragma unroll
    for (int h = 0; h < kRunHeads; ++h) {
      if (h < count)
        prefetch_line(side.source.at<T>(run.token + p.tokens_ahead, run.first_head + h) + column);
    }
  }
  const int64_t slot = p.cache.slots(run.token);
  const Mixer<T, N> mixer = run.template mixer<N>(p, column);
  const int mate_lane = (threadIdx.y * blockDim.x + mixer.partner / N) % kWarpSize;
#pragma unroll
  for (int h = 0; h < kRunHeads; ++h) {
    if (ballot(h < count) == 0) break;
    auto words = bit_cast<Vector<uint32_t, sizeof(own[0]) / 4>>(own[h]);
#pragma unroll
    for (uint32_t& word : words.values) word = shuffle(word, mate_lane);
    const float factor = run.norm_factor(p, add_squares(0, own[h]));
    if (h >= count) continue;
    run.write(p, slot, h, column,
              mixer(own[h], bit_cast<Vector<T, N>>(words), p.rotary.is_neox, factor));
  }
}

}  // namespace

void prologue_simt(const PrologueParams& p, const Launch& launch) {
  const int widest = greatest(p.sides[kKeys].width, p.sides[kValues].width);
  const int64_t sizes = p.sides[kKeys].width | p.sides[kValues].width | p.rotary.num_frequencies;
  const auto start = [&](void (*kernel)(Params), int vector, int heads) {
    const auto lanes =
        static_cast<unsigned>(least<int64_t>(next_power_of_two(widest / vector), kWarpSize));
    const int64_t groups =
        p.cache.num_tokens * (count_runs(p, kQueries, heads) + 2 * count_runs(p, kKeys, heads));
    launch_grid(kernel, {ceil_div(groups, kThreads / lanes), dim3(lanes, kThreads / lanes)}, launch,
                Params{with_trigger(p, launch), kAheadPerSm * launch.device.num_units});
  };
  const bool fills_device =
      launch.device.batch_invariant || p.cache.num_tokens * p.sides[kQueries].num_heads >=
                                           kFillingHeadsPerSm * launch.device.num_units;
  dispatch_float(p.cache.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    constexpr int N = kFullVector<T>;
    if (common_vector(sizes, p) < N) return start(head_kernel<T, 1>, 1, 1);
    const bool takes_two = sizes % (2 * N) == 0;
    if (fills_device && takes_two && widest <= kWarpSize * 2 * N)
      return start(run_kernel<T, 2 * N>, 2 * N, kRunHeads);
    if (fills_device && widest <= kWarpSize * N) return start(run_kernel<T, N>, N, kRunHeads);
    start(head_kernel<T, N>, N, 1);
  });
}

}  // namespace opforge
