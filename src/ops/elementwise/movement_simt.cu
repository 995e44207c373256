// Copies and gathers, with a thread for each vector. Transposes pass through shared memory.
#include "arch/simt/vector.cuh"
#include "ops/elementwise/params.h"

namespace opforge {
namespace {

using namespace simt;

template <class To, class From, int N>
OPFORGE_DEVICE Vector<To, N> convert(const Vector<From, N>& vec) {
  if constexpr (std::is_same_v<From, To>) {
    return vec;
  } else {
    return round_to<To>(as_float(vec));
  }
}

template <class From, class To, int N>
struct CopyVector {
  static constexpr int kVector = N;
  CopyParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    store(p.out.row<To>(row) + column * p.out_step,
          convert<To>(load<N>(p.x.row<From>(row) + column * p.x_step)));
  }
};

constexpr int kSide = 64;
constexpr int kLinesAtOnce = 4;

/// A CTA reads a square down its columns and writes it along its rows.
template <class From, class To>
__global__ __launch_bounds__(kSide* kLinesAtOnce) void transpose_kernel(
    const OPFORGE_GRID_CONSTANT CopyParams p) {
  __shared__ Vector<To, 1> square[kSide][kSide + ceil_div(4, sizeof(To))];
  const auto across = static_cast<unsigned>(ceil_div(p.width, kSide));
  const int64_t first_row = int64_t{blockIdx.x / across} * kSide;
  const int64_t first_column = int64_t{blockIdx.x % across} * kSide;
  const int64_t height = p.num_rows - first_row;
  const int64_t width = p.width - first_column;
  pdl_wait_and_launch();

  if (threadIdx.x < height) {
    const From* x = p.x.row<From>(first_row + threadIdx.x) + first_column * p.x_step;
#pragma unroll
    for (int i = 0; i < kSide; i += kLinesAtOnce) {
      const int c = i + threadIdx.y;
      square[threadIdx.x][c] = convert<To>(load<1>(x + (c < width ? c : 0) * p.x_step));
    }
  }
  __syncthreads();
  if (threadIdx.x >= width) return;
  for (int r = threadIdx.y; r < least<int64_t>(height, kSide); r += kLinesAtOnce) {
    store(p.out.row<To>(first_row + r) + (first_column + threadIdx.x) * p.out_step,
          square[r][threadIdx.x]);
  }
}

template <class T, int N>
struct GatherVector {
  static constexpr int kVector = N;
  GatherParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    const int64_t index = p.indices.at(p.index_offsets(row));
    Vector<T, N> vec{};
    if (in_range(index, p.num_sources * p.divisor)) {
      vec = load<N>(p.x.row<T>(quotient(index, p.divisor)) + column);
    }
    store(p.out.row<T>(row) + column, vec);
  }
};

template <class T, int N>
struct GatherColumns {
  static constexpr int kVector = N;
  GatherColumnsParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    const T* sources = p.x.row<T>(row);
    Vector<T, N> vec;
#pragma unroll
    for (int i = 0; i < N; ++i) vec[i] = p.pick(sources, row, column + i);
    store(p.out.row<T>(row) + column, vec);
  }
};

}  // namespace

void copy_simt(const CopyParams& p, const Launch& launch) {
  dispatch_copy(p, [&](auto from, auto to) {
    using From = type_of<decltype(from)>;
    using To = type_of<decltype(to)>;
    if (p.transposes) {
      const int64_t squares = ceil_div(p.num_rows, kSide) * ceil_div(p.width, kSide);
      return launch_grid(transpose_kernel<From, To>, {squares, dim3(kSide, kLinesAtOnce)}, launch,
                         p);
    }
    const bool dense = p.out_step == 1 && p.x_step == 1;
    dispatch_vector<From>(dense ? common_vector(p.width, p.out, p.x) : 1, [&](auto n) {
      map_vectors(launch, p.num_rows, p.width, CopyVector<From, To, decltype(n)::value>{p});
    });
  });
}

void gather_simt(const GatherParams& p, const Launch& launch) {
  dispatch_size(p.element_bytes, [&](auto type) {
    using T = type_of<decltype(type)>;
    dispatch_vector<T>(common_vector(p.width, p.out, p.x), [&](auto n) {
      map_vectors(launch, p.num_rows, p.width, GatherVector<T, decltype(n)::value>{p});
    });
  });
}

void gather_columns_simt(const GatherColumnsParams& p, const Launch& launch) {
  dispatch_size(p.element_bytes, [&](auto type) {
    using T = type_of<decltype(type)>;
    // Longer vectors would spread a warp's loads of the indices over more lines.
    dispatch_vector<T>(least(common_vector(p.width, p.out), 4), [&](auto n) {
      map_vectors(launch, p.num_rows, p.width, GatherColumns<T, decltype(n)::value>{p});
    });
  });
}

}  // namespace opforge
