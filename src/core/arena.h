#pragma once

#include <cstddef>
#include <vector>

#include "core/common.h"
#include "opforge/tensor.h"

namespace opforge {

/// Carves buffers out of a workspace. Without one it only counts, and its addresses are
/// placeholders that are aligned like the real ones.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(Device device = {}) : device_(device) {}
  /// `workspace` must be kAlignment bytes longer than what is taken.
  explicit Arena(void* workspace, Device device = {})
      : base_(round_up(reinterpret_cast<uintptr_t>(workspace), kAlignment)), device_(device) {}

  template <class T = std::byte>
  T* take(size_t count) {
    const uintptr_t address = base_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  Tensor take_tensor(DType dtype, const std::vector<int64_t>& sizes) {
    Tensor tensor = Tensor::contiguous(nullptr, dtype, sizes, device_);
    tensor.data = take(tensor.numel() * size_of(dtype));
    return tensor;
  }

  size_t used() const { return used_; }

 private:
  uintptr_t base_ = uintptr_t{1} << 60;  ///< No tensor lies there.
  Device device_;
  size_t used_ = 0;
};

}  // namespace opforge
