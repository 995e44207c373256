// A chunk's WY representation: all that does not depend on the state. A warp makes one triangular
// matrix, in rows of 16 x 16 blocks, without leaving its registers.
#pragma once

#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/gdn/chunk_tiles.cuh"

namespace opforge::sm80 {

/// A 16 x 16 block, in the accumulators of two MMAs.
struct Block {
  float acc[8] = {};

  static OPFORGE_DEVICE int row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  static OPFORGE_DEVICE int column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }

  template <class T>
  OPFORGE_DEVICE Block& add_mma(uint4 a, uint4 b) {
    mma<T>(acc, a, b.x, b.y);
    mma<T>(acc + 4, a, b.z, b.w);
    return *this;
  }

  // The inverse is built in float16 whatever the inputs are: its entries are at most about 1.
  OPFORGE_DEVICE uint4 left() const { return as_operand<Half>(acc); }
  OPFORGE_DEVICE uint4 right() const { return transpose_matrices(left()); }
};

/// (I - n)^-1 for a strictly lower `n`, by doubling the size of its diagonal blocks. With t the
/// inverse so far and m the entries that join pairs of those blocks, the next is t + t m t.
OPFORGE_DEVICE Block invert(const Block& n) {
  const auto joining = [&](int size) {
    Block m;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      m.acc[i] = (Block::row(i) ^ Block::column(i)) / size == 1 ? n.acc[i] : 0;
    return m;
  };
  Block t = joining(1);
#pragma unroll
  for (int i = 0; i < 8; ++i) t.acc[i] += Block::row(i) == Block::column(i);
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    t.add_mma<Half>(Block().add_mma<Half>(t.left(), joining(size).right()).left(), t.right());
  }
  return t;
}

/// One warp's view of a token.
struct alignas(16) Gate {
  /// The base-2 log of the decay from the chunk's start is coarse + fine. Sums of coarse parts are
  /// exact, so a weak decay between two tokens survives a strong one before them.
  float coarse, fine;
  float row_scale, key_scale;
};

/// The shared memory of four warps, which take two value heads of one key head.
template <int kKeyDim>
struct alignas(1024) WyInputs {
  KeyTile<kKeyDim> rows[2];  ///< Keys, then queries.
  float scales[2][kChunk];
  Gate gates[kChunkWarps][kChunk];
  float betas[kChunkWarps][kChunk];
  unsigned ticket;         ///< Of their next task.
  unsigned tickets_drawn;  ///< The CTA's first four warps count them for all.
};

/// Of a lane's two neighbouring tokens.
struct LaneGates {
  float g[2], beta[2];
};

OPFORGE_DEVICE float power_below(float x) {
  return __uint_as_float(__float_as_uint(x) & 0xff800000u);
}

template <class T, int kKeyDim>
class WyWriter {
 public:
  OPFORGE_DEVICE WyWriter(WyInputs<kKeyDim>& shared, LaneGates gates)
      : shared_(shared), gates_(gates) {}

  /// Either `solve` and what it lost, or `scores` and the other factors.
  OPFORGE_DEVICE void write(ChunkWy& wy, bool solves, bool keys_are_scaled) {
    share_gates(solves, wy.factors, keys_are_scaled);
    write_rows(solves, solves ? wy.solve : wy.scores, wy.factors.lost);
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }

