// Repacks 4-bit floats row by row.
#include "arch/cpu/parallel.h"
#include "ops/gemm/quantize/pack_fp4.h"

namespace opforge::OPFORGE_ISA {

void pack_fp4_cpu(const PackFp4Params& params, const Launch& launch) {
  parallel_for(launch, params.n, 32 * params.runs, [&](int64_t row) {
    const PackFp4Params p = params;  // No store can alias a copy.
    for (int64_t run = 0; run < p.runs; ++run) p.pack_run(row, run);
  });
}

}  // namespace opforge::OPFORGE_ISA
