// Elementwise functions and gated activations.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/elementwise/activation.h"
#include "ops/elementwise/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

/// `f` takes a vector of p.a, and one of p.b if it can.
template <class T, class F>
void map_rows(const MapParams& p, const Launch& launch, F f) {
  constexpr bool kBinary = std::is_invocable_v<F, Vec, Vec>;
  const bool in_place = p.out.data == p.a.data || p.out.data == p.b.data;
  const int64_t bytes = p.num_rows * p.width * (kBinary ? 3 : 2) * int64_t{sizeof(T)};
  const Stores stores = in_place ? Stores::cached : stores_for(launch, bytes);
  parallel_spans(launch, p.num_rows, p.width, [&, f](int64_t row, int64_t begin, int64_t end) {
    const auto result = [f, a = p.a.row<T>(row), b = p.b.row<T>(row)](int64_t i, auto n) {
      if constexpr (kBinary) {
        return f(load_streaming(a + i, n), load_streaming(b + i, n));
      } else {
        return f(load_streaming(a + i, n));
      }
    };
    transform(p.out.row<T>(row), begin, end, result, stores);
  });
}

}  // namespace

void map_cpu(const MapParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    switch (p.kind) {
      case MapParams::Kind::add:
        return map_rows<T>(p, launch, [](Vec a, Vec b) { return a + b; });
      case MapParams::Kind::relu:
        if (p.factor == 0) {
          return map_rows<T>(p, launch, [](Vec x) { return x < 0.0f ? Vec{} : x; });
        }
        return map_rows<T>(p, launch,
                           [slope = p.factor](Vec x) { return x < 0.0f ? x * slope : x; });
      case MapParams::Kind::scale:
        return map_rows<T>(p, launch, [factor = p.factor, cap = p.softcap](Vec x) {
          return cap > 0 ? capped<Math>(x * factor, cap) : x * factor;
        });
      case MapParams::Kind::sigmoid_gate:
        return map_rows<T>(p, launch, [](Vec x, Vec gate) { return sigmoid<Math>(gate, x); });
      case MapParams::Kind::act_and_mul:
        return dispatch_activation(p.activation, [&](auto kind) {
          map_rows<T>(p, launch, [](Vec gate, Vec up) {
            return act_and_mul<decltype(kind)::value, Math>(gate, up);
          });
        });
    }
  });
}

}  // namespace opforge::OPFORGE_ISA
