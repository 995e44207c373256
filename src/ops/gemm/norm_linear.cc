#include <algorithm>

#include "core/call.h"
#include "opforge/gemm.h"
#include "opforge/norm.h"
#include "ops/gemm/gemv/tuning.h"
#include "ops/gemm/pad/pad.h"
#include "ops/gemm/plan.h"
#include "ops/gemm/problem.h"
#include "ops/norm/params.h"

namespace opforge {
namespace {

constexpr Kernel<NormLinearParams> kKernel{"norm_linear_sm80", OPFORGE_SM80(norm_linear_sm80)};
constexpr Kernel<NormLinearParams> kOrderedKernel{"norm_linear_ordered_sm90",
                                                  OPFORGE_SM90(norm_linear_ordered_sm90)};

bool suits_one_launch(const NormLinearParams& p, const DeviceInfo& device) {
  return device.tier >= kKernel.tier && suits_tensor_cores(p) && p.n > 0 &&
         in_range(p.num_rows - 1, NormLinearParams::kMostTokens) && !p.norm_weight.is_float &&
         p.k <= NormLinearParams::widest(p.num_rows) &&
         std::min({p.residual.vector, p.normed.vector, p.sum.vector, p.norm_weight.vector}) >= 8;
}

/// Of the checked arguments of `whole`.
void multiply(const Context& ctx, const Tensor& out, const GemmParams& whole, const Tensor& x) {
  Call call(ctx, "linear");
  call.output("out", out);
  call.run([&](Arena& arena) {
    GemmParams p = whole;
    p.x = Matrices(x);
    const PaddedOperands padded(p, call, arena);
    return [padded, plan = GemmPlan(p, call.device(), arena)](const Launch& launch) {
      plan.run(padded.copy(launch));
    };
  });
}

/// Where the GEMM wants its tokens in e4m3, the norm writes those too.
void norm_and_multiply(const Call& call, NormParams norm, GemmParams p, const Tensor& normed) {
  p.x = Matrices(normed);
  p.fp8_adds_no_launch = true;
  call.run([&](Arena& arena) {
    GemmPlan plan(p, call.device(), arena);
    if (const auto quantize = plan.hand_over_quantising())
      norm.quantized = quantize->out, norm.scales = quantize->scale;
    return [norm, plan](const Launch& launch) {
      launch_best(kNormKernels, norm, launch);
      plan.run(launch);
    };
  });
}

void run(const char* op, const Context& ctx, const Tensor& out, const Tensor& normed,
         const Tensor& sum, const Tensor& x, const OptionalTensor& residual,
         const Tensor& norm_weight, const Weight& weight, const OptionalTensor& bias,
         std::optional<Activation> activation, float eps, float weight_offset) {
  Call call(ctx, op);
  call.input("x", x).floating().rank(2).rows();
  call.input("residual", residual).like(x).rows();
  call.input("norm_weight", norm_weight).coefficients_for(x).shape({x.size(1)}).rows();
  check_weight(call, "weight", "scale", weight, x, {Argument::kAny, x.size(1)});
  call.input("bias", bias).coefficients_for(x).shape({weight.size(0)}).rows();
  call.require(eps >= 0, "eps must be zero or more, got ", eps);
  const int halves = activation ? 2 : 1;
  call.require(weight.size(0) % halves == 0, "weight must have an even number of rows, got shape ",
               Shape(weight));
  Argument& product = call.output("out", out).shape({x.size(0), weight.size(0) / halves}).rows();
  activation || x.dtype == DType::float32 ? product.dtype(x.dtype)
                                          : product.dtype({x.dtype, DType::float32});
  call.output("normed", normed).like(x).rows();
  call.output("sum", sum).like(x).rows();
  require_gemm_sizes(call, x.size(0), weight);

  NormLinearParams p{gemm_params(out, x, weight),
                     residual ? Matrices(*residual) : Matrices(),
                     Matrices(normed),
                     Matrices(sum),
                     Coefficients(norm_weight),
                     eps,
                     weight_offset};
  p.bias = Coefficients(bias);
  p.gated = activation.has_value();
  p.activation = activation.value_or(p.activation);
  const DeviceInfo& device = call.device();
  const bool keeps_order = device.batch_invariant && keeps_gemms_order(p, device);
  const Shortcut fused{"fused", suits_one_launch(p, device), prefers_fused_norm(p, device),
                       keeps_order};
  if (takes_shortcut(Choice::norm_linear, fused, "unfused"))
    return call.launch([&](const Launch& launch) {
      launch_kernel(keeps_order ? kOrderedKernel : kKernel, p, launch);
    });
  const NormParams norm{NormKind::residual, x.dtype,   x.size(0),     x.size(1),
                        Rows(normed),       Rows(x),   p.norm_weight, eps,
                        weight_offset,      Rows(sum), Rows(residual)};
  if (device.tier == Tier::sm90 && p.weight.quantizes_activations && suits_tensor_cores(p) &&
      p.n > 0 && can_quantize(norm))
    return norm_and_multiply(call, norm, p, normed);
  call.compose([&](const Context& inner, Arena&) {
    residual_rms_norm(inner, normed, sum, x, residual, norm_weight, eps, {}, weight_offset);
    multiply(inner, out, p, normed);
  });
}

}  // namespace

void norm_linear(const Context& ctx, const Tensor& out, const Tensor& normed, const Tensor& sum,
                 const Tensor& x, const OptionalTensor& residual, const Tensor& norm_weight,
                 const Weight& weight, const OptionalTensor& bias, float eps, float weight_offset) {
  run("norm_linear", ctx, out, normed, sum, x, residual, norm_weight, weight, bias, {}, eps,
      weight_offset);
}

void norm_gated_linear(const Context& ctx, const Tensor& out, const Tensor& normed,
                       const Tensor& sum, const Tensor& x, const OptionalTensor& residual,
                       const Tensor& norm_weight, const Weight& weight, Activation activation,
                       float eps, float weight_offset) {
  run("norm_gated_linear", ctx, out, normed, sum, x, residual, norm_weight, weight, {}, activation,
      eps, weight_offset);
}

}  // namespace opforge
