// Attention's prologue: QK-norm, RoPE and the cache write. A thread group within a warp takes one
// or four query, key or value heads of one token, which share their angles and weights. Rotation is
// linear, so the norm's factor comes last, and no load waits for it.
#include "arch/simt/thread_group.cuh"
#include "ops/cache/store.cuh"
#include "ops/rope/mixer.cuh"

namespace opforge {
namespace {

using namespace simt;

/// The weights and the likely angles of a column, which no other kernel keeps in the L2.
template <class T>
OPFORGE_DEVICE void prefetch_coefficients(const Rotary& rotary, const Coefficients& weight,
                                          int64_t token, int column) {
  if (weight.data) prefetch_line(weight.address<T>(column));
  const int64_t position = peek(rotary.positions, 0, token);
  if (in_range(position, rotary.max_position) && column < 2 * rotary.num_frequencies)
    prefetch_line(rotary.table.address<T>(position * rotary.table.row_stride + column));
}

constexpr int kThreads = 128;
constexpr int kFillingHeadsPerSm = 32;  ///< From which a thread group takes four.

template <class T, int N, int kHeads>
__global__ __launch_bounds__(kThreads) void prologue_kernel(
    const OPFORGE_GRID_CONSTANT WithTrigger<PrologueParams> p) {
  const CacheWriteParams& cache = p.cache;
  // Each token has thread groups for its queries, then its keys, then its values. A thread group
  // past the last token repeats it, to take part in the shuffles.
  const auto q_groups = static_cast<int>(ceil_div(p.num_heads, kHeads));
  const auto kv_groups = static_cast<int>(ceil_div(cache.num_kv_heads, kHeads));
  const int64_t wanted = quotient(thread_group_index(), q_groups + 2 * kv_groups);
  const int64_t token = least(wanted, cache.num_tokens - 1);
  const auto group = static_cast<int>(thread_group_index() - wanted * (q_groups + 2 * kv_groups));
  const bool is_query = group < q_groups, is_value = group >= q_groups + kv_groups;
  const int first_head = kHeads * (group - (is_query ? 0 : q_groups) - (is_value ? kv_groups : 0));
  const int64_t num_heads = is_query ? p.num_heads : cache.num_kv_heads;
  const auto count = static_cast<int>(least<int64_t>(num_heads - first_head, kHeads));
  const CacheSide& side = cache.sides[is_value];
  const Coefficients weight = is_value ? Coefficients() : p.weights[!is_query];
  const T* x[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    x[h] = (is_query ? p.query : side.source)
               .row<T>(token * num_heads + first_head + least(h, count - 1));
  }
  const auto width = static_cast<int>(cache.head_dim);
  const int step = blockDim.x * N;
  if (kHeads == 1 && !is_value && threadIdx.x * N < width)
    prefetch_coefficients<T>(p.rotary, weight, token, threadIdx.x * N);
  pdl_wait_and_launch(p.triggers_first);

  const int64_t slot = cache.slots(token);
  const bool is_padding = !in_range(slot, cache.num_slots);
  const auto position_on = [&](int64_t axis) { return p.rotary.positions(axis, token); };
  float scales[kHeads];
#pragma unroll 1
  for (int begin = 0; begin < width; begin += step) {
    const bool exists = begin + threadIdx.x * N < width;
    const int column = exists ? begin + threadIdx.x * N : 0;
    Vector<Vector<T, N>, 1> own[kHeads];
    Vector<T, N> mates[kHeads];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) own[h][0] = load<N>(x[h] + column);
    const Mixer<T, N> mixer(p, weight, !is_value, position_on, column);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) mates[h] = load<N>(x[h] + mixer.partner);

#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (begin == 0) {
        const auto add_square = [](float sum, float value) { return sum + value * value; };
        float squares = exists ? fold(own[h], 0, add_square) : 0;
#pragma unroll 1
        for (int rest = (blockDim.x + threadIdx.x) * N; rest < width; rest += step) {
          squares = fold(Vector<Vector<T, N>, 1>{load<N>(x[h] + rest)}, squares, add_square);
        }
        squares = warp_reduce(squares, Plus{}, blockDim.x);
        scales[h] = weight.data ? rsqrtf(__fdividef(squares, width) + p.eps) : 1;
      }
      const Vector<float, N> values = mixer(own[h][0], mates[h], p.rotary.is_neox, scales[h]);
      if (!exists || h >= count || wanted != token) continue;
      if (is_query) {
        store(p.out.row<T>(token * num_heads + first_head + h) + column,
              is_padding ? Vector<T, N>{} : round_to<T>(values));
      } else if (!is_padding) {
        store_in_cache<T>(cache, side, slot, first_head + h, column, values);
      }
    }
  }
}

}  // namespace

void prologue_simt(const PrologueParams& p, const Launch& launch) {
  const CacheWriteParams& cache = p.cache;
  const int vector =
      common_vector(cache.head_dim | p.rotary.num_frequencies, p.out, p.query, cache.sides[0],
                    cache.sides[1], p.weights[0], p.weights[1], p.rotary.table);
  dispatch_float(cache.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    const auto start = [&](auto n, auto heads) {
      const auto lanes =
          static_cast<unsigned>(least<int64_t>(next_power_of_two(cache.head_dim / n), kWarpSize));
      const int64_t groups = cache.num_tokens * (ceil_div(p.num_heads, heads()) +
                                                 2 * ceil_div(cache.num_kv_heads, heads()));
      launch_grid(prologue_kernel<T, n, heads>,
                  {ceil_div(groups, kThreads / lanes), dim3(lanes, kThreads / lanes)}, launch,
                  with_trigger(p, launch));
    };
    if (vector < kFullVector<T>) return start(Constant<1>{}, Constant<1>{});
    const bool fills_device =
        launch.device.batch_invariant ||
        cache.num_tokens * p.num_heads >= kFillingHeadsPerSm * launch.device.num_units;
    dispatch_value<4, 1>(fills_device ? 4 : 1,
                         [&](auto heads) { start(Constant<kFullVector<T>>{}, heads); });
  });
}

}  // namespace opforge
