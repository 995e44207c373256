// Copies, transposes and gathers.
#include "arch/cpu/parallel.h"
#include "arch/cpu/vec.h"
#include "ops/elementwise/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

template <class From, class To>
void copy_run(To* out, int64_t out_step, const From* x, int64_t x_step, int64_t count,
              Stores stores = Stores::cached) {
  const bool dense = out_step == 1 && x_step == 1;
  if constexpr (std::is_same_v<From, To>) {
    if (dense) return move_bytes(out, x, count * sizeof(To), stores);
    for (int64_t i = 0; i < count; ++i) out[i * out_step] = x[i * x_step];
  } else {
    const auto value = [x](int64_t i, auto n) { return load_streaming(x + i, n); };
    if (dense) return transform(out, 0, count, value, stores);
    for (int64_t i = 0; i < count; ++i) out[i * out_step] = from_float<To>(to_float(x[i * x_step]));
  }
}

/// transposed[r * stride + c] = x[c * step + r] for a square of kLanes, moving bits through
/// vectors.
template <class T>
void transpose_square(T* transposed, int64_t stride, const T* x, int64_t step) {
  using Narrow = typename Lanes<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>::type;
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    square[i] = bit_cast<Vec>(__builtin_convertvector(load_raw<Narrow>(x + i * step), Bits));
  }
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    store_raw(transposed + i * stride, __builtin_convertvector(bit_cast<Bits>(square[i]), Narrow));
  }
}

/// Works in squares, transposed in a small buffer, so that both sides move whole cache lines.
template <class From, class To>
void copy_transposing(const CopyParams& p, const Launch& launch) {
  constexpr int64_t kSide = 64;
  const int64_t down = ceil_div(p.num_rows, kSide);
  parallel_for(launch, down * ceil_div(p.width, kSide), kSide * kSide, [&](int64_t square) {
    const int64_t first_row = square % down * kSide;
    const int64_t first_column = square / down * kSide;
    const int64_t height = least(kSide, p.num_rows - first_row);
    const int64_t width = least(kSide, p.width - first_column);
    const auto source = [&](int64_t r) {
      return p.x.row<From>(first_row + r) + first_column * p.x_step;
    };
    const bool is_whole = height == kSide && width == kSide &&
                          first_row % p.x.offsets.sizes[0] + kSide <= p.x.offsets.sizes[0];
    alignas(Vec) From transposed[kSide][kSide];
    if (is_whole && (sizeof(From) == 2 || sizeof(From) == 4)) {
      const From* x = source(0);
      for (int64_t c = 0; c < kSide; c += kLanes) {
        for (int64_t r = 0; r < kSide; r += kLanes) {
          transpose_square(&transposed[r][c], kSide, x + c * p.x_step + r, p.x_step);
        }
      }
    } else {
      for (int64_t r = 0; r < height; ++r) copy_run(transposed[r], 1, source(r), p.x_step, width);
    }
    for (int64_t r = 0; r < height; ++r) {
      To* out = p.out.row<To>(first_row + r) + first_column * p.out_step;
      copy_run(out, p.out_step, transposed[r], 1, width);
    }
  });
}

}  // namespace

void copy_cpu(const CopyParams& p, const Launch& launch) {
  dispatch_copy(p, [&](auto from, auto to) {
    using From = type_of<decltype(from)>;
    using To = type_of<decltype(to)>;
    if (p.transposes) return copy_transposing<From, To>(p, launch);
    const Stores stores = stores_for(launch, p.num_rows * p.width * (sizeof(From) + sizeof(To)));
    parallel_spans(launch, p.num_rows, p.width, [&](int64_t row, int64_t begin, int64_t end) {
      copy_run(p.out.row<To>(row) + begin * p.out_step, p.out_step,
               p.x.row<From>(row) + begin * p.x_step, p.x_step, end - begin, stores);
    });
  });
}

void gather_cpu(const GatherParams& p, const Launch& launch) {
  const Stores stores = stores_for(launch, 2 * p.num_rows * p.width * p.element_bytes);
  dispatch_size(p.element_bytes, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_spans(launch, p.num_rows, p.width, [&](int64_t row, int64_t begin, int64_t end) {
      const int64_t index = p.indices.at(p.index_offsets(row));
      T* out = p.out.row<T>(row) + begin;
      if (in_range(index, p.num_sources * p.divisor)) {
        copy_run(out, 1, p.x.row<T>(quotient(index, p.divisor)) + begin, 1, end - begin, stores);
      } else {
        memset(out, 0, (end - begin) * sizeof(T));
      }
    });
  });
}

void gather_columns_cpu(const GatherColumnsParams& p, const Launch& launch) {
  dispatch_size(p.element_bytes, [&](auto type) {
    using T = type_of<decltype(type)>;
    constexpr int64_t kPerLine = kLineBytes / sizeof(T);
    parallel_spans(launch, p.num_rows, p.width, [&](int64_t row, int64_t begin, int64_t end) {
      const GatherColumnsParams own = p;  // Which no store can change.
      const T* sources = p.x.row<T>(row);
      const T* coming = p.x.row<T>(least(row + 1, p.num_rows - 1));
      T* out = p.out.row<T>(row);
      for (; begin < end; begin += kPerLine) {
        // No hardware prefetcher follows the indices.
        if (begin < own.num_sources) prefetch_ahead(coming + begin, 0);
        for (int64_t i = begin; i < least(begin + kPerLine, end); ++i)
          out[i] = own.pick(sources, row, i);
      }
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
