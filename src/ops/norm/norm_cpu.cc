// RMSNorm (Zhang and Sennrich, 2019), plain, gated, or after or before a residual add, in two
// passes over a row.
#include "arch/cpu/math.h"
#include "arch/cpu/parallel.h"
#include "ops/elementwise/activation.h"
#include "ops/norm/params.h"

namespace opforge::OPFORGE_ISA {
namespace {

/// Only the first pass over a row would wait for memory, so the passes share fetching the next.
template <class T, NormKind kKind>
void norm_row(const NormParams& p, int64_t row, Stores stores) {
  const int64_t next = least(row + 1, p.num_rows - 1);
  const T* x = p.x.row<T>(row);
  alignas(Vec) T kept[kKind == NormKind::residual ? kGrain : 1];
  if constexpr (kKind == NormKind::residual) {
    const T* residual = p.other.row<T>(row);
    T* sum = p.residual_out.row<T>(row);
    const auto add = [=, bias = p.bias, coming = p.other.row<T>(next)](int64_t i, auto n) {
      Vec value = load(x + i, n);
      if (bias.data) value += load<T>(bias, i, n);
      if (residual) {
        prefetch_ahead(coming + i, 0);
        value += load(residual + i, n);
      }
      return value;
    };
    if (stores == Stores::bypassing && sum != residual && p.width <= kGrain) {
      const auto add_and_keep = [&](int64_t i, auto n) {
        const Vec value = add(i, n);
        store(kept + i, value);
        return value;
      };
      transform(sum, 0, p.width, add_and_keep, stores);
      x = kept;
    } else {
      transform(sum, 0, p.width, add);
      x = sum;
    }
  }
  const float squares = sum_squares(x, p.width);
  const float scale = 1 / __builtin_sqrtf(squares / static_cast<float>(p.width) + p.eps);

  const auto result = [=, weight = p.weight, offset = p.weight_offset, other = p.other.row<T>(row),
                       factor = p.last_factor<T>(), coming = p.x.row<T>(next)](int64_t i, auto n) {
    prefetch_ahead(coming + i, 0);
    Vec value = load(x + i, n) * scale * (load<T>(weight, i, n) + offset);
    if (kKind == NormKind::gated)
      value *= activate<Activation::silu, Math>(load_streaming(other + i, n));
    if (kKind == NormKind::adding) value = (value + load_streaming(other + i, n)) * factor;
    return value;
  };
  transform(p.out.row<T>(row), 0, p.width, result, stores);
}

}  // namespace

void norm_cpu(const NormParams& p, const Launch& launch) {
  const int64_t bytes = 2 * p.num_rows * p.width * size_of(p.dtype);
  const Stores stores = p.out.data == p.x.data ? Stores::cached : stores_for(launch, bytes);
  dispatch_float(p.dtype, [&](auto type) {
    dispatch_norm(p.kind, [&](auto kind) {
      parallel_for(launch, p.num_rows, p.width, [&](int64_t row) {
        norm_row<type_of<decltype(type)>, decltype(kind)::value>(p, row, stores);
      });
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
