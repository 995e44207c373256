#include "ops/gdn/parts.h"

namespace opforge {

ConvParams conv_params(const Tensor& out, const Tensor& x, const Tensor& weight,
                       const Tensor& state, const Batch& batch, const OptionalTensor& bias,
                       bool activates) {
  return {x.dtype,
          batch,
          x.size(1),
          static_cast<int>(weight.size(1)),
          activates,
          Rows(out),
          Rows(x),
          Coefficients(weight),
          Coefficients(bias),
          state.data,
          state.stride(0),
          state.stride(1),
          state.stride(2),
          state.stride(2) == 1 ? vector_of(state) : 0,
          Divisor(state.size(1))};
}

void causal_conv1d(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& weight,
                   const Tensor& state, const Sequences& sequences, const OptionalTensor& bias,
                   std::optional<Activation> activation) {
  Call call(ctx, "causal_conv1d");
  call.input("x", x).floating().rank(2).rows();
  const int64_t channels = x.size(1);
  call.input("weight", weight).coefficients_for(x).shape({channels, Argument::kAny}).rows();
  const int64_t taps = weight.size(1);
  call.require(taps >= 2 && taps <= kMaxTaps, "weight must have a width from 2 to ", kMaxTaps,
               ", got ", taps);
  call.input("bias", bias).coefficients_for(x).shape({channels}).rows();
  call.require(!activation || activation == Activation::silu,
               "activation must be silu or none, got ",
               activation == Activation::clamped_swiglu ? "clamped_swiglu" : "a form of gelu");
  call.output("state", state).dtype(x.dtype).shape({Argument::kAny, taps - 1, channels});
  call.output("out", out).like(x).rows();
  const Batch batch = check_batch(call, sequences, x.size(0), state.size(0));
  call.launch(kConvKernels,
              conv_params(out, x, weight, state, batch, bias, activation.has_value()));
}

}  // namespace opforge
