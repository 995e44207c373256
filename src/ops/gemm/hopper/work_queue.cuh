// How one warp hands tiles to the other warps of its cluster.
#pragma once

#include "arch/sm90/cluster.cuh"
#include "arch/sm90/pipeline.cuh"
#include "ops/gemm/grouped/tiles.h"

namespace opforge::sm90 {

struct Work {
  RowTile tile;
  int column;  ///< The first of the output.
};

/// In shared memory. It needs no empty barriers: a tile has a stage at least, so the pipeline keeps
/// the writer from lapping a reader.
class WorkQueue {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  static constexpr unsigned kLength = 16;

  /// By one thread, before the pipeline's init().
  OPFORGE_DEVICE void init() {
    for (uint64_t& barrier : full_) Barrier::init(&barrier, 1);
  }

  /// By one thread of the cluster's first CTA for each `rank`.
  OPFORGE_DEVICE void write(unsigned turn, int rank, const Work& work) {
    const int4 words{work.tile.group, work.tile.begin, work.tile.rows, work.column};
    float4& entry = entries_[turn % kLength];
    uint64_t* barrier = &full_[turn % kLength];
    if (rank == 0) {
      entry = bit_cast<float4>(words);
      Barrier::arrive(barrier);
    } else {
      Barrier::arrive_and_expect_tx(barrier, sizeof(words), rank, true);
      send(&entry, rank, bit_cast<float4>(words), barrier);
    }
  }

  OPFORGE_DEVICE Work read(unsigned turn) {
    Barrier::wait(&full_[turn % kLength], turn / kLength % 2);
    __syncwarp();
    const auto words = bit_cast<int4>(entries_[turn % kLength]);
    return {{words.x, words.y, words.z}, words.w};
  }

 private:
  float4 entries_[kLength];
  uint64_t full_[kLength];
};

}  // namespace opforge::sm90
