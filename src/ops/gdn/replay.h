// The replay buffer. Each head keeps its latest tokens as updates S = decay S + k u^T that are yet
// to be made to the stored state, in a ring by position. A token that the next call's position does
// not reach is simply never replayed.
#pragma once

#include "ops/gdn/batch.h"

namespace opforge {

inline constexpr int kMostRevocable = 8, kMostReplayRows = 16;

/// What one run does with a head's buffer.
struct ReplayPlan {
  int first = 0, pending = 0;  ///< The positions to replay.
  bool records = false;        ///< Its own tokens go to the buffer, and not into the stored state.
  bool folds = false;          ///< Before that, the state is stored with what was replayed.
  int mark = 0;                ///< To leave.
};

/// A row has k, u and the decay. The first also has *marks*: one more than the position that the
/// stored state has reached, or zero if nothing waits. Each 32 columns have their own, since they
/// may be a CTA's.
struct ReplayBuffer {
  static constexpr int kMarkedColumns = 32, kMostColumns = 256;
  static_assert(1 + kMostColumns / kMarkedColumns <= kReplayRowExtra);

  float* data = nullptr;
  int64_t slot_stride = 0, head_stride = 0;
  int key_dim = 0, value_dim = 0;
  Divisor rows{};
  int revocable = 0;  ///< The longest run that is recorded.

  OPFORGE_INLINE int width() const { return key_dim + value_dim + kReplayRowExtra; }
  OPFORGE_INLINE int size() const { return rows * width(); }
  OPFORGE_INLINE float* of(int64_t slot, int head) const {
    return data + slot * slot_stride + head * head_stride;
  }

  // Offsets in a head's buffer.
  OPFORGE_INLINE int key(int position) const { return rows.remainder(position) * width(); }
  OPFORGE_INLINE int update(int position) const { return key(position) + key_dim; }
  OPFORGE_INLINE int decay(int position) const { return update(position) + value_dim; }
  OPFORGE_INLINE int mark(int column) const {
    return key_dim + value_dim + 1 + column / kMarkedColumns;
  }

  /// It leaves room for the next run, so that no CTA writes a row that another is replaying.
  OPFORGE_INLINE ReplayPlan plan(const Run& run, float found_mark) const {
    const int found = bit_cast<int>(found_mark);
    const int pending = in_range(found - int64_t{1}, run.position)
                            ? least<int>(run.position - (found - 1), rows)
                            : 0;
    const bool records = run.length <= revocable;
    const bool folds = records && (!run.has_state || pending + run.length > rows - revocable);
    const int first = run.position - pending;
    return {first, pending, records, folds, records ? (folds ? run.position : first) + 1 : 0};
  }
};

}  // namespace opforge
