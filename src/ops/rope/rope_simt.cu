// RoPE (Su et al., 2021) in place, from a table of cosines and sines.
#include "arch/simt/vector.cuh"
#include "ops/rope/params.h"

namespace opforge {
namespace {

using namespace simt;

/// A thread rotates N pairs of one head, which it alone reads and writes.
template <class T, int N, bool kNeox>
struct RotatePairs {
  static constexpr int kVector = N;
  RopeParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t frequency) const {
    const int64_t token = quotient(row, p.num_heads());
    T* first = p.head<T>(token, row - token * p.num_heads()) + (kNeox ? 1 : 2) * frequency;
    T* second = first + (kNeox ? p.num_frequencies : N);
    const Vector<T, N> stored[2] = {load<N>(first), load<N>(second)};
    const int64_t at = p.cosine_offset(token, frequency);
    if (at < 0) return;
    const Vector<float, N> cos = load_floats<N, T>(p.table, at);
    const Vector<float, N> sin = load_floats<N, T>(p.table, at + p.num_frequencies);

    Vector<float, N> x[2] = {as_float(stored[0]), as_float(stored[1])};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float& a = kNeox ? x[0][i] : x[2 * i / N][2 * i % N];
      float& b = kNeox ? x[1][i] : x[(2 * i + 1) / N][(2 * i + 1) % N];
      const float rotated = fmaf(a, cos[i], -b * sin[i]);
      b = fmaf(b, cos[i], a * sin[i]);
      a = rotated;
    }
    store_floats(first, x[0]);
    store_floats(second, x[1]);
  }
};

}  // namespace

void rope_simt(const RopeParams& p, const Launch& launch) {
  // With several axes, neighbouring frequencies come from different rows of the table.
  const int vector =
      p.position_axes.present ? 1 : common_vector(p.num_frequencies, p.query, p.key, p.table);
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_vector<T>(vector, [&](auto n) {
      dispatch_value<true, false>(p.is_neox, [&](auto neox) {
        map_vectors(launch, p.num_tokens * p.num_heads(), p.num_frequencies,
                    RotatePairs<T, decltype(n)::value, decltype(neox)::value>{p});
      });
    });
  });
}

}  // namespace opforge
