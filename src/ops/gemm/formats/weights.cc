#include "ops/gemm/formats/weights.h"

#include "core/call.h"

namespace opforge {
namespace {

constexpr int kLeastInt4Group = 32;

Format format_of(const Weight& weight) {
  if (!weight.scale) return Format::plain;
  return weight.dtype == DType::uint8 ? Format::int4 : Format::fp8;
}

/// The log of the least size of group that needs no more scales than there are.
int int4_group_shift(const Weight& weight) {
  int shift = 5;
  while (shift < 30 && ceil_div(k_of(weight), int64_t{1} << shift) > weight.scale->size(-1))
    ++shift;
  return shift;
}

}  // namespace

Weights::Weights(const Weight& weight) : Matrices(weight), format(format_of(weight)) {
  if (!weight.scale) return;
  quantizes_activations = weight.quantize_activations && format == Format::fp8;
  has_wide_scales = weight.scale->dtype == DType::float32;
  row_shift = weight.scale->size(-2) == weight.size(-2) ? 0 : 7;
  column_shift = format == Format::fp8 ? 7 : int4_group_shift(weight);
  scales = Matrices(*weight.scale);
}

int64_t k_of(const Weight& weight) {
  return weight.size(-1) * (format_of(weight) == Format::int4 ? 2 : 1);
}

void check_weight(Call& call, const char* name, const char* scale_name, const Weight& weight,
                  const Tensor& x, std::vector<int64_t> shape) {
  const Format format = format_of(weight);
  Argument& data = call.input(name, static_cast<const Tensor&>(weight));
  if (format == Format::plain) {
    data.dtype(x.dtype).shape(shape).rows();
    return;
  }
  const int64_t k = shape.back();
  if (format == Format::int4) {
    call.require(k % kLeastInt4Group == 0, name, " must have a K that ", kLeastInt4Group,
                 " divides to be int4, got ", k);
    shape.back() /= 2;
  }
  data.dtype({DType::float8_e4m3, DType::uint8}).shape(shape).rows();

  Argument& scale = call.input(scale_name, weight.scale).rank(weight.rank).rows();
  shape = shape_of(weight);
  if (format == Format::int4) {
    shape.back() = ceil_div(k, int64_t{1} << int4_group_shift(weight));
    scale.dtype(DType::float32).shape(shape);
    return;
  }
  if (weight.scale->size(-2) != weight.size(-2))
    shape[weight.rank - 2] = ceil_div(weight.size(-2), kFp8Block);
  shape.back() = ceil_div(k, kFp8Block);
  scale.dtype({DType::float32, DType::bfloat16}).shape(shape);
}

}  // namespace opforge
