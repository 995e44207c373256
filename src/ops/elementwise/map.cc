#include "core/call.h"
#include "ops/elementwise/params.h"

namespace opforge {
namespace {

constexpr Kernel<MapParams> kKernels[] = {OPFORGE_PORTABLE(map)};

void run_map(const Call& call, MapParams p, const Tensor& out, const Tensor& a,
             const OptionalTensor& b) {
  // Tensors without gaps are one long row, whatever their width.
  const bool flat = is_contiguous(out) && is_contiguous(a) && (!b || is_contiguous(*b));
  const auto rows_of = [&](const Tensor& t) {
    return Rows(flat ? Tensor{t.data, t.dtype, t.device, 1, {t.numel()}, {1}} : t);
  };
  p.dtype = out.dtype;
  p.num_rows = flat ? 1 : count_rows(out);
  p.width = flat ? out.numel() : out.size(-1);
  p.out = rows_of(out);
  p.a = rows_of(a);
  if (b) p.b = rows_of(*b);
  call.launch(kKernels, p);
}

void run_gated(const Context& ctx, const char* op, const Tensor& out, const Tensor& x,
               Activation activation) {
  Call call(ctx, op);
  call.input("x", x).floating().rows();
  call.require(x.size(-1) % 2 == 0, "x must have an even last dimension, got shape ", Shape(x));
  const int64_t width = x.size(-1) / 2;
  const Tensor gate = slice(x, -1, 0, width);
  call.output("out", out).like(gate).rows();
  run_map(call, {MapParams::Kind::act_and_mul, 0, activation}, out, gate,
          slice(x, -1, width, width));
}

}  // namespace

void vector_add(const Context& ctx, const Tensor& out, const Tensor& a, const Tensor& b) {
  Call call(ctx, "vector_add");
  call.input("a", a).floating().unit_stride();
  call.input("b", b).like(a).unit_stride();
  call.output("out", out).like(a).unit_stride().may_alias(a).may_alias(b);
  run_map(call, {MapParams::Kind::add}, out, a, b);
}

void relu(const Context& ctx, const Tensor& out, const Tensor& x, float negative_slope) {
  Call call(ctx, "relu");
  call.input("x", x).floating().unit_stride();
  call.output("out", out).like(x).unit_stride().may_alias(x);
  run_map(call, {MapParams::Kind::relu, negative_slope}, out, x, {});
}

void scale(const Context& ctx, const Tensor& out, const Tensor& x, float factor,
           std::optional<float> softcap) {
  Call call(ctx, "scale");
  call.input("x", x).floating().unit_stride();
  call.require(!softcap || (*softcap > 0 && *softcap < kInfinity),
               "softcap must be positive and finite, got ", softcap.value_or(0));
  call.output("out", out).like(x).unit_stride().may_alias(x);
  run_map(call, {MapParams::Kind::scale, factor, {}, softcap.value_or(0)}, out, x, {});
}

void sigmoid_gate(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& gate) {
  Call call(ctx, "sigmoid_gate");
  call.input("x", x).floating().unit_stride();
  call.input("gate", gate).like(x).unit_stride();
  call.output("out", out).like(x).unit_stride().may_alias(x).may_alias(gate);
  run_map(call, {MapParams::Kind::sigmoid_gate}, out, x, gate);
}

void act_and_mul(const Context& ctx, const Tensor& out, const Tensor& x, Activation activation) {
  run_gated(ctx, "act_and_mul", out, x, activation);
}

void silu_and_mul(const Context& ctx, const Tensor& out, const Tensor& x) {
  run_gated(ctx, "silu_and_mul", out, x, Activation::silu);
}

void gelu_and_mul(const Context& ctx, const Tensor& out, const Tensor& x) {
  run_gated(ctx, "gelu_and_mul", out, x, Activation::gelu);
}

void gelu_tanh_and_mul(const Context& ctx, const Tensor& out, const Tensor& x) {
  run_gated(ctx, "gelu_tanh_and_mul", out, x, Activation::gelu_tanh);
}

}  // namespace opforge
