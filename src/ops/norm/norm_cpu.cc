#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/elementwise/activation.h"
#include "ops/norm/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

template <class T, NormKind kKind>
void norm_row(const NormParams& p, int64_t row) {
  const T* x = p.x.row<T>(row);
  if constexpr (kKind == NormKind::residual) {
    const T* residual = p.residual.row<T>(row);
    T* sum = p.residual_out.row<T>(row);
    transform(sum, 0, p.width, [=, bias = p.bias](int64_t i, auto n) {
      Vec value = load_streaming(x + i, n);
      if (bias.data) value += load<T>(bias, i, n);
      if (residual) value += load_streaming(residual + i, n);
      return value;
    });
    x = sum;
  }
  const float squares = sum_squares(x, p.width);
  const float scale = 1 / __builtin_sqrtf(squares / static_cast<float>(p.width) + p.eps);

  const T* gate = p.gate.row<T>(row);
  transform(p.out.row<T>(row), 0, p.width,
            [=, weight = p.weight, offset = p.weight_offset](int64_t i, auto n) {
              Vec value = load(x + i, n) * scale * (load<T>(weight, i, n) + offset);
              if (kKind == NormKind::gated)
                value *= activate<Activation::silu, Math>(load_streaming(gate + i, n));
              return value;
            });
}

}  // namespace

void norm_cpu(const NormParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    dispatch_norm(p.kind, [&](auto kind) {
      parallel_for(launch, p.num_rows, p.width, [&](int64_t row) {
        norm_row<type_of<decltype(type)>, decltype(kind)::value>(p, row);
      });
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
