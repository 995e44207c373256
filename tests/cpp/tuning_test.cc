// Kernel selection is host code, so it is tested here against cards that are not present.
#include "ops/gemm/gemv/tuning.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "cards.h"
#include "ops/gemm/hopper/tuning.h"
#include "ops/gemm/plan.h"
#include "ops/gemm/problem.h"

namespace opforge {
namespace {

GemmParams gemm(int64_t rows, int64_t n, int64_t k, int64_t groups = 1) {
  const auto tensor = [](const std::vector<int64_t>& sizes) {
    return Tensor::contiguous(nullptr, DType::bfloat16, sizes);
  };
  GemmParams p = gemm_params(tensor({rows, n}), tensor({rows, k}), tensor({groups, n, k}));
  p.counts.present = groups > 1;
  return p;
}

GemmParams planned(const GemmParams& p) {
  Arena arena({DeviceType::cuda, 0});
  begin_plan("linear", false);
  return GemmPlan(p, kH100, arena).params();
}

TEST(Tuning, FewRowsAreAGemv) {
  for (const DeviceInfo& device : {kH100, kL4}) {
    EXPECT_TRUE(prefers_gemv(gemm(1, 12288, 2048), device));
    EXPECT_TRUE(prefers_gemv(gemm(16, 2048, 4096), device));
    EXPECT_TRUE(prefers_gemv(gemm(128, 1024, 2048, 256), device));
    EXPECT_FALSE(prefers_gemv(gemm(4096, 4096, 4096), device));
    EXPECT_FALSE(prefers_gemv(gemm(65536, 1024, 2048, 256), device));
  }
}

TEST(Tuning, TheSm80KernelFitsConsumerCards) { EXPECT_LE(kSm80SharedBytes, kL4.shared_bytes); }

TEST(Tuning, OnlyAFewMegabytesOfTheFirstWaveArePrefetched) {
  for (const int n : {256, 2048, 12288, 248320}) {
    const Prefetch plan = plan_prefetch(gemm(1, n, 2048), {kH100}, 8);
    EXPECT_EQ(plan.ctas, std::min(n / 16, 2 * kH100.num_units));
    EXPECT_TRUE(plan.bytes > 0 && plan.bytes <= 4096 && plan.bytes % 16 == 0);
    EXPECT_LE(plan.ctas * 16 * plan.bytes, 5 << 20);
  }
}

TEST(Tuning, TilesPrefetchOnlyWeightsThatTheyAreSureToWaitFor) {
  const auto early_bytes = [](const GemmParams& p) {
    const HopperTile tile = choose_hopper_tile(p, kH100);
    const EarlyWeights early = early_weights(p, tile, kH100);
    EXPECT_LE(early.rows, p.num_groups * p.n);
    EXPECT_LE(int64_t{early.rows} * early.bytes * tile.split_k, kH100.l2_bytes / 6);
    return early.bytes;
  };
  EXPECT_GT(early_bytes(gemm(1024, 1024, 2048, 256)), 0);
  EXPECT_LE(early_bytes(gemm(1024, 1024, 64, 256)), 128);  // Never past a row's end.
  EXPECT_EQ(early_bytes(gemm(256, 1024, 2048, 256)), 0);
  EXPECT_EQ(early_bytes(gemm(1 << 18, 1024, 2048, 256)), 0);
  EXPECT_GT(early_bytes(gemm(64, 1024, 2048)), 0);
  EXPECT_EQ(early_bytes(gemm(512, 1024, 2048)), 0);
}

TEST(Tuning, TheInt4GemvTakesWholeTilesOfLongScaleGroups) {
  const auto takes = [](GemmParams p, int column_shift) {
    p.weight.format = Format::int4;
    p.weight.column_shift = column_shift;
    p.tile_rows = four_bit_tile_rows(p);
    const FourBitGrid grid = four_bit_grid(p, kH100);
    EXPECT_LE(grid.warps * (kFourBitStageBytes + grid.runs_per_block * p.tile_rows * 64),
              kH100.shared_bytes);
    return suits_4bit_gemv(p, kH100) && prefers_4bit_gemv(p, kH100);
  };
  EXPECT_TRUE(takes(gemm(128, 1024, 2048, 256), 7));
  EXPECT_TRUE(takes(gemm(16, 28672, 4096), 12));
  EXPECT_FALSE(takes(gemm(128, 1024, 2048, 256), 6));
  EXPECT_FALSE(takes(gemm(128, 1032, 2048, 256), 7));
  EXPECT_TRUE(takes(gemm(128, 1024, 2176, 256), 7));
  EXPECT_FALSE(takes(gemm(8192, 1024, 2048, 256), 7));
}

TEST(Tuning, CardsWithWideWarpsGetPortableGemms) {
  if (!OPFORGE_HAS_SIMT) GTEST_SKIP() << "this build has no GPU kernels to choose from";
  for (const DeviceInfo& device : {kBiV100, kC500}) {
    const auto tile_rows = [&](const GemmParams& p) {
      Arena arena({DeviceType::cuda, 0});
      EXPECT_FALSE(takes_transposed_weights(p, device));
      EXPECT_EQ(plan_prefetch(p, {device}, 8).ctas, 0);
      return GemmPlan(p, device, arena).params().tile_rows;
    };
    // Both have the shared memory that the sm80 kernels ask for, but not their instructions.
    EXPECT_EQ(tile_rows(gemm(1, 256, 2048)), kSimtGemvRows);
    EXPECT_EQ(tile_rows(gemm(128, 1024, 2048, 256)), kSimtGemvRows);
    EXPECT_EQ(tile_rows(gemm(4096, 4096, 4096)), kSimtTileRows);
    EXPECT_EQ(tile_rows(gemm(65536, 1024, 2048, 256)), kSimtTileRows);
  }
}

TEST(Tuning, HopperTilesFollowTheLoadOfAGroup) {
  EXPECT_EQ(choose_hopper_tile(gemm(8192, 1024, 2048, 256), kH100).tokens, 64);
  EXPECT_GE(choose_hopper_tile(gemm(65536, 1024, 2048, 256), kH100).tokens, 160);
  EXPECT_EQ(choose_hopper_tile(gemm(8192, 8192, 8192), kH100).tokens, 256);
}

TEST(Tuning, FewHopperTilesAreNarrowOrSplit) {
  EXPECT_EQ(choose_hopper_tile(gemm(128, 2048, 4096), kH100).weight_rows, 64);
  EXPECT_GT(choose_hopper_tile(gemm(128, 512, 32768), kH100).split_k, 1);
}

TEST(Tuning, AFewRowTilesShareLargeWeights) {
  EXPECT_TRUE(choose_hopper_tile(gemm(384, 4096, 4096), kH100).shares_weights);
  EXPECT_FALSE(choose_hopper_tile(gemm(384, 1024, 2048), kH100).shares_weights);
  for (int rows = 17; rows < 1100; rows += 7) {
    for (const HopperTile tile : hopper_tiles(gemm(rows, 1000, 4096), kH100))
      EXPECT_FALSE(tile.shares_weights && (ceil_div(rows, tile.rows) % 2 || tile.width % 16));
  }
}

TEST(Tuning, OneWaveOfDenseTilesFillsTheCard) {
  for (const int rows : {64, 128, 256, 257, 384}) {
    const HopperTile tile = choose_hopper_tile(gemm(rows, 12288, 2048), kH100);
    const int tiles = ceil_div(rows, tile.rows) * ceil_div(12288, tile.width);
    EXPECT_GE(tiles, round_up(tiles, kH100.num_units) * 0.95) << rows;
  }
}

GemmParams in_fp8(GemmParams p, int row_shift = 7) {
  p.weight.format = Format::fp8;
  p.weight.quantizes_activations = true;
  p.weight.row_shift = row_shift;
  p.weight.column_shift = 7;
  return p;
}

TEST(Tuning, Fp8TilesAreNarrowWhereWideOnesWouldLeaveSmsIdle) {
  const auto width = [](const GemmParams& p) {
    return choose_hopper_tile(in_fp8(p), kH100).weight_rows;
  };
  EXPECT_LE(width(gemm(256, 2048, 4096)), 64);
  EXPECT_EQ(width(gemm(8192, 2048, 4096)), 256);
  EXPECT_GE(width(gemm(256, 1024, 2048, 2)), 128);
}

TEST(Tuning, TokensAreRoundedForBlockScalesAndManyRows) {
  if (!OPFORGE_HAS_SM90) GTEST_SKIP() << "this build has no Hopper kernels to choose from";
  const auto rounds = [](const GemmParams& p, int row_shift) {
    return planned(in_fp8(p, row_shift)).x_scales != nullptr;
  };
  EXPECT_TRUE(rounds(gemm(4096, 4096, 4096), 7));
  EXPECT_TRUE(rounds(gemm(256, 4096, 14336), 7));
  EXPECT_FALSE(rounds(gemm(4096, 4096, 4096), 0));
  EXPECT_FALSE(rounds(gemm(8, 12288, 2048), 7));
  EXPECT_FALSE(rounds(gemm(16, 12288, 2048), 7));
  GemmParams gated = gemm(4096, 336, 4096, 8);
  gated.gated = true;
  EXPECT_FALSE(rounds(gated, 7));
}

TEST(Tuning, FewTokensAreRoundedForManyWeightRowsOrByTheirNorm) {
  const auto rounds = [](GemmParams p, bool follows_norm) {
    p.fp8_adds_no_launch = follows_norm;
    return prefers_fp8_tokens(in_fp8(p), kH100);
  };
  EXPECT_TRUE(rounds(gemm(48, 5120, 17408), false));
  EXPECT_TRUE(rounds(gemm(16, 19456, 2560), true));
  EXPECT_FALSE(rounds(gemm(64, 2048, 4096), false));
  EXPECT_FALSE(rounds(gemm(48, 2048, 512), false));
  EXPECT_TRUE(rounds(gemm(48, 2048, 512), true));
}

TEST(Tuning, EveryHopperTileIsOneThatItsKernelTakes) {
  std::mt19937 random(3);
  const auto size = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << random() % bits));
  };
  for (int trial = 0; trial < 20000; ++trial) {
    GemmParams p = gemm(size(16), size(15), int64_t{32} * size(9), trial % 2 ? size(9) : 1);
    p.gated = trial % 5 == 0;
    p.weight.format = static_cast<Format>(trial / 4 % 4);
    const Storage storage = storage_of(p.weight.format);
    p.weight.column_shift =
        std::min(storage.least_column_shift + trial % 4, storage.most_column_shift);
    const HopperTile tile = choose_hopper_tile(p, kH100);
    ASSERT_TRUE(tile.rows > 0 && tile.rows <= tile.tokens && tile.rows % 8 == 0);
    const int multicast_rows = tile.shares_weights ? tile.width : tile.rows;
    ASSERT_EQ(multicast_rows % (8 * tile.cluster), 0);
    ASSERT_TRUE(tile.width > 0 && tile.width <= tile.weight_rows &&
                tile.width % (p.gated ? 16 : 8) == 0);
    ASSERT_TRUE(tile.width == tile.weight_rows || !p.grouped());
    ASSERT_TRUE(tile.rows % 16 == 0 || p.weight.format == Format::plain);
    ASSERT_TRUE(tile.split_k >= 1 && tile.split_k <= kMostSplitK);
    ASSERT_TRUE(tile.split_k == 1 || (tile.cluster == 1 && tile.weight_rows <= 128));
    const int tile_k = tile_k_of(p.weight.format, tile.weight_rows, tile.tokens);
    ASSERT_LE(tile_k / scale_loads_of(p.weight.format, tile_k), 1 << p.weight.column_shift);
  }
}

