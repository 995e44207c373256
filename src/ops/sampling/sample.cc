#include <cfloat>

#include "core/call.h"
#include "opforge/sampling.h"
#include "ops/sampling/params.h"

namespace opforge {
namespace {

constexpr Kernel<SampleParams> kKernels[] = {OPFORGE_PORTABLE(sample)};
constexpr Kernel<LogprobsParams> kLogprobsKernels[] = {OPFORGE_PORTABLE(logprobs)};
constexpr Kernel<PenaltyParams> kPenaltyKernels[] = {OPFORGE_PORTABLE(penalties)};

/// `range` says in words that the values lie from `low` to `high`.
RowFloats check_option(Call& call, const char* name, const PerRow<float>& option, int64_t num_rows,
                       float low, float high, const char* range) {
  const auto check = [&](float value) {
    call.require(value >= low && value <= high, name, " must be ", range, ", got ", value);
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

/// Returns the size of the vocabulary.
int check_logits(Call& call, const Tensor& logits) {
  call.input("logits", logits).floating().rank(2).rows();
  call.require(logits.size(1) >= 1 && logits.size(1) < kMaxLength, "logits must have from 1 to ",
               kMaxLength - 1, " columns, got ", logits.size(1));
  return static_cast<int>(logits.size(1));
}

}  // namespace

void sample(const Context& ctx, const Tensor& out, const Tensor& logits, const Tensor& seeds,
            const OptionalTensor& steps, const SamplingOptions& options) {
  Call call(ctx, "sample");
  const int vocabulary = check_logits(call, logits);
  const int64_t num_rows = logits.size(0);
  call.input("seeds", seeds).index().shape({num_rows});
  call.input("steps", steps).index().shape({num_rows});
  call.input("top_k", options.top_k.values).index().shape({num_rows});
  call.output("out", out).dtype(DType::int64).shape({num_rows}).rows();

  SampleParams p{logits.dtype,
                 num_rows,
                 vocabulary,
                 ceil_div(vocabulary, kSegment),
                 static_cast<int64_t*>(out.data),
                 Rows(logits),
                 Indices(seeds),
                 Indices(steps),
                 check_option(call, "temperature", options.temperature, num_rows, 0, FLT_MAX,
                              "finite and not negative"),
                 check_option(call, "top_p", options.top_p, num_rows, 0, 1, "from 0 to 1"),
                 check_option(call, "min_p", options.min_p, num_rows, 0, 1, "from 0 to 1"),
                 options.top_k.value,
                 Indices(options.top_k.values),
                 nullptr};
  call.run([&](Arena& arena) {
    if (call.device().tier != Tier::cpu)
      p.segments = arena.take<Segment>(num_rows * p.num_segments);
    return [p](const Launch& launch) { launch_best(kKernels, p, launch); };
  });
}

void token_logprobs(const Context& ctx, const Tensor& logprobs, const Tensor& top_ids,
                    const Tensor& top_logprobs, const Tensor& logits, const Tensor& token_ids,
                    int64_t top) {
  Call call(ctx, "token_logprobs");
  const int vocabulary = check_logits(call, logits);
  const int64_t num_rows = logits.size(0);
  call.require(top >= 0 && top <= vocabulary, "top must be from 0 to ", vocabulary, ", got ", top);
  call.input("token_ids", token_ids).index().shape({num_rows});
  call.output("logprobs", logprobs).dtype(DType::float32).shape({num_rows}).rows();
  call.output("top_ids", top_ids).dtype(DType::int64).shape({num_rows, top}).rows();
  call.output("top_logprobs", top_logprobs).dtype(DType::float32).shape({num_rows, top}).rows();
  call.require_below("token_ids", call.visible_indices(token_ids), vocabulary);

  LogprobsParams p{logits.dtype,
                   num_rows,
                   vocabulary,
                   ceil_div(vocabulary, LogprobsParams::kRun),
                   static_cast<int>(top),
                   static_cast<float*>(logprobs.data),
                   Rows(top_ids),
                   Rows(top_logprobs),
                   Rows(logits),
                   Indices(token_ids),
                   nullptr};
  call.run([&](Arena& arena) {
    p.runs = arena.take<LogprobsParams::Run>(num_rows * p.num_runs);
    return [p](const Launch& launch) { launch_best(kLogprobsKernels, p, launch); };
  });
}

void apply_penalties(const Context& ctx, const Tensor& out, const Tensor& logits,
                     const Tensor& counts, const Tensor& slots, const OptionalTensor& new_tokens,
                     const Penalties& penalties) {
  Call call(ctx, "apply_penalties");
  const int vocabulary = check_logits(call, logits);
  const int64_t num_rows = logits.size(0);
  call.output("counts", counts).dtype(DType::float32).shape({Argument::kAny, vocabulary}).rows();
  call.input("bias", penalties.bias).like(counts).rows();
  call.input("slots", slots).index().shape({num_rows});
  call.input("new_tokens", new_tokens).index().shape({num_rows});
  call.output("out", out).like(logits).rows().may_alias(logits);
  const std::vector<int64_t> visible = call.visible_indices(slots);
  call.require_below("slots", visible, counts.size(0));
  call.require_distinct("slots", visible);
  if (new_tokens) call.require_below("new_tokens", call.visible_indices(*new_tokens), vocabulary);

  call.launch(
      kPenaltyKernels,
      PenaltyParams{
          logits.dtype, num_rows, vocabulary, counts.size(0), Rows(out), Rows(logits), Rows(counts),
          Rows(penalties.bias), Indices(slots), Indices(new_tokens),
          check_option(call, "repetition", penalties.repetition, num_rows, FLT_MIN, FLT_MAX,
                       "positive and finite"),
          check_option(call, "presence", penalties.presence, num_rows, -FLT_MAX, FLT_MAX, "finite"),
          check_option(call, "frequency", penalties.frequency, num_rows, -FLT_MAX, FLT_MAX,
                       "finite")});
}

}  // namespace opforge
