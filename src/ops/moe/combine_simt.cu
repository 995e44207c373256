// The weighted sum of each token's slots, in slot order. A thread takes one vector of channels,
// with several slots' loads in flight.
#include "arch/simt/vector.cuh"
#include "ops/moe/params.h"

namespace opforge {
namespace {

using namespace simt;

/// Gathers in a fixed order, so that the sum repeats bit for bit.
template <class T, int N>
struct CombineVector {
  static constexpr int kVector = N;
  static constexpr int kInFlight = 4;
  CombineParams p;

  OPFORGE_DEVICE void operator()(int64_t token, int64_t column) const {
    const int top_k = p.routing.top_k;
    Vector<float, N> sum{};
    const auto add = [&](const Vector<T, N>& vec, float weight) {
      const Vector<float, N> values = as_float(vec);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] = fmaf(values[i], weight, sum[i]);
    };
    const int64_t stride = p.y.offsets.strides[0];
    const T* y = static_cast<const T*>(p.y.data) + token * top_k * stride + column;
    for (int first = 0; first < top_k; first += kInFlight) {
      Vector<T, N> vectors[kInFlight];
      float weights[kInFlight];
      int64_t ids[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        vectors[i] = load<N>(y + least(first + i, top_k - 1) * stride);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        weights[i] = p.weights.of_slot<T>(token, least(first + i, top_k - 1));
#pragma unroll
      for (int i = 0; i < kInFlight && p.routing.ids.present; ++i)
        ids[i] = p.routing.ids(token, least(first + i, top_k - 1));
#pragma unroll
      for (int i = 0; i < kInFlight && p.routing.map_size > 0; ++i)
        ids[i] = p.routing.mapped(ids[i]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool is_local = !p.routing.ids.present || p.routing.past_offset(ids[i]) >= 0;
        if (first + i < top_k && is_local) add(vectors[i], weights[i]);
      }
    }
    if (p.shared_y.data)
      add(load<N>(p.shared_y.row<T>(token) + column), p.weights.of_shared<T>(token));
    store_floats(p.out.row<T>(token) + column, sum);
  }
};

}  // namespace

void combine_simt(const CombineParams& p, const Launch& launch) {
  map_float_vectors<CombineVector>(launch, p.num_tokens, p.width,
                                   common_vector(p.width, p.out, p.y, p.shared_y), p);
}

}  // namespace opforge
