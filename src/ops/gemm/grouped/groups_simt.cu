// Around a grouped GEMM: one CTA lists its tiles from the counts with a scan, and a warp per row
// zeroes those that no tile reaches.
#include "arch/simt/vector.cuh"
#include "ops/gemm/grouped/list_tiles.cuh"
#include "ops/gemm/params.h"

namespace opforge {
namespace {

using namespace simt;

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void list_tiles_kernel(
    const OPFORGE_GRID_CONSTANT GemmParams p) {
  pdl_wait_and_launch();
  list_tiles<kThreads>(p, p.num_groups, p.num_rows, [&](int group) { return p.counts(group); });
}

struct ClearReached {
  static constexpr int kVector = 1;
  uint8_t* reached;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t) const { reached[row] = 0; }
};

struct MarkReached {
  static constexpr int kVector = 1;
  ZeroUnreachedParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t) const {
    const int32_t to =
        row < p.gemm.totals->rows ? p.gemm.destination(static_cast<int32_t>(row)) : -1;
    if (to >= 0) p.reached[to] = 1;
  }
};

/// A warp for each row, since nearly all rows are left alone.
template <class T>
struct ZeroRow {
  static constexpr int kVector = 1;
  ZeroUnreachedParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t lane) const {
    if (p.gemm.scatter.present ? p.reached[row] : row < p.gemm.totals->rows) return;
    for (int64_t i = lane; i < p.gemm.n; i += kWarpSize) p.gemm.out.row<T>(0, row)[i] = T{};
  }
};

}  // namespace

void list_tiles_simt(const GemmParams& p, const Launch& launch) {
  launch_grid(list_tiles_kernel, {1, kThreads}, launch, p);
}

void zero_unreached_simt(const ZeroUnreachedParams& p, const Launch& launch) {
  if (p.gemm.scatter.present) {
    map_vectors(launch, p.gemm.num_rows, 1, ClearReached{p.reached});
    map_vectors(launch, p.gemm.num_rows, 1, MarkReached{p});
  }
  dispatch_float(p.gemm.dtype, [&](auto type) {
    map_vectors(launch, p.gemm.num_rows, kWarpSize, ZeroRow<type_of<decltype(type)>>{p});
  });
}

}  // namespace opforge
