#include <cfloat>

#include "core/call.h"
#include "opforge/sampling.h"
#include "ops/sampling/params.h"

namespace opforge {
namespace {

constexpr Kernel<SampleParams> kKernels[] = {OPFORGE_PORTABLE(sample)};

/// `range` says in words that the values lie from 0 to `most`.
RowFloats check_option(Call& call, const char* name, const PerRow<float>& option, int64_t num_rows,
                       float most, const char* range) {
  const auto check = [&](float value) {
    call.require(value >= 0 && value <= most, name, " must be ", range, ", got ", value);
  };
  if (!option.values) {
    check(option.value);
    return {option.value, nullptr, 0};
  }
  call.input(name, option.values).dtype(DType::float32).shape({num_rows});
  for (const int64_t bits : call.visible_indices(*option.values))
    check(bit_cast<float>(static_cast<int32_t>(bits)));
  return {0, static_cast<const float*>(option.values->data), option.values->stride(0)};
}

}  // namespace

void sample(const Context& ctx, const Tensor& out, const Tensor& logits, const Tensor& seeds,
            const OptionalTensor& steps, const SamplingOptions& options) {
  Call call(ctx, "sample");
  call.input("logits", logits).floating().rank(2).rows();
  const int64_t num_rows = logits.size(0);
  call.require(logits.size(1) >= 1 && logits.size(1) < kMaxLength, "logits must have from 1 to ",
               kMaxLength - 1, " columns, got ", logits.size(1));
  call.input("seeds", seeds).index().shape({num_rows});
  call.input("steps", steps).index().shape({num_rows});
  call.input("top_k", options.top_k.values).index().shape({num_rows});
  call.output("out", out).dtype(DType::int64).shape({num_rows}).rows();

  const auto vocabulary = static_cast<int>(logits.size(1));
  SampleParams p{logits.dtype,
                 num_rows,
                 vocabulary,
                 ceil_div(vocabulary, kSegment),
                 static_cast<int64_t*>(out.data),
                 Rows(logits),
                 Indices(seeds),
                 Indices(steps),
                 check_option(call, "temperature", options.temperature, num_rows, FLT_MAX,
                              "finite and not negative"),
                 check_option(call, "top_p", options.top_p, num_rows, 1, "from 0 to 1"),
                 check_option(call, "min_p", options.min_p, num_rows, 1, "from 0 to 1"),
                 options.top_k.value,
                 Indices(options.top_k.values),
                 nullptr};
  call.run([&](Arena& arena) {
    if (call.device().tier != Tier::cpu)
      p.segments = arena.take<Segment>(num_rows * p.num_segments);
    return [p](const Launch& launch) { launch_best(kKernels, p, launch); };
  });
}

}  // namespace opforge
