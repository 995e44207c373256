#include "ops/elementwise/movement.h"

#include "core/call.h"
#include "ops/elementwise/params.h"

namespace opforge {
namespace {

constexpr Kernel<CopyParams> kCopyKernels[] = {OPFORGE_PORTABLE(copy)};
constexpr Kernel<GatherParams> kGatherKernels[] = {OPFORGE_PORTABLE(gather)};
constexpr Kernel<GatherColumnsParams> kGatherColumnsKernels[] = {OPFORGE_PORTABLE(gather_columns)};

CopyParams plan_copy(Tensor out, Tensor x) {
  if (out.rank == 0) {
    out = unsqueeze(out, 0);
    x = unsqueeze(x, 0);
  }
  const auto exchange = [&](int a, int b) {
    out = transpose(out, a, b);
    x = transpose(x, a, b);
  };
  // Order the dimensions as `out` lies in memory, those of size 1 first.
  const auto spacing = [&](int dim) { return out.size(dim) == 1 ? INT64_MAX : out.stride(dim); };
  for (int i = 1; i < out.rank; ++i) {
    for (int j = i; j > 0 && spacing(j - 1) < spacing(j); --j) exchange(j - 1, j);
  }
  // Grow the row while both tensors run on with the same step.
  const int last = greatest(out.rank, 1) - 1;
  const auto continues = [&](const Tensor& t, int dim) {
    return t.stride(dim) == t.size(last) * t.stride(last);
  };
  for (int dim = last - 1; dim >= 0 && continues(out, dim) && continues(x, dim); --dim) {
    x.sizes[last] = out.sizes[last] *= out.size(dim);
    x.sizes[dim] = out.sizes[dim] = 1;
  }
  bool transposes = false;
  for (int dim = 0; dim < last && x.stride(last) > 1 && !transposes; ++dim) {
    transposes = x.stride(dim) == 1 && x.size(dim) > 1;
    if (transposes) exchange(dim, last - 1);
  }
  return {x.dtype, out.dtype,      count_rows(out), out.size(-1), Rows(out),
          Rows(x), out.stride(-1), x.stride(-1),    transposes};
}

}  // namespace

void launch_copy(const Launch& launch, const Tensor& out, const Tensor& x) {
  if (out.numel() == 0) return;
  launch_best(kCopyKernels, plan_copy(out, x), launch);
  // This is how strided weights reach the next kernel, without the caller's knowing.
  if (launch.constant_weights) gpu::fence(launch.stream);
}

void launch_gather(const Launch& launch, const Tensor& out, const Tensor& x, const Tensor& indices,
                   int64_t divisor) {
  const GatherParams params{size_of(x.dtype), count_rows(out),  x.size(1),
                            x.size(0),        divisor,          Rows(out),
                            Rows(x),          Indices(indices), Offsets(indices, indices.rank)};
  launch_best(kGatherKernels, params, launch);
}

void copy(const Context& ctx, const Tensor& out, const Tensor& x) {
  Call call(ctx, "copy");
  call.input("x", x);
  Argument& result = call.output("out", out).shape(shape_of(x)).may_alias(x);
  const bool casts =
      x.dtype == DType::float32 || x.dtype == DType::float16 || x.dtype == DType::bfloat16;
  casts ? result.floating() : result.dtype(x.dtype);
  call.launch([&](const Launch& launch) {
    if (out.data != x.data) launch_copy(launch, out, x);
  });
}

void gather_rows(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& indices) {
  Call call(ctx, "gather_rows");
  call.input("x", x).rank(2).rows();
  call.input("indices", indices).index();
  std::vector<int64_t> shape = shape_of(indices);
  shape.push_back(x.size(1));
  call.output("out", out).dtype(x.dtype).shape(shape).rows();
  call.require_below("indices", call.visible_indices(indices), x.size(0));
  call.launch([&](const Launch& launch) { launch_gather(launch, out, x, indices, 1); });
}

void gather_columns(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& indices) {
  Call call(ctx, "gather_columns");
  call.input("x", x).rank(2).rows();
  Argument& columns = call.input("indices", indices).index().rank(1, 2);
  if (indices.rank == 2) columns.shape({x.size(0), Argument::kAny});
  call.output("out", out).dtype(x.dtype).shape({x.size(0), indices.size(-1)}).rows();
  call.require_below("indices", call.visible_indices(indices), x.size(1));
  Indices by_row(indices.rank == 2 ? indices : unsqueeze(indices, 0));
  if (indices.rank == 1) by_row.row_stride = 0;
  call.launch(kGatherColumnsKernels, GatherColumnsParams{size_of(x.dtype), x.size(0), out.size(1),
                                                         x.size(1), Rows(out), Rows(x), by_row});
}

}  // namespace opforge
