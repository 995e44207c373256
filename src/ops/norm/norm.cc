#include "opforge/norm.h"

#include "core/call.h"
#include "ops/norm/params.h"

namespace opforge {
namespace {

/// Checks what all norms have beside `out` and `x`.
NormParams norm_params(Call& call, NormKind kind, const Tensor& out, const Tensor& x,
                       const Tensor& weight, float eps, float weight_offset) {
  call.input("weight", weight).coefficients_for(x).shape({x.size(-1)}).rows();
  call.require(eps >= 0, "eps must be zero or more, got ", eps);
  return {kind, x.dtype,      count_rows(x), x.size(-1), Rows(out), Rows(x), Coefficients(weight),
          eps,  weight_offset};
}

}  // namespace

void rms_norm(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& weight,
              float eps, float weight_offset) {
  Call call(ctx, "rms_norm");
  call.input("x", x).floating().rows();
  call.output("out", out).like(x).rows().may_alias(x);
  call.launch(kNormKernels, norm_params(call, NormKind::plain, out, x, weight, eps, weight_offset));
}

void fused_add_rms_norm(const Context& ctx, const Tensor& x, const Tensor& residual,
                        const Tensor& weight, float eps, float weight_offset) {
  Call call(ctx, "fused_add_rms_norm");
  call.output("x", x).floating().rows();
  call.output("residual", residual).like(x).rows();
  NormParams p = norm_params(call, NormKind::residual, x, x, weight, eps, weight_offset);
  p.residual_out = p.other = Rows(residual);
  call.launch(kNormKernels, p);
}

void residual_rms_norm(const Context& ctx, const Tensor& out, const Tensor& residual_out,
                       const Tensor& x, const OptionalTensor& residual, const Tensor& weight,
                       float eps, const OptionalTensor& bias, float weight_offset) {
  Call call(ctx, "residual_rms_norm");
  call.input("x", x).floating().rows();
  call.input("residual", residual).like(x).rows();
  call.input("bias", bias).coefficients_for(x).shape({x.size(-1)}).rows();
  call.output("out", out).like(x).rows().may_alias(x).may_alias(residual);
  call.output("residual_out", residual_out).like(x).rows().may_alias(x).may_alias(residual);
  NormParams p = norm_params(call, NormKind::residual, out, x, weight, eps, weight_offset);
  p.residual_out = Rows(residual_out);
  p.other = Rows(residual);
  p.bias = Coefficients(bias);
  call.launch(kNormKernels, p);
}

void rms_norm_add(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& residual,
                  const Tensor& weight, float eps, float weight_offset,
                  const OptionalTensor& factor) {
  Call call(ctx, "rms_norm_add");
  call.input("x", x).floating().rows();
  call.input("residual", residual).like(x).rows();
  call.input("factor", factor).coefficients_for(x).shape({1});
  call.output("out", out).like(x).rows().may_alias(x).may_alias(residual);
  NormParams p = norm_params(call, NormKind::adding, out, x, weight, eps, weight_offset);
  p.other = Rows(residual);
  p.factor = Coefficients(factor);
  call.launch(kNormKernels, p);
}

void gated_rms_norm(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& gate,
                    const Tensor& weight, float eps) {
  Call call(ctx, "gated_rms_norm");
  call.input("x", x).floating().rows();
  call.input("gate", gate).like(x).rows();
  call.output("out", out).like(x).rows().may_alias(x).may_alias(gate);
  NormParams p = norm_params(call, NormKind::gated, out, x, weight, eps, 0);
  p.other = Rows(gate);
  call.launch(kNormKernels, p);
}

}  // namespace opforge
