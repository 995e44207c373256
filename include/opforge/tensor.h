#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "opforge/error.h"

namespace opforge {

enum class DType : uint8_t {
  float32,
  float16,
  bfloat16,
  float8_e4m3,
  int32,
  int64,
  uint8,
  boolean
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::int64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float16:
    case DType::bfloat16:
      return 2;
    default:
      return 1;
  }
}

enum class DeviceType : uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  friend bool operator==(Device a, Device b) { return a.type == b.type && a.index == b.index; }
  friend bool operator!=(Device a, Device b) { return !(a == b); }
};

inline constexpr int kMaxRank = 8;

/// A non-owning, strided view. Strides count elements and are not negative.
struct OPFORGE_API Tensor {
  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};

  /// A row-major view of `data`. Assign to `strides` afterwards for any other layout.
  static Tensor contiguous(const void* data, DType dtype, const std::vector<int64_t>& sizes,
                           Device device = {});

  /// A negative `dim` counts from the end.
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + rank : dim]; }
  int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }
};

using OptionalTensor = std::optional<Tensor>;

}  // namespace opforge
