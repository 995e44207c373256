#include "ops/gdn/batch.h"

#include "core/call.h"

namespace opforge {

Batch check_batch(Call& call, const Sequences& sequences, int64_t num_tokens, int64_t num_slots,
                  const OptionalTensor& seq_lens) {
  const auto& [cu_seqlens, slots, has_state] = sequences;
  call.input("cu_seqlens", cu_seqlens).index().rank(1);
  Argument& lengths = call.input("seq_lens", seq_lens).index().rank(1);
  const int64_t num_seqs = cu_seqlens ? cu_seqlens->size(0) - 1
                           : seq_lens ? seq_lens->size(0)
                                      : num_tokens;
  call.require(num_seqs >= 0, "cu_seqlens must have an element, got none");
  lengths.shape({num_seqs});
  call.require(!seq_lens || !has_state, "has_state must not be given with seq_lens");
  const int64_t run_length = cu_seqlens || num_seqs == 0 ? 1 : num_tokens / num_seqs;
  call.require(cu_seqlens || run_length * num_seqs == num_tokens, "the ", num_seqs,
               " sequences of seq_lens must share the tokens equally, got ", num_tokens);
  call.require(greatest(num_tokens, num_seqs) < kMaxLength, "the batch must have fewer than ",
               kMaxLength, " tokens and sequences, got ", num_tokens, " and ", num_seqs);
  call.input("slots", slots).index().shape({num_seqs});
  call.input("has_state", has_state)
      .dtype({DType::boolean, DType::int32, DType::int64})
      .shape({num_seqs});

  if (cu_seqlens) call.require_offsets("cu_seqlens", *cu_seqlens, num_tokens);
  if (slots) {
    const std::vector<int64_t> chosen = call.visible_indices(*slots);
    call.require_below("slots", chosen, num_slots);
    call.require_distinct("slots", chosen);
  } else {
    call.require(num_slots >= num_seqs, "state must have a slot for each of the ", num_seqs,
                 " sequences, got ", num_slots);
  }
  return {static_cast<int>(num_tokens),
          static_cast<int>(num_seqs),
          num_slots,
          Indices(cu_seqlens),
          Indices(slots),
          Indices(has_state),
          has_state && has_state->dtype == DType::boolean,
          Indices(seq_lens),
          static_cast<int>(run_length)};
}

}  // namespace opforge
