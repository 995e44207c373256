// RMSNorm (Zhang and Sennrich, 2019), plain, gated, or after or before a residual add. A thread
// group takes a row, and holds up to four vectors per thread of it in registers.
#include "arch/simt/thread_group.cuh"
#include "ops/elementwise/activation.h"
#include "ops/gemm/quantize/quantize.h"
#include "ops/norm/params.h"

namespace opforge {
namespace {

using namespace simt;

/// By the lanes that share a block of channels.
template <int N>
OPFORGE_DEVICE void write_quantized(const NormParams& p, int64_t row, int64_t column,
                                    Vector<float, N> values) {
  float largest = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) largest = fmaxf(largest, fabsf(values[j]));
  const float scale = QuantizeParams::scale_for(warp_reduce(largest, Larger{}, kFp8Block / N));
  if (column % kFp8Block == 0) p.scales.row<float>(row)[column / kFp8Block] = scale;
  const float inverse = 1 / scale;
#pragma unroll
  for (int j = 0; j < N; ++j) values[j] *= inverse;
  store_floats(p.quantized.row<Fp8>(row) + column, values);
}

/// The first span stays in registers; a longer row is read twice. Nothing is written before the
/// second pass, and only by the thread that read it, so outputs may be the inputs.
template <class T, int N, int kVectors, NormKind kKind, bool kQuantizes = false>
__global__ __launch_bounds__(kMaxThreadGroup) void norm_kernel(
    const OPFORGE_GRID_CONSTANT WithTrigger<NormParams> p) {
  using RowSpan = Span<N, kVectors>;
  const int64_t row = thread_group_index();
  const RowSpan first{0, row < p.num_rows ? p.width : 0};
  const T* x = p.x.row<T>(row);
  const T* other = p.other.row<T>(row);
  T* out = p.out.row<T>(row);
  T* residual_out = kKind == NormKind::residual ? p.residual_out.row<T>(row) : nullptr;
  if (kVectors == 1 && threadIdx.x % 4 == 0) {
    first.for_each([&](int, int64_t column) {
      prefetch_line(x + column);
      if (p.triggers_first && row == 0) prefetch_line(p.weight.address<T>(column));
    });
  }
  pdl_wait_and_launch(p.triggers_first);

  const auto read = [&](RowSpan span) {
    auto vectors = span.read(x);
    if constexpr (kKind == NormKind::residual) {
      const auto residual = RowSpan{span.begin, other ? span.end : 0}.read(other);
      span.for_each([&](int i, int64_t column) {
        Vector<float, N> sum = as_float(vectors[i]);
        const auto bias = p.bias.data ? load_floats<N, T>(p.bias, column) : Vector<float, N>{};
        const Vector<float, N> addend = as_float(residual[i]);
#pragma unroll
        for (int j = 0; j < N; ++j) sum[j] = sum[j] + bias[j] + addend[j];
        vectors[i] = round_to<T>(sum);
      });
    }
    return vectors;
  };
  const auto read_others = [&](RowSpan span) {
    constexpr bool kComeLast = kKind == NormKind::gated || kKind == NormKind::adding;
    return RowSpan{span.begin, kComeLast ? span.end : 0}.read(other);
  };
  const auto add_square = [](float sum, float value) { return sum + value * value; };

  // With one vector a thread latency is all that counts, so the weights start loading now.
  Vector<float, N> weight;
  const auto read_weights = [&](int, int64_t column) {
    weight = load_floats<N, T>(p.weight, column);
  };
  auto vectors = read(first);
  if (kVectors == 1) first.for_each(read_weights);
  auto others = read_others(first);
  const float factor = kKind == NormKind::adding ? p.last_factor<T>() : 1;
  float squares = fold(vectors, 0, add_square);
  for (RowSpan span = first.next(); RowSpan::kRepeats && !span.empty(); span = span.next()) {
    squares += fold(read(span), 0, add_square);
  }
  const float scale =
      rsqrtf(thread_group_reduce(squares, Plus{}, 0) / static_cast<float>(p.width) + p.eps);

  for (RowSpan span = first;;) {
    span.for_each([&](int i, int64_t column) {
      if (kVectors > 1) read_weights(i, column);
      const Vector<float, N> last = as_float(others[i]);
      Vector<float, N> values = as_float(vectors[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        values[j] = values[j] * scale * (weight[j] + p.weight_offset);
        if (kKind == NormKind::gated) values[j] *= activate<Activation::silu, Math>(last[j]);
        if (kKind == NormKind::adding) values[j] = (values[j] + last[j]) * factor;
      }
      if (kKind == NormKind::residual) store(residual_out + column, vectors[i]);
      store_floats(out + column, values);
      if constexpr (kQuantizes) write_quantized(p, row, column, as_float(round_to<T>(values)));
    });
    span = span.next();
    if (!RowSpan::kRepeats || span.empty()) break;
    vectors = read(span);
    others = read_others(span);
  }
}

}  // namespace

void norm_simt(const NormParams& p, const Launch& launch) {
  const int vector = common_vector(p.width, p.out, p.x, p.weight, p.residual_out, p.other, p.bias);
  // A lone row gains nothing from the norm before its GEMV: that is a long one, or it would have
  // had the norm as its prologue.
  const bool gains = p.num_rows > 1 || p.kind == NormKind::plain || p.kind == NormKind::adding;
  const WithTrigger<NormParams> params{p, launch.constant_weights && gains};
  dispatch_norm(p.kind, [&](auto kind) {
    dispatch_thread_groups(
        p.dtype, p.num_rows, p.width, vector, launch.device,
        [&](auto type, auto n, auto vectors, const Grid& grid) {
          using T = type_of<decltype(type)>;
          auto kernel = norm_kernel<T, n, vectors, decltype(kind)::value>;
          if constexpr (kIsNvidia && n == 8 && decltype(kind)::value == NormKind::residual) {
            if (p.quantized.data) kernel = norm_kernel<T, n, vectors, NormKind::residual, true>;
          }
          launch_grid(kernel, grid, launch, params);
        });
  });
}

}  // namespace opforge
