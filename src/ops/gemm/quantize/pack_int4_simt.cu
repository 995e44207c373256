// Repacks int4 weights with a thread for each tile of 8 rows by 32 columns.
#include "arch/simt/vector.cuh"
#include "ops/gemm/quantize/pack_int4.h"

namespace opforge {
namespace {

/// Neighbouring threads go down N, as GPTQ's and AWQ's words do.
struct PackTile {
  static constexpr int kVector = 1;
  PackInt4Params p;

  OPFORGE_DEVICE void operator()(int64_t across, int64_t down) const {
    p.pack_tile(down * PackInt4Params::kTileRows, across * PackInt4Params::kTileColumns);
  }
};

}  // namespace

void pack_int4_simt(const PackInt4Params& p, const Launch& launch) {
  simt::map_vectors(launch, p.k / PackInt4Params::kTileColumns,
                    ceil_div(p.n, PackInt4Params::kTileRows), PackTile{p});
}

}  // namespace opforge
