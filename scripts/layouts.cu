// Draws which thread holds which value in the Hopper kernels' copies and MMAs, through CuTe's
// printers and from the types that the kernels use. It needs no GPU.
#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/producer.cuh"
// After the headers that choose the MMA shapes.
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/util/print_latex.hpp>
#include <cute/util/print_svg.hpp>
#include <string_view>

namespace {

using namespace opforge::sm90;
using opforge::BFloat16;
using Value = CuteType<BFloat16>;

/// The narrowest MMA. Wider ones repeat its columns.
using Tile = Tiling<64, 16>;

template <class Atom>
void draw_mma() {
  cute::print_svg(cute::MMA_Atom<Atom>{});
}

void draw_gather() {
  using Chunk = cute::Copy_Atom<cute::SM80_CP_ASYNC_CACHEGLOBAL<cute::uint128_t>, cute::uint128_t>;
  cute::print_latex(cute::make_tiled_copy(Chunk{}, GatherThreads{}));
}

void draw_epilogue() {
  const auto mma = cute::make_tiled_mma(MmaAtom<BFloat16, Tile::kTokens, false>{});
  cute::print_latex(cute::make_tiled_copy_C(cute::Copy_Atom<TransposingStore, Value>{}, mma));
}

/// CuTe's name for the swizzle that TMA writes and the MMAs read, in chunks of 16 bytes.
constexpr auto kChunks = cute::composition(cute::Swizzle<3, 0, 3>{}, GatherThreads{});

constexpr bool is_the_kernels_swizzle() {
  for (int i = 0; i < 8 * Tile::kTokens; ++i) {
    const int row = i / 8, chunk = i % 8;
    if (kChunks(row, chunk) != 8 * row + SwizzledTile<Tile::kTokens>::place(row, chunk))
      return false;
  }
  return true;
}
static_assert(is_the_kernels_swizzle());

constexpr struct {
  std::string_view name;
  const char* description;
  void (*draw)();
} kDrawings[] = {
    {"mma", "SVG: weights by tokens and queries by keys, all in shared memory",
     draw_mma<MmaAtom<BFloat16, Tile::kTokens, false>>},
    {"mma-fp8", "SVG: tokens by weights in e4m3", draw_mma<Fp8MmaAtom<Tile::kTokens>>},
    {"mma-registers",
     "SVG: dequantised weights, attention's weights or a GDN state, from registers",
     draw_mma<RegisterMmaAtom<BFloat16, Tile::kTokens, false>>},
    {"tile", "LaTeX: where TMA puts each 16 bytes of a tile", [] { cute::print_latex(kChunks); }},
    {"gather", "LaTeX: the threads that gather 16 tokens, 16 bytes each", draw_gather},
    {"turning", "LaTeX: the store that transposes a GEMM's accumulators", draw_epilogue},
};

}  // namespace

int main(int count, char** arguments) {
  for (const auto& drawing : kDrawings) {
    if (count == 2 && drawing.name == arguments[1]) {
      drawing.draw();
      return 0;
    }
  }
  std::fprintf(stderr, "usage: layouts NAME\n");
  for (const auto& drawing : kDrawings)
    std::fprintf(stderr, "  %-14s %s\n", drawing.name.data(), drawing.description);
  return 2;
}
