#include "opforge/reduce.h"

#include <algorithm>

#include "core/call.h"
#include "ops/reduce/params.h"

namespace opforge {
namespace {

constexpr Kernel<ReduceParams> kReduceKernels[] = {OPFORGE_PORTABLE(reduce)};
constexpr Kernel<SoftmaxParams> kSoftmaxKernels[] = {OPFORGE_PORTABLE(softmax)};

/// Of a GPU's segments, measured on an H100: enough to fill it, short enough to balance, and few
/// enough to merge.
constexpr struct {
  int whole_rows_per_sm = 8, ctas_per_sm = 2;
  int shortest = 2048, longest = 32768, most_per_row = 4096;
} kTuning;

Segments whole_rows(const Tensor& x) { return {count_rows(x), x.size(-1), 1, x.size(-1)}; }

Segments plan_segments(const Tensor& x, const DeviceInfo& device) {
  const int64_t width = x.size(-1);
  const int64_t sms = device.num_units;
  int64_t length = kFixedSegment;
  if (width <= length) return whole_rows(x);
  if (device.tier != Tier::cpu && !device.batch_invariant) {
    if (count_rows(x) >= kTuning.whole_rows_per_sm * sms) return whole_rows(x);
    length = std::clamp<int64_t>(x.numel() / (kTuning.ctas_per_sm * sms), kTuning.shortest,
                                 kTuning.longest);
    length = round_up(std::max(length, width / kTuning.most_per_row), kTuning.shortest);
  }
  return {count_rows(x), width, ceil_div(width, length), length};
}

void reduce(const Context& ctx, const char* op, bool is_max, const Tensor& out, const Tensor& x) {
  Call call(ctx, op);
  call.input("x", x).floating().rows();
  call.output("out", out).dtype(x.dtype).shape(shape_of(x, 1)).unit_stride();
  const auto pass = [=](const Tensor& to, const Tensor& from, Segments segments) {
    return ReduceParams{is_max, from.dtype, to.dtype, segments, Rows(to, 0), Rows(from)};
  };
  const Segments segments = plan_segments(x, call.device());
  if (segments.per_row == 1) return call.launch(kReduceKernels, pass(out, x, segments));
  call.run([&](Arena& arena) {
    const Tensor partials =
        arena.take_tensor(DType::float32, {segments.num_rows, segments.per_row});
    return [&, partials](const Launch& launch) {
      launch_best(kReduceKernels, pass(partials, x, segments), launch);
      launch_best(kReduceKernels, pass(out, partials, whole_rows(partials)), launch);
    };
  });
}

}  // namespace

void reduce_sum(const Context& ctx, const Tensor& out, const Tensor& x) {
  reduce(ctx, "reduce_sum", /*is_max=*/false, out, x);
}

void reduce_max(const Context& ctx, const Tensor& out, const Tensor& x) {
  reduce(ctx, "reduce_max", /*is_max=*/true, out, x);
}

void softmax(const Context& ctx, const Tensor& out, const Tensor& x) {
  using Pass = SoftmaxParams::Pass;
  Call call(ctx, "softmax");
  call.input("x", x).floating().rows();
  call.output("out", out).like(x).rows().may_alias(x);
  const Segments segments = plan_segments(x, call.device());
  const auto pass = [&](Pass which, OnlineSoftmax* states) {
    return SoftmaxParams{which, x.dtype, segments, Rows(out), Rows(x), states};
  };
  if (segments.per_row == 1) return call.launch(kSoftmaxKernels, pass(Pass::whole, nullptr));
  call.run([&](Arena& arena) {
    return [&, states = arena.take<OnlineSoftmax>(segments.count())](const Launch& launch) {
      launch_best(kSoftmaxKernels, pass(Pass::measure, states), launch);
      launch_best(kSoftmaxKernels, pass(Pass::write, states), launch);
    };
  });
}

}  // namespace opforge
