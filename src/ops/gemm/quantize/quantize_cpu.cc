// Quantises activations to e4m3 with a scale for each 128 channels.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/gemm/quantize/quantize.h"

namespace opforge::OPFORGE_ISA {

void quantize_cpu(const QuantizeParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_for(launch, p.num_rows, p.width, [&](int64_t row) {
      const T* x = p.x.row<T>(row);
      for (int64_t first = 0; first < p.width; first += kFp8Block) {
        const int64_t count = least<int64_t>(p.width - first, kFp8Block);
        const float scale =
            QuantizeParams::scale_for(reduce_row(x + first, count, 0, larger, [&](Vec most, Vec v) {
              return larger(most, Math::abs(v));
            }));
        p.scale.row<float>(row)[first / kFp8Block] = scale;
        transform(p.out.row<Fp8>(row), first, first + count,
                  [=, inverse = 1 / scale](int64_t i, auto n) { return load(x + i, n) * inverse; });
      }
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
