#include "ops/gemm/formats/weights.h"

#include "core/call.h"

namespace opforge {
namespace {

/// The one that has both dtypes, or else that of the data, or else plain. check_weight() refuses
/// the last two.
Format format_of(const Weight& weight) {
  Format found = Format::plain;
  for (const Format format : QuantisedFormats::kAll) {
    const Storage storage = storage_of(format);
    if (!weight.scale || weight.dtype != storage.data) continue;
    const DType dtype = weight.scale->dtype;
    if (found == Format::plain || dtype == storage.wide_scales || dtype == storage.narrow_scales)
      found = format;
  }
  return found;
}

int weights_per_element(Format format) {
  return format == Format::plain ? 1 : packing_of(format) * size_of(storage_of(format).data) / 2;
}

// The logs of the sizes of the least block that the format has and that needs no more scales than
// there are.

int row_shift_of(const Weight& weight, const Tensor& scale, const Storage& storage) {
  return scale.size(-2) == weight.size(-2) ? 0 : storage.row_shift;
}

int column_shift_of(const Weight& weight, const Tensor& scale, const Storage& storage) {
  int shift = storage.least_column_shift;
  while (shift < storage.most_column_shift &&
         ceil_div(k_of(weight), int64_t{1} << shift) > scale.size(-1))
    ++shift;
  return shift;
}

}  // namespace

Weights::Weights(const Weight& weight) : Matrices(weight), format(format_of(weight)) {
  if (!weight.scale) return;
  quantizes_activations = weight.quantize_activations && format == Format::fp8;
  scale_size_shift = static_cast<uint8_t>(size_of(weight.scale->dtype) / 2);
  row_shift = row_shift_of(weight, *weight.scale, storage_of(format));
  column_shift = column_shift_of(weight, *weight.scale, storage_of(format));
  scales = Matrices(*weight.scale);
}

int64_t k_of(const Weight& weight) {
  return weight.size(-1) * weights_per_element(format_of(weight));
}

void check_weight(Call& call, const char* name, const char* scale_name, const Weight& weight,
                  const Tensor& x, std::vector<int64_t> shape) {
  Argument& data = call.input(name, static_cast<const Tensor&>(weight));
  if (!weight.scale) {
    data.dtype(x.dtype).shape(shape).rows();
    return;
  }
  data.dtype({DType::float8_e4m3, DType::uint8});
  const Format format = format_of(weight);
  const Storage storage = storage_of(format);
  const int64_t k = shape.back();
  call.require(k % storage.k_multiple == 0, name, " must have a K that ", storage.k_multiple,
               " divides to be ", storage.name, ", got ", k);
  shape.back() /= weights_per_element(format);
  data.shape(shape).rows();

  const Tensor& scales = *weight.scale;
  Argument& scale = call.input(scale_name, scales).rank(weight.rank).rows();
  storage.narrow_scales == storage.wide_scales
      ? scale.dtype(storage.wide_scales)
      : scale.dtype({storage.wide_scales, storage.narrow_scales});
  shape = shape_of(weight);
  shape[weight.rank - 2] = ceil_div(weight.size(-2), 1 << row_shift_of(weight, scales, storage));
  shape.back() = ceil_div(k, int64_t{1} << column_shift_of(weight, scales, storage));
  if (format == Format::fp4) shape.back() = fp4_scale_count(k, scales.dtype == DType::int32);
  scale.shape(shape);
}

}  // namespace opforge
