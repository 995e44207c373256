// Hopper's producer for the inter-chunk recurrence: one warp that moves chunks by TMA. It does not
// wait for the preparing kernel to end, only for each chunk's WY representation. All of that
// kernel's CTAs have started by then, and they wait for nothing.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "ops/gdn/chunk_recurrence.cuh"

namespace opforge::sm90 {

using sm80::ChunkTask;

inline constexpr int kChunkStages = 3;

inline constexpr int kRaggedRows = 1 << 30;

/// A tensor as [lap][head][end][row][channel], where `row` counts from kRaggedRows tokens before
/// `end`. Rows past a chunk's end then lie outside it, so that TMA reads zeros for them and writes
/// nothing. As in Triton's ragged descriptors, kRaggedRows laps take those tokens off again, by
/// wrapping round 2^64 bytes. An earlier origin would not do: it must be memory that exists.
inline CUtensorMap describe_chunks(const ChunkParams& p, const Heads& heads, int count, int dim) {
  return make_tensor_map(heads.data,
                         {{dim, 1, 64},
                          {kRaggedRows, heads.token_stride, kChunk},
                          {p.batch.num_tokens + int64_t{1}, heads.token_stride, 1},
                          {count, heads.head_stride, 1},
                          {kRaggedRows + 1, (int64_t{1} << 33) - heads.token_stride, 1}});
}

/// The coordinates of a chunk in such a tensor.
struct ChunkOrigin {
  int row, end, lap = kRaggedRows;

  OPFORGE_DEVICE explicit ChunkOrigin(Chunk chunk)
      : row(kRaggedRows - chunk.length), end(chunk.begin + chunk.length) {}
};

struct TmaChunkParams : ChunkParams {
  CUtensorMap key_map, query_map, value_map, out_map;

  explicit TmaChunkParams(const ChunkParams& p)
      : ChunkParams(p),
        key_map(describe_chunks(p, keys, num_k_heads, key_dim)),
        query_map(describe_chunks(p, q, num_k_heads, key_dim)),
        value_map(describe_chunks(p, v, num_v_heads, value_dim)),
        out_map(describe_chunks(p, out, num_v_heads, value_dim)) {}
};

/// By the whole CTA, before it meets: no load ever touches the blocks above the diagonals.
template <class Stage>
OPFORGE_DEVICE void clear_triangles(Stage (&stages)[kChunkStages]) {
  const int row = threadIdx.x / 32;
  for (Stage& stage : stages) {
    for (int column = row + 1; column < stage.solve.kSide; ++column) {
      stage.solve.blocks[column][row][threadIdx.x % 32] = {};
      stage.scores.blocks[column][row][threadIdx.x % 32] = {};
    }
  }
  cute::tma_store_fence();
}

template <int kTiles>
class ChunkProducer {
  using Stage = sm80::ChunkStage<kTiles>;

 public:
  OPFORGE_DEVICE ChunkProducer(const TmaChunkParams& p, const ChunkTask& task)
      : p_(p), task_(task), k_head_(p.gva_ratio.divide(task.head)) {}

  /// For each chunk in turn, before its load().
  OPFORGE_DEVICE void await_wy(int index) {
    if (index < prepared_) return;
    const int chunk =
        task_.first_chunk + least<int>(index + threadIdx.x % 32, task_.num_chunks() - 1);
    const int* done = p_.pairs_done + int64_t{chunk} * p_.num_k_heads + k_head_;
    uint32_t missing;
    while ((missing = __ballot_sync(~0u, sm80::acquired_count(done) < p_.pairs_per_key())) & 1) {
      __nanosleep(64);
    }
    __syncwarp();
    fence_for_tma();
    prepared_ = index + __clz(__brev(missing));
  }

  OPFORGE_DEVICE void load(Stage& stage, Pipeline<kChunkStages>& pipeline, Cursor<kChunkStages> at,
                           int index) const {
    if (!cute::elect_one_sync()) return;
    const ChunkWy& wy = task_.wy(p_, index);
    uint64_t* barrier = pipeline.expect(at, kStageBytes);
    const auto load_rows = [&](auto& tile, const CUtensorMap& map, int head, int first) {
      const auto [row, end, lap] = ChunkOrigin(sm80::chunk_of(task_.run, index));
#pragma unroll
      for (int atom = 0; atom < tile.kAtoms; ++atom) {
        cute::SM90_TMA_LOAD_5D::copy(&map, barrier, kNoCacheHint, &tile.atoms[atom],
                                     first + 64 * atom, row, end, head, lap);
      }
    };
    const auto load_triangle = [&](sm80::TriangleTile& tile, const ChunkWy::Triangle& matrix) {
#pragma unroll
      for (int i = 0; i < tile.kSide; ++i) {
        cute::SM90_BULK_COPY_G2S::copy(matrix.blocks[matrix.index(i, i)], barrier,
                                       tile.blocks[i][i],
                                       (tile.kSide - i) * sizeof(matrix.blocks[0]));
      }
    };
    load_rows(stage.keys, p_.key_map, k_head_, 0);
    load_rows(stage.queries, p_.query_map, k_head_, 0);
    load_triangle(stage.solve, wy.solve);
    load_triangle(stage.scores, wy.scores);
    cute::SM90_BULK_COPY_G2S::copy(&wy.factors, barrier, &stage.factors, sizeof(wy.factors));
    cute::tma_store_wait<0>();  // The values go where the last results were.
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      load_rows(stage.values[i], p_.value_map, task_.head, task_.first_column + i * kChunk);
  }

  OPFORGE_DEVICE void store(Stage& stage, int index) const {
    if (!cute::elect_one_sync()) return;
    const auto [row, end, lap] = ChunkOrigin(sm80::chunk_of(task_.run, index));
    cute::tma_store_fence();  // For the consumers' stores, where it holds up nothing.
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      cute::SM90_TMA_STORE_5D::copy(&p_.out_map, &stage.values[i], task_.first_column + i * kChunk,
                                    row, end, task_.head, lap);
    }
    cute::tma_store_arrive();
  }

 private:
  static constexpr uint32_t kStageBytes = 2 * sizeof(Stage::keys) + sizeof(Stage::values) +
                                          2 * sizeof(ChunkWy::Triangle) + sizeof(ChunkWy::Factors);

  const TmaChunkParams& p_;
  const ChunkTask& task_;
  int k_head_;
  int prepared_ = 0;  ///< The chunks that are known to have their WY representation.
};

}  // namespace opforge::sm90
