// Gated DeltaNet's log decay and beta, with a vector across heads.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/gdn/gating.h"
#include "ops/gdn/params.h"

namespace opforge::OPFORGE_ISA {

void gating_cpu(const GatingParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_for(launch, p.num_rows, 4 * p.num_heads, [&](int64_t row) {
      sweep(0, p.num_heads, [&](int64_t i, auto n) {
        const Vec x = load(p.a.row<T>(row) + i, n) + load<T>(p.dt_bias, i, n);
        store(p.g.row<float>(row) + i, log_decay<Math>(load<T>(p.a_log, i, n), x), n);
        store(p.beta.row<float>(row) + i, sigmoid<Math>(load(p.b.row<T>(row) + i, n)), n);
      });
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