class Plans : public testing::Test {
  void SetUp() override {
    if (!OPFORGE_HAS_SM90) GTEST_SKIP() << "this build has no Hopper kernels to choose from";
  }
  void TearDown() override { force_plan(""); }
};

TEST_F(Plans, NameTheKernelAndItsTile) {
  planned(gemm(1, 12288, 2048));
  EXPECT_EQ(last_plan(), "gemm=gemm_stream_sm80/rows8");
  planned(gemm(8192, 8192, 8192));
  EXPECT_EQ(last_plan(), "gemm=gemm_sm90/tile128x256/multicast2");
}

TEST_F(Plans, AreForced) {
  force_plan("gemm=gemm_sm90/tile64x16/used64x8/splitk4");
  const HopperTile tile = planned(gemm(1, 256, 2048)).hopper;
  EXPECT_EQ(std::tuple(tile.weight_rows, tile.tokens, tile.rows, tile.split_k),
            std::tuple(64, 16, 8, 4));
  EXPECT_THROW(planned(gemm(8192, 8192, 8192)), InvalidArgument);
}

TEST_F(Plans, HaveNamesOfTheirOwnThatForceThem) {
  std::mt19937 random(4);
  const auto up_to = [&](unsigned most) { return static_cast<int64_t>(1 + random() % most); };
  for (int trial = 0; trial < 60; ++trial) {
    GemmParams p =
        gemm(up_to(2 << trial % 13), 16 * up_to(300), 256 * up_to(20), trial % 2 ? 64 : 1);
    p.weight.format = static_cast<Format>(trial % 3);
    p.weight.row_shift = p.weight.column_shift = 7;
    p.weight.quantizes_activations = p.weight.format == Format::fp8;
    force_plan("");
    planned(p);
    const std::string preferred = last_plan();
    const std::vector<std::string> others = other_plans();
    ASSERT_EQ(std::set(others.begin(), others.end()).size(), others.size());
    for (const std::string& plan : others) {
      force_plan(plan);
      planned(p);
      ASSERT_EQ(last_plan(), plan);
      const std::vector<std::string> back = other_plans();
      ASSERT_EQ(std::count(back.begin(), back.end(), preferred), 1);
    }
  }
}

TEST(Tuning, TensorCoresNeedAligned16BitRows) {
  EXPECT_TRUE(suits_tensor_cores(gemm(5, 7, 64)));
  EXPECT_FALSE(suits_tensor_cores(gemm(5, 7, 60)));
  GemmParams p = gemm(5, 7, 64);
  p.dtype = DType::float32;
  EXPECT_FALSE(suits_tensor_cores(p));
}

TEST(Tiles, CoverEachGroupExactlyOnce) {
  std::mt19937 random(2);
  for (const int tile_rows : {4, 8, 16, 32, 64, 128, 160, 256}) {
    for (int trial = 0; trial < 2000; ++trial) {
      const int count = static_cast<int>(1 + random() % 5000);
      int next = 7;
      for (int i = 0; i < ceil_div(count, tile_rows); ++i) {
        const RowTile tile = split_group({tile_rows, trial % 2 ? 16 : 64}, 0, 7, count, i);
        ASSERT_EQ(tile.begin, next);
        ASSERT_TRUE(tile.rows > 0 && tile.rows <= tile_rows) << count << " by " << tile_rows;
        next += tile.rows;
      }
      ASSERT_EQ(next, 7 + count);
    }
  }
}

}  // namespace
}  // namespace opforge
