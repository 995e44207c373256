// The combine, with the shared expert's second GEMM inside it. That GEMM's results never reach
// memory, and its MMAs hide behind the reading of the routed experts' rows. The bits are those of
// gemm/hopper/kernel.cuh followed by combine_simt.cu.
//
//   Tile      128 tokens, 64 to a consumer warpgroup, by 128 channels; wgmma
//   Pipeline  Persistent, with one producer warpgroup and six TMA stages. Stages of the GEMM's
//             operands alternate with stages that hold one choice's rows, so memory is never idle
#include "arch/simt/vector.cuh"
#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/wgmma.cuh"
#include "ops/gemm/quantize/quantize.h"
#include "ops/moe/combine_gemm.h"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;
using namespace sm90;

constexpr int kTile = kCombineGemmTile, kStages = 6, kConsumers = 2;
using Atom = SwizzledTile<kTile>;

struct Params : CombineGemmParams {
  CUtensorMap x_map, weight_map, y_map;
  int steps;  ///< Along K.
  int across, tiles;
};

/// What multiplies a token's row of a stage: its slot's weight, or the block scales of e4m3.
struct alignas(8) Factor {
  float value;
  bool is_dropped;  ///< The row may then hold anything.
};

struct Shared {
  Atom atoms[kStages][2];  ///< Tokens and weights, or the two halves of the rows.
  Factor factors[kStages][kTile];
  Pipeline<kStages> pipeline;
};

/// This CTA's tiles. Neighbours read the rest of the same rows.
template <class F>
OPFORGE_DEVICE void for_each_tile(const Params& p, F f) {
#pragma unroll 1
  for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x)
    f(tile / p.across * kTile, tile % p.across * kTile);
}

template <class Step, class Choice>
OPFORGE_DEVICE void for_each_stage(const Params& p, Step step, Choice choice) {
#pragma unroll 1
  for (int i = 0; i < greatest(p.steps, p.combine.routing.top_k); ++i) {
    if (i < p.combine.routing.top_k) choice(i);
    if (i < p.steps) step(i);
  }
}

/// Each thread looks up one token's factors.
template <class T, bool kFp8>
OPFORGE_DEVICE void produce(const Params& p, Shared& shared) {
  using Load = cute::SM90_TMA_LOAD_3D;
  const bool starts_tma = warp_index() == 0;
  Cursor<kStages> at;
  const auto fill = [&](auto load, auto factor) {
    shared.pipeline.await_empty(at);
    if (starts_tma && cute::elect_one_sync())
      load(shared.atoms[at.stage], shared.pipeline.expect(at, sizeof(shared.atoms[0])));
    shared.factors[at.stage][threadIdx.x] = factor();
    shared.pipeline.arrive(at);
    at.advance();
  };
  for_each_tile(p, [&](int row, int column) {
    const int64_t token = least<int>(row + threadIdx.x, p.gemm.num_rows - 1);
    const auto step = [&](int i) {
      fill(
          [&](Atom* to, uint64_t* barrier) {
            Load::copy(&p.x_map, barrier, kNoCacheHint, to, i * Atom::kWidth, 0, row);
            Load::copy(&p.weight_map, barrier, kNoCacheHint, to + 1, i * Atom::kWidth, 0, column);
          },
          [&]() -> Factor {
            if (!kFp8) return {};
            const WeightRow weights = p.gemm.weight_row<Fp8, Format::fp8>(0, column, false);
            return {p.gemm.x_scales[token * scales_per_row(p.gemm.k) + i] *
                    p.gemm.weight.scale_at<Format::fp8>(weights, i * kFp8Block).factor};
          });
    };
    const auto choice = [&](int i) {
      fill(
          [&](Atom* to, uint64_t* barrier) {
            Load::copy(&p.y_map, barrier, kNoCacheHint, to, column, i, row);
            Load::copy(&p.y_map, barrier, kNoCacheHint, to + 1, column + Atom::kWidth, i, row);
          },
          [&]() -> Factor {
            return {p.combine.weights.of_slot<T>(token, i), p.combine.routing.expert(token, i) < 0};
          });
    };
    for_each_stage(p, step, choice);
  });
}

/// Of one tile. Both sets of accumulators are laid out as wgmma() says.
template <class T, bool kFp8>
class Consumer {
 public:
  OPFORGE_DEVICE Consumer(const Params& p, Shared& shared, int index, Cursor<kStages>& at)
      : p_(p), shared_(shared), index_(index), at_(at) {}

  OPFORGE_DEVICE void run(int row, int column) {
    float gates[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      gates[h] = p_.combine.weights.of_shared<T>(least(row + own_row(h), p_.gemm.num_rows - 1));
    for_each_stage(
        p_, [&](int) { take_stage([&] { multiply(); }); },
        [&](int) { take_stage([&] { add_choice(); }); });
#pragma unroll
    for (int i = 0; i < kTile / 2; i += 2)
      add_pair(i, convert_pair<T>(product_[i], product_[i + 1]), gates[i / 2 % 2]);
    write(row, column);
  }

 private:
  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }
  OPFORGE_DEVICE int warp_row() const { return 64 * index_ + threadIdx.x % kWarpgroup / 32 * 16; }
  OPFORGE_DEVICE int own_row(int h) const { return warp_row() + 8 * h + lane() / 4; }
  OPFORGE_DEVICE Factor factor(int h) const { return shared_.factors[at_.stage][own_row(h)]; }

