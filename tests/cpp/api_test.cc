// What only C++ callers see: workspaces, dry runs and raw views.
#include <gtest/gtest.h>

#include <vector>

#include "opforge/opforge.h"

namespace opforge {
namespace {

class Linear : public testing::Test {
 protected:
  void run(const Context& ctx) const { linear(ctx, out_view, x_view, weight_view); }
  size_t needed() const {
    return workspace_size({}, [&](const Context& ctx) { run(ctx); });
  }

  std::vector<float> x{1, 2, 3, 4, 5, 6}, weight{1, 0, -1, 2, 2, 2}, out{9, 9, 9, 9};
  const std::vector<float> untouched = out;
  Tensor x_view = Tensor::contiguous(x.data(), DType::float32, {2, 3});
  Tensor weight_view = Tensor::contiguous(weight.data(), DType::float32, {2, 3});
  Tensor out_view = Tensor::contiguous(out.data(), DType::float32, {2, 2});
};

TEST_F(Linear, RunsInTheWorkspaceThatItAsksFor) {
  std::vector<char> workspace(needed() + 64, 'w');
  EXPECT_EQ(out, untouched);
  run({{}, nullptr, fixed_workspace(workspace.data(), needed())});
  EXPECT_EQ(out, (std::vector<float>{-2, 12, -2, 30}));
  EXPECT_EQ(std::string(workspace.end() - 64, workspace.end()), std::string(64, 'w'));
  EXPECT_EQ(last_kernels(), std::vector<std::string_view>{"gemm_cpu"});
}

TEST_F(Linear, RefusesAShortWorkspaceBeforeWriting) {
  std::vector<char> workspace(needed() - 1);
  EXPECT_THROW(run({{}, nullptr, fixed_workspace(workspace.data(), workspace.size())}),
               InvalidArgument);
  EXPECT_THROW(run({}), InvalidArgument);
  EXPECT_EQ(out, untouched);
}

TEST_F(Linear, RefusesAMissingWorkspaceBeforeAnEarlierPartWrites) {
  std::vector<float> normed(6, 9), sum(6, 9), ones(3, 1);
  const auto rows = [](std::vector<float>& v) {
    return Tensor::contiguous(v.data(), DType::float32, {2, 3});
  };
  const Tensor norm_weight = Tensor::contiguous(ones.data(), DType::float32, {3});
  EXPECT_THROW(
      norm_linear({}, out_view, rows(normed), rows(sum), x_view, {}, norm_weight, weight_view),
      InvalidArgument);
  EXPECT_EQ(sum, std::vector<float>(6, 9));
}

TEST_F(Linear, SizesAWorkspaceWithoutMemory) {
  const size_t with_memory = needed();
  x_view.data = weight_view.data = out_view.data = nullptr;
  EXPECT_EQ(needed(), with_memory);
}

TEST_F(Linear, NamesTheArgumentAtFault) {
  const auto message = [&] {
    try {
      run({});
    } catch (const InvalidArgument& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  weight_view.device = {DeviceType::cuda, 1};
  EXPECT_EQ(message(), "linear: weight must be on cpu, got cuda:1");
  x_view.strides[1] = 2;
  EXPECT_EQ(message(), "linear: x must have stride 1 in its last dimension, got 2");
  x_view.data = nullptr;
  EXPECT_EQ(message(), "linear: x must have data, got a null pointer");
}

}  // namespace
}  // namespace opforge
