// The inter-chunk recurrence of Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024). For a chunk's
// rows Q, K and V, and the state S before it:
//
//   U    = solve (V + read K S)       what each token writes: the delta rule, solved at once
//   out  = query Q S + scores U
//   S'   = decay S + K^T (write U)
//
// `solve` and `scores` are lower triangular. `read`, `write` and `query` scale rows, and carry the
// decays and the normalisation, so that q and k are never rounded again.
//
// Where keys repeat, every token's residual holds the same K S, and the errors of the rounded
// `solve` would add up over the chunk. So what each row's sum `lost` to rounding joins its
// diagonal, in float32.
//
// Everything is computed transposed. Four warps hold 64 rows of S^T as the accumulators of an MMA,
// and each MMA takes its left operand from the registers of the one before.
#pragma once

#include "arch/simt/vector.cuh"
#include "ops/gdn/chunk_tiles.cuh"

namespace opforge::sm80 {

/// A chunk in shared memory, for kTiles times 64 columns of the state.
template <int kTiles, int kKeyDim = kNarrowKeyDim>
struct alignas(1024) ChunkStage {
  KeyTile<kKeyDim> keys, queries;
  ValueTile values[kTiles];  ///< The results take their place.
  TriangleTile solve, scores;
  ChunkWy::Factors factors;
};

/// One CTA's share: some columns of one head of one sequence.
struct ChunkTask {
  Run run;
  int first_chunk, head, first_column;

  OPFORGE_DEVICE ChunkTask(const ChunkParams& p, int columns) {
    const int tiles = ceil_div(p.value_dim, columns);
    const ChunkedRun entry = p.runs[blockIdx.x / tiles / p.num_v_heads];
    run = entry.run;
    first_chunk = entry.first_chunk;
    head = blockIdx.x / tiles % p.num_v_heads;
    first_column = blockIdx.x % tiles * columns;
  }

  OPFORGE_DEVICE int num_chunks() const { return ceil_div(run.length, kChunk); }

  OPFORGE_DEVICE const ChunkWy& wy(const ChunkParams& p, int index) const {
    return p.wy[int64_t{first_chunk + index} * p.num_v_heads + head];
  }

  static int64_t count(const ChunkParams& p, int columns) {
    return int64_t{p.max_runs} * p.num_v_heads * ceil_div(p.value_dim, columns);
  }
};

/// 64 columns of a state, in the registers of four warps. `Mma` supplies
///   start<kTransposed>(sums, a, tile, accumulate), for a * tile^T or if kTransposed a * tile,
///     which may return before the sums are there,
///   finish<kPending>(sums), which awaits all but the latest kPending MMAs, and
///   store_transposed(address, matrices).
template <class T, class Mma, int kKeyDim = kNarrowKeyDim>
class ChunkState {
 public:
  OPFORGE_DEVICE ChunkState(const ChunkParams& p, const ChunkTask& task, int tile)
      : p_(p), task_(task), tile_(tile) {
    for_each_element([&](float& value, const float* stored, bool exists) {
      value = exists && task.run.has_state ? *stored : 0;
    });
  }

  OPFORGE_DEVICE void save() {
    for_each_element([](float value, float* stored, bool exists) {
      if (exists) *stored = value;
    });
  }

  /// Reads what advance() needs first. Shared memory is slow to answer while MMAs read it too.
  template <class Stage>
  OPFORGE_DEVICE void fetch(Stage& stage) {
#pragma unroll
    for (int n = 0; n < kChunk / 16; ++n)
      values_[n] = load_transposed(across_first(stage.values[tile_], n, chunk_warp()));
    read_ = TokenFactors(stage.factors.read);
    decay_ = stage.factors.decay;
  }

  /// After fetch(). Calls meanwhile() once the last MMA has started, which may fetch the next
  /// stage.
  template <class Stage, class F>
  OPFORGE_DEVICE void advance(Stage& stage, F meanwhile) {
    float u[kChunk / 2], out[kChunk / 2];
    uint4 rounded_state[kKeyDim / 16], rounded[kChunk / 16], written[kChunk / 16];

    round(rounded_state, state_);
    Mma::start(u, rounded_state, stage.keys, false);
    const TokenFactors lost(stage.factors.lost), query(stage.factors.query);
    Mma::start(out, rounded_state, stage.queries, false);
    const auto residual = simt::as_float(bit_cast<simt::Vector<T, kChunk / 2>>(values_));

    Mma::template finish<1>(u);
    read_.scale(u);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) u[i] += residual[i];
    round(rounded, u);
    lost.scale(u);
    const TokenFactors write(stage.factors.write);
    Mma::start(u, rounded, stage.solve, true);
#pragma unroll
    for (float& value : state_) value *= decay_;
    Mma::template finish<1>(out);
    query.scale(out);

    Mma::template finish<0>(u);
    round(rounded, u);
    Mma::start(out, rounded, stage.scores, true);
    write.scale(u);
    round(written, u);
    Mma::template start<true>(state_, written, stage.keys, true);
    meanwhile();

    Mma::template finish<1>(out);
#pragma unroll
    for (int n = 0; n < kChunk / 16; ++n) {
      Mma::store_transposed(across_first(stage.values[tile_], n, chunk_warp()),
                            as_operand<T>(out, n));
    }
    Mma::template finish<0>(state_);
  }

 private:
  template <int kSteps>
  static OPFORGE_DEVICE void round(uint4 (&operands)[kSteps], const float (&acc)[8 * kSteps]) {
#pragma unroll
    for (int n = 0; n < kSteps; ++n) operands[n] = as_operand<T>(acc, n);
  }

  /// A factor for each accumulator of an MMA whose columns are tokens.
  struct TokenFactors {
    simt::Vector<float, 2> pairs[kChunk / 8];

    TokenFactors() = default;
    OPFORGE_DEVICE explicit TokenFactors(const float* all) {
#pragma unroll
      for (int j = 0; j < kChunk / 8; ++j)
        pairs[j] = simt::load<2>(all + 8 * j + threadIdx.x % 4 * 2);
    }

    OPFORGE_DEVICE void scale(float (&acc)[kChunk / 2]) const {
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) acc[i] *= pairs[i / 4][i % 2];
    }
  };

  template <class F>
  OPFORGE_DEVICE void for_each_element(F f) {
    const int column =
        task_.first_column + tile_ * kChunk + 16 * chunk_warp() + threadIdx.x % 32 / 4;
    const int row = threadIdx.x % 4 * 2;
    float* corner =
        p_.state(task_.run.slot, task_.head) + row * p_.key_stride + column * p_.value_stride;
#pragma unroll
    for (int i = 0; i < kKeyDim / 2; ++i) {
      const int down = i / 4 * 8, across = i / 2 % 2 * 8;
      f(state_[i], corner + (down + i % 2) * p_.key_stride + across * p_.value_stride,
        down < p_.key_dim && column + across < p_.value_dim);
    }
  }

  const ChunkParams& p_;
  const ChunkTask& task_;
  int tile_;
  float state_[kKeyDim / 2];
  simt::Vector<uint4, kChunk / 16> values_;
  TokenFactors read_;
  float decay_;
};

}  // namespace opforge::sm80
