#pragma once

#include "ops/sampling/params.h"

namespace opforge {

inline constexpr int kLongestNgram = 64;

struct NgramParams {
  int64_t num_rows, num_slots, width, count;
  int longest;
  Rows out;
  Indices history, lengths, slots;

  /// One sequence's tokens. Padding has none.
  struct Text {
    int64_t slot;
    int length;
  };

  OPFORGE_INLINE Text text(int64_t row) const {
    const int64_t slot = slots.present ? slots(row) : row, length = lengths(row);
    return {slot, in_range(slot, num_slots) && in_range(length, width + 1) ? int(length) : 0};
  }

  /// Of the tokens before `end`: how many match the text's last ones, and then `end`. 0 for none.
  OPFORGE_INLINE Rank match(const Text& text, int end) const {
    int size = 0;
    while (size < least(longest, end) &&
           history(text.slot, end - 1 - size) == history(text.slot, text.length - 1 - size))
      ++size;
    return size > 0 ? Rank(size) << 32 | end : 0;
  }

  OPFORGE_INLINE int64_t draft(const Text& text, Rank best, int64_t index) const {
    const int end = static_cast<int>(best);
    return best == 0 ? -1 : history(text.slot, end + index % (text.length - end));
  }
};

OPFORGE_DECLARE_PORTABLE(ngram, NgramParams);

}  // namespace opforge
