// Pads rows with a thread for each 16 bytes of the result, which it reads in the widest vectors
// that the rows allow.
#include "arch/simt/vector.cuh"
#include "ops/gemm/pad/pad.h"

namespace opforge {
namespace {

using namespace simt;

template <int N>
struct PadVector {
  static constexpr int kVector = kPaddedMultiple;
  PadParams p;

  OPFORGE_DEVICE void operator()(int64_t index, int64_t column) const {
    const int64_t group = quotient(index, p.num_rows), row = index - group * p.num_rows;
    const uint16_t* from = p.in.row<uint16_t>(group, row) + column;
    Vector<Vector<uint16_t, N>, kVector / N> parts{};
#pragma unroll
    for (int i = 0; i < kVector / N; ++i) {
      if (column + i * N < p.k) parts[i] = load<N>(from + i * N);
    }
    store(p.out.row<uint16_t>(group, row) + column, bit_cast<Vector<uint16_t, kVector>>(parts));
  }
};

}  // namespace

void pad_rows_simt(const PadParams& p, const Launch& launch) {
  dispatch_value<4, 2, 1>(least(common_vector(p.k, p.in), 4), [&](auto n) {
    map_vectors(launch, int64_t{p.num_groups} * p.num_rows, round_up(p.k, kPaddedMultiple),
                PadVector<decltype(n)::value>{p});
  });
}

}  // namespace opforge
