#include "ops/sampling/ngram.h"

#include "core/call.h"
#include "opforge/sampling.h"

namespace opforge {

void ngram_drafts(const Context& ctx, const Tensor& out, const Tensor& history,
                  const Tensor& lengths, int64_t count, const OptionalTensor& slots,
                  int64_t longest) {
  static constexpr Kernel<NgramParams> kKernels[] = {OPFORGE_PORTABLE(ngram)};
  Call call(ctx, "ngram_drafts");
  call.input("history", history).index().rank(2);
  call.input("lengths", lengths).index().rank(1);
  const int64_t num_rows = lengths.size(0), num_slots = history.size(0), width = history.size(1);
  call.input("slots", slots).index().shape({num_rows});
  call.require(width < kMaxLength, "history must have fewer than ", kMaxLength, " columns, got ",
               width);
  call.require(slots || num_rows <= num_slots, "history must have a row for each of the ", num_rows,
               " lengths, got ", num_slots);
  call.require(count >= 0, "count must not be negative, got ", count);
  call.require(longest >= 1 && longest <= kLongestNgram, "longest must be from 1 to ",
               kLongestNgram, ", got ", longest);
  call.output("out", out).dtype(DType::int64).shape({num_rows, count}).rows();
  call.require_below("lengths", call.visible_indices(lengths), width + 1);
  if (slots) call.require_below("slots", call.visible_indices(*slots), num_slots);
  call.launch(kKernels, NgramParams{num_rows, num_slots, width, count, static_cast<int>(longest),
                                    Rows(out), Indices(history), Indices(lengths), Indices(slots)});
}

}  // namespace opforge
