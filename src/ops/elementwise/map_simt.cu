// Elementwise functions and gated activations, with a thread for each vector.
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/elementwise/activation.h"
#include "ops/elementwise/params.h"

namespace opforge {
namespace {

using namespace simt;

struct Relu {
  float slope;
  OPFORGE_DEVICE float operator()(float x, float) const {
    return x < 0 ? (slope == 0 ? 0 : x * slope) : x;
  }
};

struct Scale {
  float factor, softcap;
  OPFORGE_DEVICE float operator()(float x, float) const {
    return softcap > 0 ? capped<Math>(x * factor, softcap) : x * factor;
  }
};

struct SigmoidGate {
  OPFORGE_DEVICE float operator()(float x, float gate) const { return sigmoid<Math>(gate, x); }
};

template <Activation kKind>
struct ActAndMul {
  OPFORGE_DEVICE float operator()(float gate, float up) const {
    return act_and_mul<kKind, Math>(gate, up);
  }
};

template <class T, int N, class F>
struct MapVector {
  static constexpr int kVector = N;
  MapParams p;
  F f;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    const Vector<T, N> first = load<N>(p.a.row<T>(row) + column);
    constexpr bool kUnary = std::is_same_v<F, Relu> || std::is_same_v<F, Scale>;
    const Vector<T, N> second = kUnary ? first : load<N>(p.b.row<T>(row) + column);
    Vector<float, N> a = as_float(first);
    const Vector<float, N> b = as_float(second);
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = f(a[i], b[i]);
    store_floats(p.out.row<T>(row) + column, a);
  }
};

template <class F>
void launch_map(const MapParams& p, const Launch& launch, F f) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_vector<T>(common_vector(p.width, p.out, p.a, p.b), [&](auto n) {
      map_vectors(launch, p.num_rows, p.width, MapVector<T, decltype(n)::value, F>{p, f});
    });
  });
}

}  // namespace

void map_simt(const MapParams& p, const Launch& launch) {
  switch (p.kind) {
    case MapParams::Kind::add:
      return launch_map(p, launch, Plus{});
    case MapParams::Kind::relu:
      return launch_map(p, launch, Relu{p.factor});
    case MapParams::Kind::scale:
      return launch_map(p, launch, Scale{p.factor, p.softcap});
    case MapParams::Kind::sigmoid_gate:
      return launch_map(p, launch, SigmoidGate{});
    case MapParams::Kind::act_and_mul:
      return dispatch_activation(p.activation, [&](auto kind) {
        launch_map(p, launch, ActAndMul<decltype(kind)::value>{});
      });
  }
}

}  // namespace opforge