  template <class F>
  OPFORGE_DEVICE void take_stage(F use) {
    shared_.pipeline.await_full(at_);
    use();
    shared_.pipeline.release_own(at_.stage);
    at_.advance();
  }

  /// To accumulators i and i + 1.
  OPFORGE_DEVICE void add_pair(int i, uint32_t pair, float weight) {
    const Vector<float, 2> values = as_float(bit_cast<Vector<T, 2>>(pair));
    sums_[i] = fmaf(values[0], weight, sums_[i]);
    sums_[i + 1] = fmaf(values[1], weight, sums_[i + 1]);
  }

  OPFORGE_DEVICE void add_choice() {
    const Factor factors[2] = {factor(0), factor(1)};
#pragma unroll
    for (int n = 0; n < kTile / 16; ++n) {
      Atom& atom = shared_.atoms[at_.stage][n / 4];
      const auto pairs = bit_cast<Vector<uint32_t, 4>>(
          load_matrices(atom.at(warp_row() + lane() % 16, n % 4 * 2 + lane() / 16)));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!factors[i % 2].is_dropped) add_pair(8 * n + 2 * i, pairs[i], factors[i % 2].value);
      }
    }
  }

  OPFORGE_DEVICE void multiply() {
    const uint64_t tokens = descriptor(shared_.atoms[at_.stage][0], 64 * index_),
                   weights = descriptor(shared_.atoms[at_.stage][1]);
    float part[kTile / 2];
    auto& acc = kFp8 ? part : product_;
    if (!kFp8) pin(acc);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint64_t a = moved(tokens, i * kNext16Columns), b = moved(weights, i * kNext16Columns);
      kFp8 ? wgmma_fp8<kTile>(acc, a, b, i > 0) : wgmma<T, kTile, false>(acc, a, b, true);
    }
    cute::warpgroup_commit_batch();
    const float scales[2] = {factor(0).value, factor(1).value};
    cute::warpgroup_wait<0>();
    pin(acc);
#pragma unroll
    for (int i = 0; kFp8 && i < kTile / 2; ++i) product_[i] += part[i] * scales[i / 2 % 2];
  }

  OPFORGE_DEVICE void write(int row, int column) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int token = row + own_row(h), first = column + lane() % 4 * 8;
      T* out = static_cast<T*>(p_.combine.out.data) + token * p_.combine.out.offsets.strides[0];
#pragma unroll
      for (int j = 0; j < kTile / 8; j += 4) {
        const uint4 chunk = chunk_of_row<T>(sums_, j, h);
        if (token < p_.gemm.num_rows && first + 8 * j < p_.gemm.n)
          store_word(reinterpret_cast<uint4*>(out + first + 8 * j), chunk);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  int index_;
  Cursor<kStages>& at_;
  float sums_[kTile / 2] = {}, product_[kTile / 2] = {};
};

template <class T, bool kFp8>
__global__ __launch_bounds__((1 + kConsumers) * kWarpgroup,
                             1) void combine_gemm_kernel(const __grid_constant__ Params p) {
  auto& shared = *aligned_shared<Shared>();
  const int warpgroup = shuffle(threadIdx.x / kWarpgroup, 0);
  if (threadIdx.x == 0) shared.pipeline.init(1 + kWarpgroup, kConsumers * kWarpgroup);
  __syncthreads();
  pdl_wait_and_launch();

  if (warpgroup == 0) {
    shrink_registers<40>();
    produce<T, kFp8>(p, shared);
  } else {
    grow_registers<232>();
    Cursor<kStages> at;
    for_each_tile(p, [&](int row, int column) {
      Consumer<T, kFp8>(p, shared, warpgroup - 1, at).run(row, column);
    });
  }
}

}  // namespace

void combine_gemm_sm90(const CombineGemmParams& p, const Launch& launch) {
  const GemmParams& gemm = p.gemm;
  const bool is_fp8 = gemm.x_scales != nullptr;
  const int unit = is_fp8 ? 2 : 1;  // TMA sees a pair of e4m3 values as one of 16 bits.
  const int top_k = p.combine.routing.top_k, across = ceil_div(gemm.n, kTile);
  const auto operand = [&](const Matrices& m, int rows) {
    return make_tensor_map(
        m.data, {{gemm.k / unit, 1, Atom::kWidth}, {1, 0, 1}, {rows, m.row_stride / unit, kTile}});
  };
  const Params params{
      p,
      operand(gemm.x, gemm.num_rows),
      operand(gemm.weight, gemm.n),
      make_tensor_map(p.combine.y.data, {{gemm.n, 1, Atom::kWidth},
                                         {top_k, gemm.n, 1},
                                         {gemm.num_rows, int64_t{top_k} * gemm.n, kTile}}),
      ceil_div(gemm.k / unit, Atom::kWidth),
      across,
      across * ceil_div(gemm.num_rows, kTile)};
  dispatch_16_bit(gemm.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    launch_grid(is_fp8 ? combine_gemm_kernel<T, true> : combine_gemm_kernel<T, false>,
                {least<int64_t>(params.tiles, launch.device.num_units),
                 (1 + kConsumers) * kWarpgroup, sizeof(Shared)},
                launch, params);
  });
}

}  // namespace opforge
