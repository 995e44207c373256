// The gated delta rule token by token, as in recurrence.cuh: for decode, and every sequence that
// the chunked kernels do not take.
//
//   Tile      Per CTA of 128 threads, 32 columns of one head's state, in registers
//   Pipeline  The next token loads while this one is applied
#include "ops/gdn/recurrence.cuh"

namespace opforge {
namespace {

using namespace simt;

struct RecurrentParams : DeltaParams {
  Divisor tiles, heads;
};

template <class T, int kPatches, bool kAligned, bool kReplays>
__global__ __launch_bounds__(kRecurrenceThreads, kPatches == 2 ? 5 : 2) void recurrent_kernel(
    const OPFORGE_GRID_CONSTANT RecurrentParams p) {
  const int pair = p.tiles.divide(blockIdx.x);
  const int index = p.heads.divide(pair);
  const int head = p.heads.remainder(pair), tile = p.tiles.remainder(blockIdx.x);
  Recurrence<T, kPatches, kAligned> state(p, head, tile);
  if (const int64_t slot = guess_slot(p, index); slot >= 0) state.prefetch(slot);
  pdl_wait_and_launch();
  const Run run = p.batch.run(index);
  if (run.length == 0 || (!kReplays && p.is_chunked(run))) return;
  if (run.slot < 0) return state.clear_results(run);

  state.load(run);
  auto token = state.read(run.begin);
  float* const buffer = kReplays ? p.replay.of(run.slot, head) : nullptr;
  const ReplayPlan plan =
      kReplays ? take_plan(p.replay, buffer, run, tile * kRecurrenceColumns) : ReplayPlan{};
  state.orient();
  for (int i = 0; i < plan.pending; ++i) state.replay(buffer, plan.first + i);
  const bool is_chunked = kReplays && p.is_chunked(run);
  if (plan.folds || (is_chunked && plan.pending > 0))
    state.orient(), state.save(run), state.orient();
  if (is_chunked) return;

  const auto take = [&](int t) {
    state.write_result(
        state.step(token, t, plan.records ? buffer : nullptr, run.position + t - run.begin), t);
  };
  int t = run.begin;
  for (; t + 1 < run.end(); ++t) {
    const auto next = state.read(t + 1);
    take(t);
    token = next;
  }
  take(t);
  if (plan.records) return;
  state.orient();
  state.save(run);
}

}  // namespace

void delta_recurrent_simt(const DeltaParams& p, const Launch& launch) {
  const int tiles = ceil_div(p.value_dim, kRecurrenceColumns);
  const Grid grid{int64_t{p.batch.num_runs()} * p.num_v_heads * tiles, kRecurrenceThreads};
  const RecurrentParams params{p, Divisor(tiles), Divisor(p.num_v_heads)};
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    constexpr int kMost = kMaxKeyDim / kPatchRows;
    dispatch_value<0, 1>(p.replay.data != nullptr, [&](auto replays) {
      launch_grid(least(p.vector, p.state_vector) < 4 ? recurrent_kernel<T, kMost, false, replays>
                  : p.key_dim <= 2 * kPatchRows       ? recurrent_kernel<T, 2, true, replays>
                                                      : recurrent_kernel<T, kMost, true, replays>,
                  grid, launch, params);
    });
  });
}

}  // namespace opforge
