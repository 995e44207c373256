#include "opforge/feed_forward.h"

#include "core/call.h"
#include "core/choice.h"
#include "opforge/gemm.h"
#include "opforge/moe.h"
#include "ops/feed_forward/tuning.h"

namespace opforge {
namespace {

using namespace feed_forward;

constexpr int64_t kAny = Argument::kAny;
constexpr Kernel<Params> kKernel{"feed_forward_sm90", OPFORGE_SM90(persistent_sm90)};

struct Arguments {
  const Tensor &out, &sum, &x, &residual;
  const Weight& out_proj;
  const FeedForward& network;
  const InProjection& in_proj;
  float eps, weight_offset;

  int64_t num_tokens() const { return x.size(0); }
  int64_t hidden_size() const { return residual.size(1); }
};

void require_halves(const Call& call, const char* name, const Weight& w13) {
  call.require(w13.size(-2) > 0 && w13.size(-2) % 2 == 0, name,
               " must have an even, positive number of rows, got shape ", Shape(w13));
}

void check_network(Call& call, const FeedForward& network, const Tensor& x, int64_t hidden_size) {
  call.input("norm_weight", network.norm_weight).coefficients_for(x).shape({hidden_size}).rows();
  call.require(network.dense || network.routed, "dense or routed must be given, got neither");
  if (const auto& dense = network.dense) {
    check_weight(call, "dense.w13", "dense.w13.scale", dense->w13, x, {kAny, hidden_size});
    require_halves(call, "dense.w13", dense->w13);
    check_weight(call, "dense.w2", "dense.w2.scale", dense->w2, x,
                 {hidden_size, dense->w13.size(0) / 2});
  }
  if (const auto& routed = network.routed) {
    check_weight(call, "routed.w13", "routed.w13.scale", routed->w13, x, {kAny, kAny, hidden_size});
    require_halves(call, "routed.w13", routed->w13);
    const int64_t experts = routed->w13.size(0);
    check_weight(call, "routed.w2", "routed.w2.scale", routed->w2, x,
                 {experts, hidden_size, routed->w13.size(1) / 2});
    const bool has_gate =
        network.dense && routed->router.rank == 2 && routed->router.size(0) > experts;
    call.input("routed.router", routed->router)
        .dtype(x.dtype)
        .shape({experts + (has_gate ? 1 : 0), hidden_size})
        .rows();
    call.require(routed->top_k >= 1 && routed->top_k <= experts, "routed.top_k must be from 1 to ",
                 experts, ", got ", routed->top_k);
  }
}

void check(Call& call, const Arguments& a) {
  const Tensor& x = a.x;
  call.input("x", x).floating().rank(2).rows();
  call.input("residual", a.residual).dtype(x.dtype).shape({a.num_tokens(), kAny}).rows();
  const int64_t hidden_size = a.hidden_size();
  check_weight(call, "out_proj", "out_proj.scale", a.out_proj, x, {hidden_size, x.size(1)});
  check_network(call, a.network, x, hidden_size);

  const InProjection& in = a.in_proj;
  call.input("in_proj.norm_weight", in.norm_weight).coefficients_for(x).shape({hidden_size}).rows();
  check_weight(call, "in_proj.weight", "in_proj.weight.scale", in.weight, x, {kAny, hidden_size});
  if (in.extra)
    check_weight(call, "in_proj.extra", "in_proj.extra.scale", *in.extra, x, {kAny, hidden_size});
  const int64_t width = in.weight.size(0) + (in.extra ? in.extra->size(0) : 0);
  call.input("in_proj.bias", in.bias).coefficients_for(x).shape({width}).rows();
  call.require(a.eps >= 0, "eps must be zero or more, got ", a.eps);
  call.output("out", a.out).dtype(x.dtype).shape({a.num_tokens(), width}).rows();
  call.output("sum", a.sum).like(a.residual).rows();
}

/// Clears `fits` unless TMA can load the weights in whole atoms, and cp.async their scales.
Matrix matrix_of(const Weight& weight, bool& fits, bool gated = false) {
  constexpr int64_t kLargest = 1 << 20;
  fits &= in_range(weight.size(-2) - 1, kLargest) && in_range(k_of(weight) - 1, kLargest);
  if (!fits) return {};
  Matrix m{Weights(weight), weight.rank == 3 ? static_cast<int>(weight.size(0)) : 1,
           static_cast<int>(weight.size(-2)), static_cast<int>(k_of(weight))};
  m.atoms = m.bytes_of(m.k) / kAtomBytes;
  m.boxes = ceil_div(m.atoms, kBoxAtoms);
  m.units = ceil_div(m.rows, kUnitRows);
  m.gated = gated;
  const bool has_readable_scales =
      m.format == Format::fp8 && (m.has_wide_scales || m.scales.vector >= 2);
  fits &= (m.format == Format::plain || has_readable_scales) && m.is_aligned(m.k) &&
          m.bytes_of(m.k) % kAtomBytes == 0;
  const auto steps = [](int count, int64_t stride) {
    return count == 1 || in_range(stride - 1, int64_t{1} << 38);
  };
  fits &= steps(m.rows, m.rows * m.row_stride) && steps(m.experts, m.group_stride);
  return m;
}

/// All but the exchanges' addresses, if the persistent kernel can run.
std::optional<Params> plan_persistent(const Arguments& a, const DeviceInfo& device) {
  const auto& [norm_weight, dense, routed, activation] = a.network;
  const int64_t top_k = routed ? routed->top_k : 0;
  bool fits = device.tier >= kKernel.tier && a.x.dtype == DType::bfloat16 &&
              a.num_tokens() <= kMostTokens && top_k < 32 && a.num_tokens() * top_k <= kMostSlots &&
              (!routed || routed->w13.size(0) <= DirectParams::kMostLogits) &&
              vector_of(a.x) >= 8 && norm_weight.dtype == a.x.dtype &&
              a.in_proj.norm_weight.dtype == a.x.dtype;

  Params p{};
  Matrix* m = p.matrices;
  m[kOutProj] = matrix_of(a.out_proj, fits);
  if (dense) {
    m[kDenseUp] = matrix_of(dense->w13, fits, true);
    m[kDown] = matrix_of(dense->w2, fits);
  }
  if (routed) {
    m[kRouter] = matrix_of(routed->router, fits);
    m[kRoutedUp] = matrix_of(routed->w13, fits, true);
    m[kRoutedDown] = matrix_of(routed->w2, fits);
  }
  m[kIn] = matrix_of(a.in_proj.weight, fits);
  if (a.in_proj.extra) m[kExtra] = matrix_of(*a.in_proj.extra, fits);
  if (!fits) return {};

  p.num_tokens = static_cast<int>(a.num_tokens());
  p.hidden_size = static_cast<int>(a.hidden_size());
  p.out = Matrices(a.out);
  p.sum = Matrices(a.sum);
  p.residual = Matrices(a.residual);
  p.bias = Coefficients(a.in_proj.bias);
  p.eps = a.eps;
  p.weight_offset = a.weight_offset;
  p.activation = activation;
  p.top_k = static_cast<int>(top_k);
  p.renormalize = routed && routed->renormalize;
  p.norm_weight = static_cast<const BFloat16*>(norm_weight.data);
  p.in_norm_weight = static_cast<const BFloat16*>(a.in_proj.norm_weight.data);
  m[kDown].units = m[kOutProj].units;
  p.inputs[kOutProj] = {static_cast<BFloat16*>(a.x.data), Matrices(a.x).row_stride, m[kOutProj].k};
  p.inputs[kFirstSum].width = p.inputs[kSecondSum].width = width_of_sum(p.hidden_size);
  p.inputs[kLogits] = {nullptr, 0, 2 * m[kRouter].units * kUnitRows, width_of_sum(p.hidden_size)};
  p.inputs[kActivations].width = m[kDown].k + p.top_k * m[kRoutedDown].k;
  return plan_ring(p, device) ? std::optional(p) : std::nullopt;
}

void run_persistent(const Call& call, Params p) {
  call.run([&](Arena& arena) {
    const size_t before = arena.used();
    for (const Role role : {kFirstSum, kLogits, kActivations, kSecondSum}) {
      Input& input = p.inputs[role];
      input.stride = input.width;
      input.data = arena.take<BFloat16>(p.num_tokens * input.stride);
    }
    p.workspace_bytes = static_cast<int>(arena.used() - before);
    return [&p](const Launch& launch) { launch_kernel(kKernel, p, launch); };
  });
}

/// Turns the out-projection's result `y` into the network's. `sum` takes the stream in between.
void run_network(const Context& ctx, Arena& arena, const Arguments& a, const Tensor& y,
                 const Tensor& normed, const Tensor& sum) {
  const auto& [norm_weight, dense, routed, activation] = a.network;
  const auto take_rows = [&](int64_t width) {
    return slice(arena.take_tensor(y.dtype, {a.num_tokens(), round_up(width, 8)}), 1, 0, width);
  };
  if (dense && !routed) {
    const Tensor inner = take_rows(dense->w13.size(0) / 2);
    norm_gated_linear(ctx, inner, normed, sum, y, a.residual, norm_weight, dense->w13, activation,
                      a.eps, a.weight_offset);
    linear(ctx, y, inner, dense->w2);
  } else if (routed) {
    const int64_t experts = routed->w13.size(0);
    const Tensor logits = take_rows(routed->router.size(0));
    norm_linear(ctx, logits, normed, sum, y, a.residual, norm_weight, routed->router, {}, a.eps,
                a.weight_offset);
    MoeOptions options{activation, 0, {}};
    if (dense) {
      const auto gate = logits.size(1) > experts ? slice(logits, 1, experts, 1) : OptionalTensor();
      options.shared = {dense->w13, dense->w2, gate, true};
    }
    routed_moe_ex(ctx, y, normed, routed->w13, routed->w2, slice(logits, 1, 0, experts),
                  routed->top_k, routed->renormalize, options, a.in_proj.weight);
  }
}

void run_unfused(const Context& ctx, Arena& arena, const Arguments& a) {
  const auto take_stream = [&] { return arena.take_tensor(a.x.dtype, shape_of(a.residual)); };
  const Tensor y = take_stream(), normed = take_stream(), sum = take_stream();
  linear(ctx, y, a.x, a.out_proj);
  run_network(ctx, arena, a, y, normed, sum);

  // The extra rows are few, so they take in the norm, and behind them the others can load.
  const InProjection& in = a.in_proj;
  const int64_t rows = in.weight.size(0), begin = in.extra ? rows : 0,
                count = a.out.size(1) - begin;
  const auto bias = [&](int64_t first, int64_t length) {
    return in.bias ? slice(*in.bias, 0, first, length) : OptionalTensor();
  };
  norm_linear(ctx, slice(a.out, 1, begin, count), normed, a.sum, y, sum, in.norm_weight,
              in.extra.value_or(in.weight), bias(begin, count), a.eps, a.weight_offset);
  if (in.extra) linear(ctx, slice(a.out, 1, 0, rows), normed, in.weight, bias(0, rows));
}

}  // namespace

void fused_feed_forward(const Context& ctx, const Tensor& out, const Tensor& sum, const Tensor& x,
                        const Tensor& residual, const Weight& out_proj,
                        const FeedForward& feed_forward, const InProjection& in_proj, float eps,
                        float weight_offset) {
  Call call(ctx, "fused_feed_forward");
  const Arguments a{out, sum, x, residual, out_proj, feed_forward, in_proj, eps, weight_offset};
  check(call, a);
  const std::optional<Params> p = plan_persistent(a, call.device());
  // On an H100 its exchanges cost more than the kernel boundaries that they replace.
  const Shortcut persistent{"persistent", p.has_value(), /*pays=*/false};
  if (takes_shortcut(Choice::feed_forward, persistent, "unfused"))
    return run_persistent(call, p.value());
  call.compose([&](const Context& inner, Arena& arena) { run_unfused(inner, arena, a); });
}

}  // namespace opforge
