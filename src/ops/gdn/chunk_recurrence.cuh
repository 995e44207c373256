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
struct ChunkStage {
  KeyTile<kKeyDim> keys, queries;
  SquareTile solve, scores;
  SquareTile values[kTiles];  ///< The results take their place.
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

  static int64_t count(const ChunkParams& p, int columns) {
    return int64_t{p.max_runs} * p.num_v_heads * ceil_div(p.value_dim, columns);
  }
};

/// Moves chunks in and results out, as four warps. A thread stores the very slots that it loads.
template <class T, int kTiles, int kKeyDim = kNarrowKeyDim>
class ChunkMover {
  using Stage = ChunkStage<kTiles, kKeyDim>;

 public:
  OPFORGE_DEVICE ChunkMover(const ChunkParams& p, const ChunkTask& task) : p_(p), task_(task) {}

  /// Starts the copies for a chunk. Only a stage's first use need write the zeros of the matrices.
  OPFORGE_DEVICE void load(Stage& stage, int index, bool is_first_use) const {
    const Chunk chunk = chunk_of(task_.run, index);
    const int k_head = p_.gva_ratio.divide(task_.head);
    load_chunk<T>(stage.keys, p_.keys, chunk, k_head, 0, p_.key_dim);
    load_chunk<T>(stage.queries, p_.q, chunk, k_head, 0, p_.key_dim);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      load_chunk<T>(stage.values[i], p_.v, chunk, task_.head, task_.first_column + i * kChunk,
                    p_.value_dim);
    }
    const ChunkWy& wy = p_.wy[int64_t{task_.first_chunk + index} * p_.num_v_heads + task_.head];
    load_matrix(stage.solve, wy.solve, chunk_warp(), is_first_use);
    load_matrix(stage.scores, wy.scores, kChunkWarps - 1 - chunk_warp(), is_first_use);
    if (const int i = threadIdx.x % (32 * kChunkWarps); i < sizeof(wy.factors) / 16) {
      copy_async(reinterpret_cast<uint4*>(&stage.factors) + i,
                 reinterpret_cast<const uint4*>(&wy.factors) + i, true);
    }
  }

  OPFORGE_DEVICE void store(Stage& stage, int index) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      for_each_in_chunk<T>(stage.values[i], p_.out, chunk_of(task_.run, index), task_.head,
                           task_.first_column + i * kChunk, p_.value_dim,
                           [](const uint4* slot, T* to, bool exists) {
                             if (exists) *reinterpret_cast<uint4*>(to) = *slot;
                           });
    }
  }

 private:
  static OPFORGE_DEVICE void load_matrix(SquareTile& tile, const uint32_t (*blocks)[4][32], int row,
                                         bool with_zeros) {
    const uint4* from =
        reinterpret_cast<const uint4*>(blocks + row * (row + 1) / 2) + threadIdx.x % 32;
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      if (column <= row || with_zeros)
        copy_async(down_first(tile, row, column), from + 32 * column, column <= row);
    }
  }

  const ChunkParams& p_;
  const ChunkTask& task_;
};

enum class Operand {
  rows,        ///< a * tile^T
  lower_rows,  ///< The same, for a tile that is lower triangular.
  columns,     ///< a * tile
};

/// 64 columns of a state, in the registers of four warps. `Mma` supplies
///   start<Operand>(sums, a, tile, accumulate), which may return before the sums are there,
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

  template <class Stage>
  OPFORGE_DEVICE void advance(Stage& stage) {
    const ChunkWy::Factors& factors = stage.factors;
    SquareTile& values = stage.values[tile_];
    float u[kChunk / 2], out[kChunk / 2];
    uint4 rounded_state[kKeyDim / 16], rounded[kChunk / 16], written[kChunk / 16];

    round(rounded_state, state_);
    // Written after the first MMA, this would have ptxas await that. It overlaps them all the same.
    const float decay = factors.decay;
#pragma unroll
    for (float& value : state_) value *= decay;
    Mma::template start<Operand::rows>(u, rounded_state, stage.keys, false);
    // A wide state and its rounded copy fill the registers, so that copy is used up at once.
    constexpr bool kIsWide = kKeyDim > kNarrowKeyDim;
    if (kIsWide) Mma::template start<Operand::rows>(out, rounded_state, stage.queries, false);
    simt::Vector<uint4, kChunk / 16> v;
#pragma unroll
    for (int n = 0; n < kChunk / 16; ++n)
      v[n] = load_transposed(across_first(values, n, chunk_warp()));
    const auto residual = simt::as_float(bit_cast<simt::Vector<T, kChunk / 2>>(v));
    // Shared memory is busy with the next chunks, so factors are read well before their use.
    const TokenFactors read(factors.read), lost(factors.lost);

    Mma::template finish<0>(u);
    if (!kIsWide) Mma::template start<Operand::rows>(out, rounded_state, stage.queries, false);
    read.scale(u);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) u[i] += residual[i];
    round(rounded, u);
    lost.scale(u);
    const TokenFactors query(factors.query), write(factors.write);
    Mma::template start<Operand::lower_rows>(u, rounded, stage.solve, true);
    Mma::template finish<1>(out);
    query.scale(out);

    Mma::template finish<0>(u);
    round(rounded, u);
    Mma::template start<Operand::lower_rows>(out, rounded, stage.scores, true);
    write.scale(u);
    round(written, u);
    Mma::template start<Operand::columns>(state_, written, stage.keys, true);

    Mma::template finish<1>(out);
#pragma unroll
    for (int n = 0; n < kChunk / 16; ++n) {
      Mma::store_transposed(across_first(values, n, chunk_warp()), as_operand<T>(out, n));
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
};

}  // namespace opforge::sm80
