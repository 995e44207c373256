#include "ops/gemm/plan.h"

#include <algorithm>
#include <utility>

#include "ops/gemm/gemv/tuning.h"
#include "ops/gemm/hopper/tuning.h"
#include "ops/gemm/problem.h"

namespace opforge {
namespace {

/// Beyond this many rows a group, a GEMV is never the fastest, and is not offered as an option.
constexpr int kMostGemvRows = 256;

bool accepts_gemv_sm80(const GemmParams& p, const DeviceInfo& /*device*/) {
  return suits_tensor_cores(p) && !p.transposed;
}

template <Format kFormat>
bool accepts_4bit_gemv(const GemmParams& p, const DeviceInfo& device) {
  return p.weight.format == kFormat && suits_4bit_gemv(p, device);
}

bool suits_tma(const GemmParams& p) {
  // TMA steps through rows by a stride that is not zero, and pairs gate and up rows in eights.
  const bool has_strides = (p.x.row_stride > 0 || p.num_rows == 1 || p.gather) &&
                           (p.weight.row_stride > 0 || (p.weight_rows() == 1 && !p.transposed));
  const int64_t longest = std::max(
      {p.x.row_stride, p.x.group_stride, p.weight.row_stride * p.n, p.weight.group_stride});
  return suits_tensor_cores(p) && has_strides && (!p.gather || can_gather(p)) &&
         longest < (int64_t{1} << 39) && (!p.gated || has_even_rows(p));
}

bool accepts_sm90(const GemmParams& p, const DeviceInfo& /*device*/) {
  return p.weight.format == Format::plain && suits_tma(p);
}

bool accepts_fp8_sm90(const GemmParams& p, const DeviceInfo& /*device*/) {
  // The kernel takes one scale for 64 gate rows, and one for their up rows.
  const bool has_block_scales = p.weight.row_shift > 0 && (!p.gated || p.n % 64 == 0);
  return p.weight.quantizes_activations && has_block_scales && suits_tma(p);
}

bool accepts_ordered_gemv(const GemmParams& p, const DeviceInfo& device) {
  return p.weight.format == Format::plain && accepts_gemv_sm80(p, device) &&
         can_keep_order(p.weight, p.k, device);
}

bool accepts_ordered_fp8_gemv(const GemmParams& p, const DeviceInfo& device) {
  return accepts_fp8_sm90(p, device) && can_keep_order(p.weight, p.k, device);
}

bool accepts_dequant_sm90(const GemmParams& p, const DeviceInfo& /*device*/) {
  return p.weight.format != Format::plain && suits_tma(p);
}

bool accepts_sm80(const GemmParams& p, const DeviceInfo& device) {
  return suits_tensor_cores(p) && !p.transposed && device.shared_bytes >= kSm80SharedBytes;
}

struct GemmKernel : Kernel<GemmParams> {
  bool (*pays)(const GemmParams&, const DeviceInfo&) = nullptr;  ///< Null for always.
  /// Its tiles have a power of two of rows between these. Hopper's tiled ones have neither.
  int least_rows = 0, most_rows = least_rows;
  int (*best_rows)(const GemmParams&) = nullptr;

  bool is_hopper() const { return tier == Tier::sm90 && least_rows == 0; }
  bool is_gemv() const { return pays && !is_hopper(); }
  bool splits_k() const { return is_gemv() && pays != prefers_ordered_gemv; }
  bool takes_fp8_tokens() const { return accepts == accepts_fp8_sm90; }
};

// clang-format off
constexpr GemmKernel kKernels[] = {
  {{"gemm_int4_sm80", OPFORGE_SM80(gemv_4bit_sm80), accepts_4bit_gemv<Format::int4>}, prefers_4bit_gemv, 8, 16, four_bit_tile_rows},
  {{"gemm_fp4_sm80", OPFORGE_SM80(gemv_4bit_sm80), accepts_4bit_gemv<Format::fp4>}, prefers_4bit_gemv, 8, 16, four_bit_tile_rows},
  {{"gemm_stream_sm80", OPFORGE_SM80(gemv_sm80), accepts_gemv_sm80}, prefers_gemv, 8, 32, gemv_tile_rows},
  {{"gemm_ordered_sm90", OPFORGE_SM90(gemv_ordered_sm90), accepts_ordered_gemv}, prefers_ordered_gemv, 8, 16, ordered_tile_rows},
  {{"gemm_ordered_fp8_sm90", OPFORGE_SM90(gemv_ordered_sm90), accepts_ordered_fp8_gemv}, prefers_ordered_gemv, 8},
  {{"gemm_sm90", OPFORGE_SM90(gemm_sm90), accepts_sm90}},
  {{"gemm_fp8_sm90", OPFORGE_SM90(gemm_fp8_sm90), accepts_fp8_sm90}, prefers_fp8_tokens},
  {{"gemm_widening_sm90", OPFORGE_SM90(gemm_dequant_sm90), accepts_dequant_sm90}},
  {{"gemm_sm80", OPFORGE_SM80(gemm_sm80), accepts_sm80}, nullptr, kSm80TileRows},
  {{"gemm_stream_simt", OPFORGE_SIMT(gemv_simt)}, prefers_simt_gemv, kSimtGemvRows},
  {{"gemm_simt", OPFORGE_SIMT(gemm_simt)}, nullptr, kSimtTileRows},
  {{"gemm_cpu", OPFORGE_CPU(gemm_cpu)}, nullptr, kCpuTileRows},
};
// clang-format on

/// A kernel with its tile.
struct GemmOption {
  const GemmKernel* kernel;
  int rows;
  HopperTile hopper = {};

