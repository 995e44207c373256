// Packed sequences with a state each, as kernels see them.
#pragma once

#include "core/views.h"
#include "opforge/gdn.h"

namespace opforge {

class Call;

/// Consecutive tokens that share a state.
struct Run {
  int begin, length;
  int64_t slot;  ///< Negative for padding, whose results are zeros.
  bool has_state;
  int position;  ///< Of its first token in the sequence, where lengths are given.

  OPFORGE_INLINE int end() const { return begin + length; }
};

/// Every token lies in one run. With cu_seqlens, the first and the last run are the padding around
/// the sequences. Whatever the indices hold, a run stays inside the tensors.
struct Batch {
  int num_tokens, num_seqs;
  int64_t num_slots;
  Indices cu_seqlens, slots;
  Indices has_state;  ///< Of bytes if `has_bools`.
  bool has_bools;
  Indices seq_lens;
  int run_length;  ///< Without cu_seqlens.

  OPFORGE_INLINE int num_runs() const { return num_seqs + (cu_seqlens.present ? 2 : 0); }

  OPFORGE_INLINE Run run(int index) const {
    Run run{index * run_length, run_length, -1, false, 0};
    if (cu_seqlens.present) {
      --index;
      run.begin = index < 0 ? 0 : offset(index);
      run.length = greatest((index < num_seqs ? offset(index + 1) : num_tokens) - run.begin, 0);
      if (!in_range(index, num_seqs)) return run;
    }
    const int64_t slot = slots.present ? slots(index) : index;
    if (seq_lens.present) return ending_at(run.begin, run.length, slot, seq_lens(index));
    const auto* bytes = static_cast<const uint8_t*>(has_state.data);
    const int64_t flag = has_bools           ? bytes[index * has_state.row_stride]
                         : has_state.present ? has_state(index)
                                             : 1;
    run.slot = in_range(slot, num_slots) ? slot : -1;
    run.has_state = flag != 0;
    return run;
  }

  /// Without cu_seqlens, from a sequence's entries in `slots` and `seq_lens`.
  OPFORGE_INLINE Run even_run(int index, int64_t slot, int64_t seq_len) const {
    return ending_at(index * run_length, run_length, slot, seq_len);
  }

  /// The index of the run that holds `token`.
  OPFORGE_INLINE int find(int token) const {
    if (!cu_seqlens.present) return token / run_length;
    int low = 0;
    for (int high = num_seqs + 1; low < high;) {
      const int middle = (low + high) / 2;
      if (offset(middle) <= token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

 private:
  OPFORGE_INLINE Run ending_at(int begin, int length, int64_t slot, int64_t seq_len) const {
    if (!in_range(slot, num_slots) || seq_len < length || seq_len > kMaxLength)
      return {begin, length, -1, false, 0};
    return {begin, length, slot, seq_len > length, static_cast<int>(seq_len) - length};
  }

  OPFORGE_INLINE int offset(int index) const {
    return static_cast<int>(least<int64_t>(greatest<int64_t>(cu_seqlens(index), 0), num_tokens));
  }
};

/// Checks `sequences` against the tokens and the slots of a state.
Batch check_batch(Call& call, const Sequences& sequences, int64_t num_tokens, int64_t num_slots,
                  const OptionalTensor& seq_lens = {});

}  // namespace opforge
