#include "core/call.h"
#include "ops/gdn/params.h"

namespace opforge {
namespace {

constexpr Kernel<GatingParams> kKernels[] = {OPFORGE_PORTABLE(gating)};

}  // namespace

void gdn_gating(const Context& ctx, const Tensor& g, const Tensor& beta, const Tensor& a,
                const Tensor& b, const Tensor& a_log, const Tensor& dt_bias) {
  Call call(ctx, "gdn_gating");
  call.input("a", a).floating().rows();
  call.input("b", b).like(a).rows();
  call.input("a_log", a_log).coefficients_for(a).shape({a.size(-1)}).rows();
  call.input("dt_bias", dt_bias).coefficients_for(a).shape({a.size(-1)}).rows();
  call.output("g", g).dtype(DType::float32).shape(shape_of(a)).rows();
  call.output("beta", beta).like(g).rows();
  call.launch(kKernels, GatingParams{a.dtype, count_rows(a), a.size(-1), Rows(g), Rows(beta),
                                     Rows(a), Rows(b), Coefficients(a_log), Coefficients(dt_bias)});
}

}  // namespace opforge