  OPFORGE_DEVICE void share_gates(bool solves, ChunkWy::Factors& factors, bool keys_are_scaled) {
    float coarse[2], fine[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float log =
          gates_.g[i] < -110 ? -160 : gates_.g[i] * kLog2E;  // Either way nothing is left.
      coarse[i] = rintf(log * 256) / 256;
      fine[i] = log - coarse[i];
    }
    const auto accumulate = [](float(&pair)[2]) {
      const float through = simt::warp_scan(pair[0] + pair[1]);
      pair[0] = through - pair[1];
      pair[1] = through;
      return simt::shuffle(through, 31);
    };
    const float all_coarse = accumulate(coarse), all_fine = accumulate(fine);

    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane() + i;
      const float k_scale = shared_.scales[0][token], q_scale = shared_.scales[1][token];
      shared_.gates[chunk_warp()][token] = {coarse[i], fine[i],
                                            solves ? -gates_.beta[i] * k_scale : q_scale, k_scale};
      shared_.betas[chunk_warp()][token] = gates_.beta[i];
      if (solves) continue;
      const float stored_scale = keys_are_scaled ? k_scale / power_below(k_scale) : k_scale;
      const float since_start = exp2f(coarse[i] + fine[i]);
      factors.read[token] = -since_start * stored_scale;
      factors.write[token] = exp2f((all_coarse - coarse[i]) + (all_fine - fine[i])) * stored_scale;
      factors.query[token] = since_start * q_scale;
      if (token == kChunk - 1) factors.decay = since_start;
    }
    __syncwarp();
  }

  /// Block row kRow of rows * keys^T, scaled and decayed, with zeros above the diagonal. For the
  /// system to solve, that is the matrix whose inverse is wanted, subtracted from the identity.
  template <int kRow>
  OPFORGE_DEVICE void multiply(bool solves, Block (&blocks)[kRow + 1]) const {
#pragma unroll
    for (int d = 0; d < kKeyDim / 16; ++d) {
      const uint4 a = load_left(shared_.rows[solves ? 0 : 1], kRow, d);
#pragma unroll
      for (int j = 0; j <= kRow; ++j)
        blocks[j].template add_mma<T>(a, load_right(shared_.rows[0], j, d));
    }
    const Gate* gates = shared_.gates[chunk_warp()];
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Gate to = gates[16 * kRow + Block::row(i)], from = gates[16 * j + Block::column(i)];
        const float decay = simt::fast_exp2((to.coarse - from.coarse) + (to.fine - from.fine));
        const bool is_inside = j < kRow || Block::row(i) >= Block::column(i) + solves;
        float& value = blocks[j].acc[i];
        value = is_inside ? value * to.row_scale * from.key_scale * decay : 0;
      }
    }
  }

  /// Forward substitution by blocks.
  template <int kRow>
  OPFORGE_DEVICE void substitute(Block (&blocks)[kRow + 1]) {
    blocks[kRow] = invert(blocks[kRow]);
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
      if (j < kRow) {
        Block sum;
#pragma unroll
        for (int m = j; m < kRow; ++m) sum.add_mma<Half>(blocks[m].left(), inverse_[m][j]);
        blocks[j] = Block().add_mma<Half>(blocks[kRow].left(), sum.right());
      }
      if constexpr (kRow < 3) inverse_[kRow][j] = blocks[j].right();
    }
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        blocks[j].acc[i] *= shared_.betas[chunk_warp()][16 * j + Block::column(i)];
    }
  }

  /// For each of 16 rows, its sum less that of its rounded entries.
  template <int kBlocks>
  static OPFORGE_DEVICE void write_lost(const Block (&blocks)[kBlocks], float* lost) {
    const uint32_t minus_ones = simt::convert_pair<T>(-1, -1);
    float exact[2] = {}, rounded[4] = {};
#pragma unroll
    for (const Block& block : blocks) {
      mma<T>(rounded, as_operand<T>(block.acc), minus_ones, minus_ones);
#pragma unroll
      for (int i = 0; i < 8; ++i) exact[i / 2 % 2] += block.acc[i];
    }
    // Even lanes take the upper row and odd lanes the lower.
    const bool is_lower = lane() % 2;
    float sum = is_lower ? exact[1] : exact[0];
    sum += simt::shuffle_xor(is_lower ? exact[0] : exact[1], 1);
    sum += simt::shuffle_xor(sum, 2);
    if (lane() % 4 < 2)
      lost[lane() / 4 + 8 * is_lower] = sum + (is_lower ? rounded[2] : rounded[0]);
  }

  template <int kRow = 0>
  OPFORGE_DEVICE void write_rows(bool solves, ChunkWy::Triangle& to, float* lost) {
    Block blocks[kRow + 1];
    multiply<kRow>(solves, blocks);
    if (solves) {
      substitute<kRow>(blocks);
      write_lost(blocks, lost + 16 * kRow);
    }
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
      const uint4 down = as_operand<T>(blocks[j].acc);
      const uint32_t across[] = {down.x, down.z, down.y, down.w};
#pragma unroll
      for (int m = 0; m < 4; ++m) to.blocks[to.index(kRow, j)][m][lane()] = across[m];
    }
    if constexpr (kRow < 3) write_rows<kRow + 1>(solves, to, lost);
  }

  WyInputs<kKeyDim>& shared_;
  LaneGates gates_;
  uint4 inverse_[3][3] = {};  ///< The rows done so far, as right operands.
};

}  // namespace opforge::sm80
