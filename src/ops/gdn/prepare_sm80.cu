// All of a chunk that does not depend on the state: the ChunkTerms of chunk_pass.cuh. A block takes
// one chunk of two value heads that share a key head. Each warp makes one triangular matrix, in
// rows of 16 x 16 blocks, without leaving its registers.
#include "arch/simt/math.cuh"
#include "arch/simt/pack.cuh"
#include "ops/gdn/chunk_tiles.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

constexpr int kListThreads = 256;

/// The order of the lists depends on timing, but no result depends on that order.
__global__ __launch_bounds__(kListThreads) void list_kernel(const __grid_constant__ ChunkParams p) {
  __shared__ int num_runs;
  __shared__ unsigned long long num_chunks;
  if (threadIdx.x == 0) num_runs = 0, num_chunks = 0;
  __syncthreads();
  await_predecessor();
  for (int index = threadIdx.x; index < p.batch.num_runs(); index += kListThreads) {
    const Run run = p.batch.run(index);
    if (!p.is_chunked(run)) continue;
    const int count = ceil_div(run.length, kChunk);
    const auto first = atomicAdd(&num_chunks, count);
    const int place = atomicAdd(&num_runs, 1);
    // Only offsets that fall can overflow a list.
    if (place < p.max_runs) {
      p.runs[place] =
          first + count <= p.max_chunks ? ChunkedRun{run, static_cast<int>(first)} : ChunkedRun{};
    }
  }
  for (int i = threadIdx.x; i < p.max_chunks; i += kListThreads) p.chunks[i] = {};
  __syncthreads();
  for (int place = threadIdx.x / 32; place < p.max_runs; place += kListThreads / 32) {
    const ChunkedRun entry = place < num_runs ? p.runs[place] : ChunkedRun{};
    if (place >= num_runs && threadIdx.x % 32 == 0) p.runs[place] = entry;
    for (int i = threadIdx.x % 32; i * kChunk < entry.run.length; i += 32) {
      p.chunks[entry.first_chunk + i] = chunk_of(entry.run, i);
    }
  }
}

/// A 16 x 16 block, in the sums of two MMAs.
struct Block {
  float sums[8] = {};

  static OPFORGE_DEVICE int row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  static OPFORGE_DEVICE int column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }

  template <class T>
  OPFORGE_DEVICE Block& add_product(uint4 a, uint4 b) {
    mma<T>(sums, a, b.x, b.y);
    mma<T>(sums + 4, a, b.z, b.w);
    return *this;
  }

  // The inverse is built in float16 whatever the inputs are: its entries are at most about 1.
  OPFORGE_DEVICE uint4 left() const { return as_operand<Half>(sums); }
  OPFORGE_DEVICE uint4 right() const { return transpose_matrices(left()); }
};

