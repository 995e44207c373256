// Merges two partial attention results by their LSEs, with a thread for each vector of channels.
#include "arch/simt/vector.cuh"
#include "ops/attention/params.h"

namespace opforge {
namespace {

using namespace simt;

template <class T, int N>
struct MergeVector {
  static constexpr int kVector = N;
  MergeParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    Vector<float, N> a = load_floats<N>(p.out_a.row<T>(row) + column);
    const Vector<float, N> b = load_floats<N>(p.out_b.row<T>(row) + column);
    const MergeParams::Shares shares = p.shares(row);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      a[i] = fmaf(shares.a == 0 ? 0 : a[i], shares.a, shares.b == 0 ? 0 : b[i] * shares.b);
    }
    store_floats(p.out.row<T>(row) + column, a);
    if (column == 0) *p.lse.row<float>(row) = shares.lse;
  }
};

}  // namespace

void merge_states_simt(const MergeParams& p, const Launch& launch) {
  map_float_vectors<MergeVector>(launch, p.num_rows, p.head_dim,
                                 common_vector(p.head_dim, p.out, p.out_a, p.out_b), p);
}

}  // namespace opforge
