// Around a grouped GEMM: lists its tiles from the counts, and zeroes the rows that none reaches.
#include "arch/cpu/parallel.h"
#include "ops/gemm/params.h"

namespace opforge::OPFORGE_ISA {

void list_tiles_cpu(const GemmParams& p, const Launch& /*launch*/) {
  TileTotals totals{0, 0};
  for (int32_t group = 0; group < p.num_groups; ++group) {
    const auto count = static_cast<int32_t>(p.counts(group));
    for (int32_t i = 0; i < ceil_div(count, p.tile_rows); ++i) {
      p.tiles[totals.tiles++] = split_group(p, group, totals.rows, count, i);
    }
    totals.rows += count;
  }
  *p.totals = totals;
}

void zero_unreached_cpu(const ZeroUnreachedParams& p, const Launch& launch) {
  const GemmParams& gemm = p.gemm;
  memset(p.reached, 0, gemm.num_rows);
  for (int32_t row = 0; row < gemm.totals->rows; ++row) {
    if (gemm.destination(row) >= 0) p.reached[gemm.destination(row)] = 1;
  }
  const int64_t element = size_of(gemm.dtype);
  parallel_for(launch, gemm.num_rows, gemm.n, [&](int64_t row) {
    if (!p.reached[row]) memset(gemm.out.row<char>(0, row * element), 0, gemm.n * element);
  });
}

}  // namespace opforge::OPFORGE_ISA
