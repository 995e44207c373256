#include "core/common.h"

#include <gtest/gtest.h>

#include <random>

namespace opforge {
namespace {

TEST(Divisor, AgreesWithDivision) {
  std::mt19937 random(3);
  const auto draw = [&] { return static_cast<int32_t>(random() % (1u << 31) >> random() % 31); };
  for (int trial = 0; trial < 200000; ++trial) {
    const int32_t d = greatest(draw() / 2, 1);
    const int32_t last_multiple = INT32_MAX / d * d;
    const Divisor divisor(d);
    for (const int32_t n : {0, d - 1, d, draw(), last_multiple - 1, last_multiple, INT32_MAX}) {
      ASSERT_EQ(divisor.divide(n), n / d) << n << " / " << d;
      ASSERT_EQ(divisor.remainder(n), n % d) << n << " % " << d;
    }
  }
}

}  // namespace
}  // namespace opforge
