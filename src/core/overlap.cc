#include "core/overlap.h"

#include <algorithm>
#include <functional>
#include <map>

#include "core/common.h"

namespace opforge {
namespace {

/// Byte strides, longest first, with the most steps that can be taken along each.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

/// The distance from the first byte of a tensor to its last.
int64_t reach_of(const Tensor& tensor) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.rank; ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return (last + 1) * size_of(tensor.dtype) - 1;
}

void add_steps(Steps& steps, const Tensor& tensor) {
  const int element = size_of(tensor.dtype);
  steps[1] += element - 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.stride(dim) > 0) steps[tensor.stride(dim) * element] += tensor.size(dim) - 1;
  }
}

/// Whether the steps from `step` on, which together cover `reach`, can add up to `distance`.
bool can_walk(Steps::const_iterator step, int64_t reach, int64_t distance, int& budget) {
  const auto [stride, count] = *step;
  if (stride == 1 || --budget < 0) return true;
  const int64_t rest = reach - stride * count;
  const int64_t most = std::min(count, distance / stride);
  for (int64_t n = ceil_div(std::max<int64_t>(distance - rest, 0), stride); n <= most; ++n) {
    if (can_walk(std::next(step), rest, distance - n * stride, budget)) return true;
  }
  return false;
}

}  // namespace

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.size(dim) != b.size(dim)) return false;
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  // Walking forward from a's first byte and backward from b's last, the two must meet.
  const int64_t reach = reach_of(a) + reach_of(b);
  const int64_t distance =
      reinterpret_cast<int64_t>(b.data) + reach_of(b) - reinterpret_cast<int64_t>(a.data);
  if (distance < 0 || distance > reach || a.numel() == 0 || b.numel() == 0) return false;
  Steps steps;
  add_steps(steps, a);
  add_steps(steps, b);
  int budget = 1 << 16;
  return can_walk(steps.begin(), reach, distance, budget);
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.numel() == 0) return false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    int64_t inner_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != dim && tensor.stride(other) <= tensor.stride(dim)) {
        inner_reach += (tensor.size(other) - 1) * tensor.stride(other);
      }
    }
    if (tensor.size(dim) > 1 && tensor.stride(dim) <= inner_reach) return true;
  }
  return false;
}

}  // namespace opforge
