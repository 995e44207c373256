#include "ops/feed_forward/tuning.h"

#include <algorithm>

namespace opforge::feed_forward {
namespace {

/// Measured on an H200.
constexpr struct {
  int lone_boxes_in_flight = 6, boxes_in_flight = 8;  ///< For one token, and for more.
  int64_t prefetched_bytes = 20 << 20;
} kTuning;

int64_t bytes_of(const Matrix& m) { return int64_t{m.rows} * m.atoms * kAtomBytes; }

/// The end of the in-projection. Its beginning loads behind the last two exchanges.
Upcoming plan_prefetch(const Matrix& m) {
  if (m.row_stride != m.k) return {};
  const int64_t pieces = std::min(bytes_of(m), kTuning.prefetched_bytes) / Upcoming::kPiece;
  return {static_cast<const char*>(m.data) + bytes_of(m) - pieces * Upcoming::kPiece,
          static_cast<int>(pieces)};
}

}  // namespace

bool plan_ring(Params& p, const DeviceInfo& device) {
  SharedLayout& shared = p.shared;
  int widest = 0;
  for (const Input& input : p.inputs) widest = std::max(widest, input.offset + input.width);
  shared.input_stride = round_up(widest, 64) + 8;  // Two tokens' runs then lie in different banks.
  const int64_t input_bytes = int64_t{2} * p.num_tokens * shared.input_stride;
  const int stage_bytes = kBoxBytes + kScaleBytes + 4 * p.num_tokens * kUnitRows;
  const int64_t room = device.shared_bytes - SharedLayout::kFixedBytes - input_bytes;
  if (room < int64_t{kMultipliers} * stage_bytes) return false;

  shared.stages =
      least(static_cast<int>(room / stage_bytes), kMostStages) / kMultipliers * kMultipliers;
  shared.scales = SharedLayout::kFixedBytes + shared.stages * kBoxBytes;
  shared.products = shared.scales + shared.stages * kScaleBytes;
  shared.inputs = SharedLayout::kFixedBytes + shared.stages * stage_bytes;
  shared.bytes = shared.inputs + static_cast<int>(input_bytes);
  p.boxes_in_flight =
      (p.num_tokens == 1 ? kTuning.lone_boxes_in_flight : kTuning.boxes_in_flight) / kProducers;
  p.upcoming = plan_prefetch(p.matrices[kIn]);
  return true;
}

}  // namespace opforge::feed_forward
