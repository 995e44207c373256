// Logit bias, and the repetition, presence and frequency penalties, with a vector across tokens.
#include "arch/cpu/parallel.h"
#include "core/dispatch.h"
#include "ops/sampling/params.h"

namespace opforge::OPFORGE_ISA {

void penalties_cpu(const PenaltyParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_spans(launch, p.num_rows, p.vocabulary, [&](int64_t row, int64_t begin, int64_t end) {
      const T* logits = p.logits.row<T>(row);
      T* out = p.out.row<T>(row);
      const int64_t slot = p.slots(row);
      if (slot < 0)
        return transform(out, begin, end, [&](int64_t i, auto n) { return load(logits + i, n); });
      float* counts = p.counts.row<float>(slot);
      const float* bias = p.bias.data ? p.bias.row<float>(slot) : nullptr;
      const int64_t new_token = p.new_tokens.present ? p.new_tokens(row) : -1;
      if (new_token >= begin && new_token < end) counts[new_token] = p.counted(counts[new_token]);
      transform(out, begin, end, [&](int64_t i, auto n) {
        const Vec biased = load(logits + i, n) + (bias ? load(bias + i, n) : Vec{});
        return p.penalize(row, biased, load(counts + i, n));
      });
    });
  });
}

}  // namespace opforge::OPFORGE_ISA
