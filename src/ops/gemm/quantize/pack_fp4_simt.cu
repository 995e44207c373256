// Repacks 4-bit floats with a thread for each 32 of a row.
#include "arch/simt/vector.cuh"
#include "ops/gemm/quantize/pack_fp4.h"

namespace opforge {
namespace {

struct PackRun {
  static constexpr int kVector = 1;
  PackFp4Params p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t run) const { p.pack_run(row, run); }
};

}  // namespace

void pack_fp4_simt(const PackFp4Params& p, const Launch& launch) {
  simt::map_vectors(launch, p.n, p.runs, PackRun{p});
}

}  // namespace opforge
