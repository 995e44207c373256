// Repacks int4 weights in tiles of 8 rows by 32 columns.
#include "arch/cpu/parallel.h"
#include "ops/gemm/quantize/pack_int4.h"

namespace opforge::OPFORGE_ISA {

void pack_int4_cpu(const PackInt4Params& params, const Launch& launch) {
  // A square uses whole cache lines both of what it reads and of what it writes, in every layout.
  constexpr int kSide = 128;
  const int64_t across = ceil_div(params.k, kSide);
  parallel_for(launch, ceil_div(params.n, kSide) * across, kSide * kSide, [&](int64_t square) {
    const PackInt4Params p = params;  // No store can alias a copy.
    const int64_t top = square / across * kSide, left = square % across * kSide;
    for (int64_t row = top; row < least(top + kSide, p.n); row += p.kTileRows) {
      for (int64_t column = left; column < least(left + kSide, p.k); column += p.kTileColumns)
        p.pack_tile(row, column);
    }
  });
}

}  // namespace opforge::OPFORGE_ISA
