#include "opforge/gemm.h"

#include "core/call.h"
#include "ops/elementwise/movement.h"
#include "ops/gemm/pad/pad.h"
#include "ops/gemm/plan.h"

namespace opforge {
namespace {

constexpr Kernel<ZeroUnreachedParams> kZeroKernels[] = {OPFORGE_PORTABLE(zero_unreached)};

/// A tensor as it is, or a contiguous stand-in in the workspace where kernels cannot address it.
struct Staged {
  Tensor original, usable;

  Staged(const Tensor& tensor, bool fits, Arena& arena)
      : original(tensor),
        usable(fits ? tensor : arena.take_tensor(tensor.dtype, shape_of(tensor))) {}

  void copy_in(const Launch& launch) const {
    if (usable.data != original.data) launch_copy(launch, usable, original);
  }
  void copy_out(const Launch& launch) const {
    if (usable.data != original.data) launch_copy(launch, original, usable);
  }
};

void check_counts(const Call& call, const Tensor& tokens_per_expert,
                  const OptionalTensor& dst_to_src, int64_t num_rows) {
  int64_t total = 0;
  for (const int64_t count : call.visible_indices(tokens_per_expert)) {
    call.require(count >= 0, "tokens_per_expert must not be negative, got ", count);
    call.require(count <= num_rows - total, "tokens_per_expert must add up to at most the ",
                 num_rows, " rows of x, got ", total, " and then ", count);
    total += count;
  }
  if (!dst_to_src) return;
  const std::vector<int64_t> rows = call.visible_indices(slice(*dst_to_src, 0, 0, total));
  call.require_below("dst_to_src", rows, num_rows);
  call.require_distinct("dst_to_src", rows);
}

}  // namespace

void linear(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& weight,
            const OptionalTensor& bias) {
  Call call(ctx, "linear");
  call.input("x", x).floating().rows();
  check_weight(call, "weight", "scale", weight, x, {Argument::kAny, x.size(-1)});
  call.input("bias", bias).coefficients_for(x).shape({weight.size(0)}).rows();
  std::vector<int64_t> shape = shape_of(x);
  shape.back() = weight.size(0);
  Argument& checked = call.output("out", out).shape(shape).rows();
  x.dtype == DType::float32 ? checked.dtype(x.dtype) : checked.dtype({x.dtype, DType::float32});
  require_gemm_sizes(call, count_rows(x), weight);

  call.run([&](Arena& arena) {
    const Staged rows(x, as_matrix(x).has_value(), arena);
    const Staged result(out, as_matrix(out).has_value(), arena);
    GemmParams p = gemm_params(*as_matrix(result.usable), *as_matrix(rows.usable), weight);
    p.bias = Coefficients(bias);
    const PaddedOperands padded(p, call, arena);
    return [=, plan = GemmPlan(p, call.device(), arena)](const Launch& launch) {
      rows.copy_in(launch);
      plan.run(padded.copy(launch));
      result.copy_out(launch);
    };
  });
}

void batched_gemm(const Context& ctx, const Tensor& out, const Tensor& a, const Tensor& b) {
  Call call(ctx, "batched_gemm");
  call.input("a", a).floating().rank(3).rows();
  call.input("b", b).dtype(a.dtype).shape({a.size(0), a.size(2), Argument::kAny});
  call.output("out", out).dtype(a.dtype).shape({a.size(0), a.size(1), b.size(2)}).rows();
  require_gemm_sizes(call, a.size(0) * a.size(1), b);

  call.run([&](Arena& arena) {
    GemmParams p = gemm_params(out, a, b);
    p.transposed = true;
    const bool as_it_is = b.stride(2) == 1 && takes_transposed_weights(p, call.device());
    const Staged weight(transpose(b, 1, 2), as_it_is || b.stride(1) == 1 || b.size(1) <= 1, arena);
    if (!as_it_is) p = gemm_params(out, a, weight.usable);
    p.has_weights = false;
    const PaddedOperands padded(p, call, arena);
    return [=, plan = GemmPlan(p, call.device(), arena)](const Launch& launch) {
      weight.copy_in(launch);
      plan.run(padded.copy(launch));
    };
  });
}

void group_gemm(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& weight,
                const Tensor& tokens_per_expert, const OptionalTensor& dst_to_src) {
  Call call(ctx, "group_gemm");
  call.input("x", x).floating().rank(2).rows();
  check_weight(call, "weight", "scale", weight, x, {Argument::kAny, Argument::kAny, x.size(1)});
  call.require(weight.size(0) > 0 && weight.size(0) < kMaxGemmSize,
               "weight must have at least one expert, got shape ", Shape(weight));
  call.input("tokens_per_expert", tokens_per_expert).index().shape({weight.size(0)});
  call.input("dst_to_src", dst_to_src).index().shape({x.size(0)});
  call.output("out", out).dtype(x.dtype).shape({x.size(0), weight.size(1)}).rows();
  require_gemm_sizes(call, x.size(0), weight);
  check_counts(call, tokens_per_expert, dst_to_src, x.size(0));

  GemmParams p = gemm_params(out, x, weight);
  p.counts = Indices(tokens_per_expert);
  p.scatter = Indices(dst_to_src);
  call.run([&](Arena& arena) {
    const GemmPlan plan(p, call.device(), arena);
    return [=, reached = arena.take<uint8_t>(p.num_rows)](const Launch& launch) {
      plan.run(launch);
      launch_best(kZeroKernels, ZeroUnreachedParams{plan.params(), reached}, launch);
    };
  });
}

}  // namespace opforge
