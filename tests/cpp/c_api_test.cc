// What only C callers see. The Python tests run every operator through this API.
#include "opforge/c_api.h"

#include <gtest/gtest.h>

#include <string>
#include <thread>
#include <vector>

namespace {

class CLinear : public testing::Test {
 protected:
  opforge_status run(const opforge_context& ctx) const {
    return opforge_linear(&ctx, &out_view, &x_view, &weight_view, nullptr, nullptr, false);
  }
  size_t needed() const {
    size_t bytes = 0;
    EXPECT_EQ(run({{}, nullptr, nullptr, 0, &bytes}), OPFORGE_OK);
    return bytes;
  }
  std::string refusal(const opforge_context& ctx = {}) const {
    EXPECT_EQ(run(ctx), OPFORGE_INVALID_ARGUMENT);
    EXPECT_EQ(out, untouched);
    return opforge_last_error();
  }

  std::vector<float> x{1, 2, 3, 4, 5, 6}, weight{1, 0, -1, 2, 2, 2}, out{9, 9, 9, 9};
  const std::vector<float> untouched = out;
  const int64_t wide[2] = {2, 3}, square[2] = {2, 2};
  opforge_tensor x_view{x.data(), OPFORGE_FLOAT32, 2, wide, nullptr, {}};
  opforge_tensor weight_view{weight.data(), OPFORGE_FLOAT32, 2, wide, nullptr, {}};
  opforge_tensor out_view{out.data(), OPFORGE_FLOAT32, 2, square, nullptr, {}};
};

TEST(COptions, MayBeOfAnEarlierOrALaterRelease) {
  std::vector<float> x{2}, w13{1, 3}, w2{0.5}, out{0};
  const int64_t one[] = {1, 1, 1}, two[] = {1, 2, 1};
  const auto view = [](std::vector<float>& values, int32_t rank, const int64_t* sizes) {
    return opforge_tensor{values.data(), OPFORGE_FLOAT32, rank, sizes, nullptr, {}};
  };
  const opforge_tensor row = view(x, 2, one), up = view(w13, 3, two), down = view(w2, 3, one),
                       result = view(out, 2, one);
  std::vector<char> workspace(1 << 20);
  const opforge_context ctx{{}, nullptr, workspace.data(), workspace.size(), nullptr};
  struct {
    opforge_routed_moe_options known;
    int64_t later;
  } options{};
  options.known.size = sizeof(options);
  options.known.upcoming = &down;
  const auto run = [&] {
    return opforge_routed_moe_ex(&ctx, &result, &row, &up, &down, &row, 1, true, "silu", 0, nullptr,
                                 nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, 0,
                                 &options.known);
  };
  ASSERT_EQ(run(), OPFORGE_OK) << opforge_last_error();
  EXPECT_NEAR(out[0], 5.2848, 1e-3);  // silu(2) * 6 / 2
  const float scale = 3;
  options.known.scale = &scale;
  options.known.w2_bias = &row;
  ASSERT_EQ(run(), OPFORGE_OK) << opforge_last_error();
  EXPECT_NEAR(out[0], 3 * (5.2848 + x[0]), 1e-3);
  options.known.upcoming = &result;
  EXPECT_EQ(run(), OPFORGE_INVALID_ARGUMENT);
  options.known.size = sizeof(size_t);
  EXPECT_EQ(run(), OPFORGE_OK);
  options.known.size = 0;
  EXPECT_EQ(run(), OPFORGE_INVALID_ARGUMENT);
  options.known.size = sizeof(options);
  options.known.upcoming = nullptr;
  options.later = 1;
  EXPECT_EQ(run(), OPFORGE_INVALID_ARGUMENT);
  EXPECT_STREQ(opforge_last_error(),
               "routed_moe: options must set no field that this release of the library lacks");
  out[0] = 0;
  opforge_routed_moe(&ctx, &result, &row, &up, &down, &row, 1, true, "silu", 0, nullptr, nullptr,
                     nullptr, nullptr, nullptr, nullptr, nullptr, 0);
  EXPECT_NEAR(out[0], 5.2848, 1e-3);
}

TEST(CPackInt4, GivesWeightsThatLinearTakes) {
  // Each of 8 rows has the codes 0 to 7 four times over, a zero point of 8 and a scale of its own.
  std::vector<uint32_t> qweight(32, 0x76543210);
  std::vector<float> scales{1, 2, 3, 4, 5, 6, 7, 8}, scale(8), x(32), out(8);
  std::vector<uint8_t> data(128);
  x[3] = 1, x[30] = 10;
  const int64_t words[] = {4, 8}, row[] = {1, 8}, column[] = {8, 1}, bytes[] = {8, 16},
                token[] = {1, 32};
  const auto view = [](auto& values, int32_t dtype, const int64_t* sizes) {
    return opforge_tensor{values.data(), dtype, 2, sizes, nullptr, {}};
  };
  const opforge_tensor qweight_view = view(qweight, OPFORGE_INT32, words),
                       scales_view = view(scales, OPFORGE_FLOAT32, row),
                       data_view = view(data, OPFORGE_UINT8, bytes),
                       scale_view = view(scale, OPFORGE_FLOAT32, column),
                       x_view = view(x, OPFORGE_FLOAT32, token),
                       out_view = view(out, OPFORGE_FLOAT32, row);
  std::vector<char> workspace(1 << 16);
  const opforge_context ctx{{}, nullptr, workspace.data(), workspace.size(), nullptr};
  const auto pack = [&](const char* layout) {
    return opforge_pack_int4(&ctx, &data_view, &scale_view, &qweight_view, nullptr, &scales_view,
                             layout, 32, nullptr);
  };
  EXPECT_EQ(pack("awq"), OPFORGE_INVALID_ARGUMENT);
  EXPECT_EQ(pack("marlin"), OPFORGE_INVALID_ARGUMENT);
  ASSERT_EQ(pack("gptq"), OPFORGE_OK) << opforge_last_error();
  ASSERT_EQ(opforge_linear(&ctx, &out_view, &x_view, &data_view, nullptr, &scale_view, false),
            OPFORGE_OK);
  EXPECT_EQ(out, (std::vector<float>{-25, -50, -75, -100, -125, -150, -175, -200}));
}

TEST_F(CLinear, RunsInTheWorkspaceThatItAsksFor) {
  std::vector<char> workspace(needed());
  EXPECT_EQ(refusal({{}, nullptr, workspace.data(), 1, nullptr}),
            "linear: workspace must hold " + std::to_string(needed()) + " bytes, got 1");
  EXPECT_EQ(run({{}, nullptr, workspace.data(), workspace.size(), nullptr}), OPFORGE_OK);
  EXPECT_EQ(out, (std::vector<float>{-2, 12, -2, 30}));
  EXPECT_STREQ(opforge_last_kernel(0), "gemm_cpu");
  EXPECT_EQ(opforge_last_kernel(1), nullptr);
}

TEST_F(CLinear, AQueryNeedsNoDataAndOnlyRaisesTheSize) {
  const size_t with_data = needed();
  x_view.data = weight_view.data = out_view.data = nullptr;
  EXPECT_EQ(needed(), with_data);
  size_t bytes = with_data + 1;
  EXPECT_EQ(run({{}, nullptr, nullptr, 0, &bytes}), OPFORGE_OK);
  EXPECT_EQ(bytes, with_data + 1);
}

TEST_F(CLinear, NamesTheArgumentAtFault) {
  weight_view.device.type = 5;
  EXPECT_EQ(refusal(), "linear: weight must name a CPU or a CUDA device, got type 5 and index 0");
  weight_view.sizes = nullptr;
  EXPECT_EQ(refusal(), "linear: weight must have sizes, got NULL");
  x_view.rank = 9;
  EXPECT_EQ(refusal(), "linear: x must have at most 8 dimensions, got 9");
  out_view.dtype = -1;
  EXPECT_EQ(refusal(), "linear: out must have an opforge_dtype, got -1");
}

TEST_F(CLinear, RefusesNullWhereItIsNotOptional) {
  const opforge_context ctx{};
  const auto message = [](opforge_status status) {
    return status == OPFORGE_INVALID_ARGUMENT ? opforge_last_error() : "";
  };
  EXPECT_STREQ(message(opforge_copy(nullptr, &x_view, &x_view)), "copy: ctx must not be NULL");
  EXPECT_STREQ(message(opforge_copy(&ctx, &x_view, nullptr)), "copy: x must not be NULL");
  EXPECT_STREQ(message(opforge_act_and_mul(&ctx, &out_view, &x_view, nullptr)),
               "act_and_mul: activation must not be NULL");
  EXPECT_STREQ(message(opforge_block_copy(&ctx, {nullptr, 1}, {}, &x_view)),
               "block_copy: key_caches must not be NULL");
  EXPECT_STREQ(message(opforge_describe({}, nullptr)), "describe: info must not be NULL");
}

TEST_F(CLinear, AGpuThatIsNotThereIsADeviceError) {
  EXPECT_EQ(run({{OPFORGE_CUDA, 4000}, nullptr, nullptr, 0, nullptr}), OPFORGE_DEVICE_ERROR);
}

TEST_F(CLinear, EachThreadHasItsOwnLastError) {
  const std::string own = refusal();
  std::thread([] {
    EXPECT_STREQ(opforge_last_error(), "");
    EXPECT_EQ(opforge_set_settings(nullptr), OPFORGE_INVALID_ARGUMENT);
  }).join();
  EXPECT_EQ(opforge_last_error(), own);
}

}  // namespace
