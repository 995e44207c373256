#include "ops/gemm/quantize/pack_int4.h"

#include "core/call.h"

namespace opforge {
namespace {

constexpr Kernel<PackInt4Params> kPackKernels[] = {OPFORGE_PORTABLE(pack_int4)};

}  // namespace

void pack_int4(const Context& ctx, const Tensor& data, const Tensor& scale, const Tensor& qweight,
               const OptionalTensor& qzeros, const Tensor& scales, Int4Layout layout,
               int64_t group_size, const OptionalTensor& order) {
  Call call(ctx, "pack_int4");
  call.output("data", data).dtype(DType::uint8).rank(2).rows();
  const int64_t n = data.size(0), k = 2 * data.size(1);
  call.require(k % 32 == 0, "data must have a K that 32 divides, got ", k);
  call.require(vector_of(data) >= 4, "data must have rows that are aligned to 4 bytes");
  call.require(group_size > 0 && (group_size >= k || group_size % 32 == 0),
               "group_size must be a multiple of 32, or K or more, got ", group_size);
  const int64_t packed_group = group_size >= k ? group_size : group_size & -group_size;
  const auto groups_of = [&](int64_t size) { return k > 0 ? (k - 1) / size + 1 : 0; };
  call.output("scale", scale).dtype(DType::float32).shape({n, groups_of(packed_group)}).rows();

  const bool is_transposed = layout == Int4Layout::compressed_tensors;
  const auto stored = [&](int64_t along_k, int64_t along_n) {
    return is_transposed ? std::vector{along_n, along_k} : std::vector{along_k, along_n};
  };
  const int64_t groups = groups_of(group_size), words = ceil_div(n, 8);
  call.input("qweight", qweight)
      .dtype(DType::int32)
      .shape(layout == Int4Layout::awq ? stored(k, words) : stored(k / 8, n));
  call.input("qzeros", qzeros).dtype(DType::int32).shape(stored(groups, words));
  call.input("scales", scales).floating().shape(stored(groups, n));
  call.input("order", order).index().shape({k});
  if (order) call.require_below("order", call.visible_indices(*order), k);

  const auto view = [&](const Tensor& t) {
    return StoredMatrix(is_transposed ? transpose(t, 0, 1) : t);
  };
  call.launch(kPackKernels, PackInt4Params{layout, scales.dtype, n, k, group_size, packed_group,
                                           Matrices(data), Matrices(scale), view(qweight),
                                           qzeros ? view(*qzeros) : StoredMatrix(), view(scales),
                                           Indices(order)});
}

}  // namespace opforge
