#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/elementwise/activation.h"
#include "ops/elementwise/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

template <class T, class F>
void map_rows(const MapParams& p, const Rows& second, const Launch& launch, F f) {
  parallel_spans(launch, p.num_rows, p.width, [&, f](int64_t row, int64_t begin, int64_t end) {
    const T* a = p.a.row<T>(row);
    const T* b = second.row<T>(row);
    transform(p.out.row<T>(row), begin, end, [=](int64_t i, auto n) {
      return f(load_streaming(a + i, n), load_streaming(b + i, n));
    });
  });
}

}  // namespace

void map_cpu(const MapParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    switch (p.kind) {
      case MapParams::Kind::add:
        return map_rows<T>(p, p.b, launch, [](Vec a, Vec b) { return a + b; });
      case MapParams::Kind::relu:
        if (p.negative_slope == 0) {
          return map_rows<T>(p, p.a, launch, [](Vec x, Vec) { return x < 0.0f ? Vec{} : x; });
        }
        return map_rows<T>(p, p.a, launch, [slope = p.negative_slope](Vec x, Vec) {
          return x < 0.0f ? x * slope : x;
        });
      case MapParams::Kind::sigmoid_gate:
        return map_rows<T>(p, p.b, launch, [](Vec x, Vec gate) { return sigmoid<Math>(gate, x); });
      case MapParams::Kind::act_and_mul:
        return dispatch_activation(p.activation, [&](auto kind) {
          map_rows<T>(p, p.b, launch, [](Vec gate, Vec up) {
            return activate<decltype(kind)::value, Math>(gate) * up;
          });
        });
    }
  });
}

}  // namespace opforge::OPFORGE_ISA
