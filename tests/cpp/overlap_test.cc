#include "core/overlap.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "core/views.h"

namespace opforge {
namespace {

alignas(8) char memory[4096];

Tensor random_view(std::mt19937& random) {
  const DType dtype = random() % 2 ? DType::float16 : DType::float32;
  Tensor t{memory + random() % 40 * size_of(dtype), dtype, {}, static_cast<int>(random() % 4)};
  for (int dim = 0; dim < t.rank; ++dim) {
    t.sizes[dim] = static_cast<int64_t>(1 + random() % 4);
    t.strides[dim] = static_cast<int64_t>(random() % 24);
  }
  return t;
}

std::set<const char*> bytes_of(const Tensor& t) {
  std::set<const char*> bytes;
  const Offsets offsets(t, t.rank);
  const int element = size_of(t.dtype);
  for (int64_t i = 0; i < t.numel() * element; ++i) {
    bytes.insert(static_cast<const char*>(t.data) + offsets(i / element) * element + i % element);
  }
  return bytes;
}

TEST(Overlap, AgreesWithEnumeration) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const Tensor a = random_view(random);
    const Tensor b = random_view(random);
    const std::set<const char*> first = bytes_of(a);
    bool shared = false;
    for (const char* byte : bytes_of(b)) shared |= first.count(byte) > 0;
    ASSERT_EQ(may_overlap(a, b), shared) << "trial " << trial;
    const bool repeats = static_cast<int64_t>(first.size()) < a.numel() * size_of(a.dtype);
    ASSERT_TRUE(!repeats || may_overlap_itself(a)) << "trial " << trial;
  }
}

TEST(Overlap, SlicesOfALongProjectionAreApart) {
  const Tensor qkv = Tensor::contiguous(memory, DType::bfloat16, {1 << 20, 6144});
  EXPECT_FALSE(may_overlap(slice(qkv, 1, 0, 4096), slice(qkv, 1, 4096, 1024)));
  EXPECT_TRUE(may_overlap(slice(qkv, 1, 0, 4097), slice(qkv, 1, 4096, 1024)));
}

}  // namespace
}  // namespace opforge