  std::string name() const {
    std::ostringstream text;
    text << kernel->name;
    if (kernel->best_rows) text << "/rows" << rows;
    if (kernel->is_hopper()) {
      text << "/tile" << hopper.weight_rows << 'x' << hopper.tokens;
      if (hopper.width < hopper.weight_rows || rows < hopper.tokens)
        text << "/used" << hopper.width << 'x' << rows;
      if (hopper.cluster > 1)
        text << "/multicast" << hopper.cluster << (hopper.shares_weights ? "w" : "");
      if (hopper.split_k > 1) text << "/splitk" << hopper.split_k;
    }
    return text.str();
  }
};

/// The weights only permit e4m3 tokens; Hopper's rules need to know whether they will be.
GemmParams as_run_by(const GemmKernel& kernel, GemmParams p) {
  p.weight.quantizes_activations = kernel.takes_fp8_tokens();
  return p;
}

GemmOption preferred_option(const GemmParams& p, const DeviceInfo& device) {
  // Under batch invariance K is summed in one order, and the weights alone say if tokens are e4m3.
  const GemmKernel& kernel = select_kernel(kKernels, p, device, [&](const GemmKernel& k) {
    if (device.batch_invariant && (k.splits_k() || k.takes_fp8_tokens())) return !k.splits_k();
    return !k.pays || k.pays(p, device);
  });
  if (!kernel.is_hopper())
    return {&kernel, kernel.best_rows ? kernel.best_rows(p) : kernel.least_rows};
  const HopperTile tile = choose_hopper_tile(as_run_by(kernel, p), device);
  return {&kernel, tile.rows, tile};
}

/// The portable kernels only where no tensor-core kernel can run.
std::vector<GemmOption> all_options(const GemmParams& p, const DeviceInfo& device) {
  const GemmKernel* preferred = preferred_option(p, device).kernel;
  std::vector<GemmOption> options;
  for (const GemmKernel& kernel : kKernels) {
    const bool is_hopeless = (kernel.is_gemv() && typical_rows(p) > kMostGemvRows) ||
                             (kernel.tier == Tier::simt && preferred->tier != Tier::simt);
    if (!can_run(kernel, p, device) || (is_hopeless && &kernel != preferred)) continue;
    if (kernel.is_hopper()) {
      for (const HopperTile tile : hopper_tiles(as_run_by(kernel, p), device))
        options.push_back({&kernel, tile.rows, tile});
    } else {
      for (int rows = kernel.least_rows; rows <= kernel.most_rows; rows *= 2)
        options.push_back({&kernel, rows});
    }
  }
  return options;
}

constexpr Kernel<GemmParams> kListKernels[] = {OPFORGE_PORTABLE(list_tiles)};

/// Room for the CPU to pack all rows, or else about 4 MiB of them and one tile at least.
int64_t floats_to_pack(const GemmParams& p) {
  const int64_t padded_k = round_up(int64_t{p.k}, 16);
  const int64_t all_rows = p.grouped() ? p.num_rows + int64_t{p.max_tiles} * 16
                                       : round_up(int64_t{p.num_rows}, 16) * p.num_groups;
  return std::min(all_rows * padded_k, std::max(kCpuTileRows * padded_k, int64_t{1} << 20));
}

}  // namespace

void require_gemm_sizes(const Call& call, int64_t rows, const Tensor& weight) {
  call.require(greatest(rows, greatest(weight.size(-1), weight.size(-2))) < kMaxGemmSize,
               "M, N and K must be below ", kMaxGemmSize, ", got ", rows,
               " rows and weights of shape ", Shape(weight));
}

GemmParams gemm_params(const Tensor& out, const Tensor& x, const Weight& weight) {
  GemmParams p;
  p.dtype = x.dtype;
  p.num_groups = static_cast<int32_t>(weight.rank == 3 ? weight.size(0) : 1);
  p.num_rows = static_cast<int32_t>(out.size(-2));
  p.n = static_cast<int32_t>(out.size(-1));
  p.k = static_cast<int32_t>(x.size(-1));
  p.out = Matrices(out);
  p.has_float_out = out.dtype != x.dtype;
  p.out.row_stride *= p.has_float_out ? 2 : 1;
  p.x = Matrices(x);
  p.x_rows = static_cast<int32_t>(x.size(-2));
  p.weight = Weights(weight);
  return p;
}

bool takes_transposed_weights(const GemmParams& p, const DeviceInfo& device) {
  return device.tier == Tier::cpu || (device.tier == Tier::sm90 && accepts_sm90(p, device));
}

bool keeps_gemms_order(const GemmParams& p, const DeviceInfo& device) {
  return accepts_ordered_gemv(p, device) || accepts_ordered_fp8_gemv(p, device);
}

GemmPlan::GemmPlan(const GemmParams& params, const DeviceInfo& device, Arena& arena, Choice choice,
                   const GemmPlan* earlier) {
  const GemmOption option = choose(choice, preferred_option(params, device),
                                   [params, device] { return all_options(params, device); });
  kernel_ = option.kernel;
  GemmParams& p = params_ = as_run_by(*option.kernel, params);
  p.tile_rows = option.rows;
  p.hopper = option.hopper;
  const bool is_fp8 = p.weight.quantizes_activations;
  if (is_fp8) p.tile_step = kFp8TileRows / 2;
  if (p.grouped()) {
    // Each group that has rows can add one tile that is not full.
    const int32_t partial = std::min(p.num_groups, p.num_rows);
    p.max_tiles = partial + (p.num_rows - partial) / p.tile_rows;
    lists_tiles_ = !earlier || earlier->params_.tile_rows != p.tile_rows ||
                   earlier->params_.tile_step != p.tile_step;
    p.tiles = lists_tiles_ ? arena.take<RowTile>(p.max_tiles) : earlier->params_.tiles;
    p.totals = lists_tiles_ ? arena.take<TileTotals>(1) : earlier->params_.totals;
    if (p.totals) p.tickets = &p.totals->tickets[!lists_tiles_];
  } else {
    p.max_tiles = p.num_groups * ceil_div(p.num_rows, p.tile_rows);
  }
  if (is_fp8) {
    const Tensor x{p.x.data, p.dtype, {}, 2, {p.x_rows, p.k}, {p.x.row_stride, 1}};
    const Tensor rounded = arena.take_tensor(DType::float8_e4m3, shape_of(x));
    const Tensor scales = arena.take_tensor(DType::float32, {p.x_rows, scales_per_row(p.k)});
    quantize_ = {p.dtype, p.x_rows, p.k, Rows(rounded), Rows(scales), Rows(x)};
    p.x = Matrices(rounded);
    p.x_scales = static_cast<const float*>(scales.data);
  }
  p.awaits_only_x = earlier && p.grouped() && !p.gather && !lists_tiles_;
  if (device.tier == Tier::cpu) {
    p.packed_floats = floats_to_pack(p);
    p.packed = arena.take<float>(p.packed_floats);
  }
}

Tiles GemmPlan::hand_over_listing() {
  return std::exchange(lists_tiles_, false) ? Tiles(params_) : Tiles();
}

std::optional<QuantizeParams> GemmPlan::hand_over_quantising() {
  return std::exchange(quantize_, std::nullopt);
}

void GemmPlan::quantize_for(GemmPlan& next) {
  const bool has_whole_blocks = params_.gated && params_.hopper.weight_rows == 2 * kFp8Block;
  if (!next.quantize_ || !params_.x_scales || !has_whole_blocks) return;
  params_.out = next.params_.x;
  params_.out_scales = static_cast<float*>(next.quantize_->scale.data);
  next.quantize_.reset();
}

void GemmPlan::share_tokens_of(const GemmPlan& earlier) {
  if (!quantize_ || !earlier.quantize_) return;
  params_.x = earlier.params_.x;
  params_.x_scales = earlier.params_.x_scales;
  quantize_.reset();
}

bool GemmPlan::is_plain_wgmma() const {
  return kernel_->accepts == accepts_sm90 || kernel_->accepts == accepts_fp8_sm90;
}

void GemmPlan::prepare(const Launch& launch) const {
  if (lists_tiles_) launch_best(kListKernels, params_, launch);
  if (quantize_) launch_best(kQuantizeKernels, *quantize_, launch);
}

void GemmPlan::run(const Launch& launch) const {
  prepare(launch);
  launch_kernel(*kernel_, params_, launch);
}

}  // namespace opforge
