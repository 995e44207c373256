#pragma once

#include <stdexcept>

#define OPFORGE_API __attribute__((visibility("default")))

namespace opforge {

/// A wrong shape, dtype, device, index or option. Nothing has been written when it is thrown.
class OPFORGE_API InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The GPU runtime refused a query or a launch.
class OPFORGE_API DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace opforge