/// (I - n)^-1 for a strictly lower `n`, by doubling the size of its diagonal blocks. With t the
/// inverse so far and m the entries that join pairs of those blocks, the next is t + t m t.
OPFORGE_DEVICE Block invert(const Block& n) {
  const auto joining = [&](int size) {
    Block m;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      m.sums[i] = (Block::row(i) ^ Block::column(i)) / size == 1 ? n.sums[i] : 0;
    return m;
  };
  Block t = joining(1);
#pragma unroll
  for (int i = 0; i < 8; ++i) t.sums[i] += Block::row(i) == Block::column(i);
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    t.add_product<Half>(Block().add_product<Half>(t.left(), joining(size).right()).left(),
                        t.right());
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

struct Shared {
  KeyTile rows[2];  ///< Keys, then queries.
  float scales[2][kChunk];
  Gate gates[kChunkWarps][kChunk];
  float betas[kChunkWarps][kChunk];
};

OPFORGE_INLINE int pairs_of(const ChunkParams& p) { return ceil_div(int{p.group}, 2); }

template <class T>
class Preparer {
 public:
  OPFORGE_DEVICE Preparer(const ChunkParams& p, Shared& shared) : p_(p), shared_(shared) {
    const int pairs = pairs_of(p), pair = blockIdx.x % pairs;
    index_ = blockIdx.x / pairs / p.num_k_heads;
    k_head_ = blockIdx.x / pairs % p.num_k_heads;
    member_ = 2 * pair + warp() / 2;
    chunk_ = p.chunks[index_];
  }

  OPFORGE_DEVICE void run() {
    if (chunk_.length == 0) return;
    load_chunk<T>(shared_.rows[0], p_.k, chunk_, k_head_, 0, p_.key_dim);
    load_chunk<T>(shared_.rows[1], p_.q, chunk_, k_head_, 0, p_.key_dim);
    if (member_ < p_.group) read_gates();
    await_all_copies();
    __syncthreads();
    measure(0, 1);
    measure(1, p_.scale);
    __syncthreads();
    if (scales_keys() && member_ < 2) write_scaled_keys();
    if (member_ >= p_.group) return;

    ChunkTerms& terms = p_.terms[int64_t{index_} * p_.num_v_heads + head()];
    // Neighbouring blocks swap the kinds, or the longer one would always load the same schedulers.
    const bool solves = (warp() + blockIdx.x) % 2 == 0;
    share_gates(solves, terms.factors);
    write_rows(solves, solves ? terms.solve : terms.scores);
  }

 private:
  static OPFORGE_DEVICE int warp() { return threadIdx.x / 32; }
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }
  OPFORGE_DEVICE int head() const { return k_head_ * p_.group + member_; }
  OPFORGE_DEVICE bool scales_keys() const { return std::is_same_v<T, Half> && p_.normalizes; }
  static OPFORGE_DEVICE float power_below(float x) {
    return __uint_as_float(__float_as_uint(x) & 0xff800000u);
  }

  /// Each lane has two neighbouring tokens.
  OPFORGE_DEVICE void read_gates() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = chunk_.begin + 2 * lane() + i;
      const bool exists = 2 * lane() + i < chunk_.length;
      g_[i] = exists ? p_.g.at<T>(token * p_.g.row_stride + head()) : 0;
      beta_[i] = exists ? p_.beta.at<T>(token * p_.beta.row_stride + head()) : 0;
    }
  }

  /// The factors that normalise this warp's 16 rows, from the diagonal of their Gram matrix.
  OPFORGE_DEVICE void measure(int which, float scale) {
    Block gram;
#pragma unroll
    for (int d = 0; d < kChunkKeyDim / 16; ++d) {
      const uint4 a = load_left(shared_.rows[which], warp(), d);
      gram.add_product<T>(a, {a.x, a.z, a.y, a.w});
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Block::row(i) != Block::column(i)) continue;
      shared_.scales[which][16 * warp() + Block::row(i)] =
          p_.normalizes ? scale * rsqrtf(gram.sums[i] + kNormEpsilon) : scale;
    }
  }

  OPFORGE_DEVICE void write_scaled_keys() {
    for_each_slot<16>(shared_.rows[0], 16 * warp(), [&](int row, int channel, uint4* slot) {
      row += 16 * warp();
      if (row >= chunk_.length || channel >= p_.key_dim) return;
      Pack<float, 8> key = load_floats<8>(reinterpret_cast<const T*>(slot));
#pragma unroll
      for (int i = 0; i < 8; ++i) key[i] *= power_below(shared_.scales[0][row]);
      store_floats(p_.keys.at<T>(chunk_.begin + row, k_head_) + channel, key);
    });
  }

  OPFORGE_DEVICE void share_gates(bool solves, ChunkTerms::Factors& factors) {
    float coarse[2], fine[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float log = g_[i] < -110 ? -160 : g_[i] * kLog2E;  // Either way nothing is left.
      coarse[i] = rintf(log * 256) / 256;
      fine[i] = log - coarse[i];
    }
    const auto accumulate = [](float(&pair)[2]) {
      const float through = warp_scan(pair[0] + pair[1]);
      pair[0] = through - pair[1];
      pair[1] = through;
      return shuffle(through, 31);
    };
    const float all_coarse = accumulate(coarse), all_fine = accumulate(fine);

    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane() + i;
      const float k_scale = shared_.scales[0][token], q_scale = shared_.scales[1][token];
      shared_.gates[warp()][token] = {coarse[i], fine[i], solves ? -beta_[i] * k_scale : q_scale,
                                      k_scale};
      shared_.betas[warp()][token] = beta_[i];
      if (solves) continue;
      const float stored_scale = scales_keys() ? k_scale / power_below(k_scale) : k_scale;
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
    for (int d = 0; d < kChunkKeyDim / 16; ++d) {
      const uint4 a = load_left(shared_.rows[solves ? 0 : 1], kRow, d);
#pragma unroll
      for (int j = 0; j <= kRow; ++j)
        blocks[j].template add_product<T>(a, load_right(shared_.rows[0], j, d));
    }
    const Gate* gates = shared_.gates[warp()];
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Gate to = gates[16 * kRow + Block::row(i)], from = gates[16 * j + Block::column(i)];
        const float decay = fast_exp2((to.coarse - from.coarse) + (to.fine - from.fine));
        const bool is_inside = j < kRow || Block::row(i) >= Block::column(i) + solves;
        float& value = blocks[j].sums[i];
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
        for (int m = j; m < kRow; ++m) sum.add_product<Half>(blocks[m].left(), inverse_[m][j]);
        blocks[j] = Block().add_product<Half>(blocks[kRow].left(), sum.right());
      }
      if constexpr (kRow < 3) inverse_[kRow][j] = blocks[j].right();
    }
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        blocks[j].sums[i] *= shared_.betas[warp()][16 * j + Block::column(i)];
    }
  }

  template <int kRow = 0>
  OPFORGE_DEVICE void write_rows(bool solves, uint32_t (*to)[4][32]) {
    Block blocks[kRow + 1];
    multiply<kRow>(solves, blocks);
    if (solves) substitute<kRow>(blocks);
#pragma unroll
    for (int j = 0; j <= kRow; ++j) {
      const auto matrices = bit_cast<Pack<uint32_t, 4>>(as_operand<T>(blocks[j].sums));
#pragma unroll
      for (int m = 0; m < 4; ++m) to[j][m][lane()] = matrices[m];
    }
    if constexpr (kRow < 3) write_rows<kRow + 1>(solves, to + kRow + 1);
  }

  const ChunkParams& p_;
  Shared& shared_;
  int index_, k_head_;
  int member_;  ///< This warp's value head, among those of the key head.
  Chunk chunk_;
  float g_[2], beta_[2];
  uint4 inverse_[3][3] = {};  ///< The rows done so far, as right operands.
};

template <class T>
__global__ __launch_bounds__(32 * kChunkWarps,
                             5) void prepare_kernel(const __grid_constant__ ChunkParams p) {
  await_predecessor();
  Preparer<T>(p, *aligned_shared<Shared>()).run();
}

}  // namespace

void delta_prepare_sm80(const ChunkParams& p, const Launch& launch) {
  launch_grid(list_kernel, {1, kListThreads}, launch, p);
  dispatch_16_bit(p.dtype, [&](auto type) {
    launch_grid(
        prepare_kernel<type_of<decltype(type)>>,
        {int64_t{p.max_chunks} * p.num_k_heads * pairs_of(p), 32 * kChunkWarps, sizeof(Shared)},
        launch, p);
  });
}

}  // namespace opforge
