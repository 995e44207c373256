#include "ops/gemm/gemv/ring_plan.h"

#include <algorithm>

#include "core/knob.h"
#include "ops/gemm/gemv/tuning.h"

namespace opforge {
namespace {

/// Measured on an H100.
constexpr struct {
  int warps_per_sm = 8;  ///< Fewer cannot dequantise as fast as the memory reads.
  /// Two kernels share an SM, so that one loads while the other finishes. One whose CTAs have a
  /// single run may take more, to hold all of it.
  int sm_bytes = 112 * 1024, single_run_bytes = 160 * 1024;
  int least_stages = 2;
  int most_runs_per_sm = 32;  ///< Beyond this, a kernel's start and end count for nothing.
} kTuning;

constexpr Kernel<RingGemvParams> kKernel{"gemv_ring_sm90", OPFORGE_SM90(gemv_ring_sm90)};

}  // namespace

bool suits_ring(const Weights& weights, int k) {
  return k % kWarpTileK == 0 && (weights.format == Format::plain ||
                                 (weights.format == Format::fp8 && weights.has_wide_scales));
}

std::optional<RingPlan> plan_ring(const RingWork& work, const Launch& launch) {
  const DeviceInfo& device = launch.device;
  const auto K = [&](const char* name, int otherwise) {
    return knob((std::string(name) + (work.kind == RingWork::up       ? "u"
                                      : work.kind == RingWork::down   ? "d"
                                      : work.runs <= device.num_units ? "o"
                                                                      : "i"))
                    .c_str(),
                knob(name, otherwise));
  };  // KNOB
  if (!launch.constant_weights || device.tier != Tier::sm90 ||
      std::max(work.tokens, work.cta_multiple) > kRingTokens ||
      work.runs > int64_t{K("RM", kTuning.most_runs_per_sm)} * device.num_units || !K("R", 1)) {
    return {};
  }
  const bool is_plain = work.format == Format::plain;
  const int64_t most_ctas =
      int64_t{std::max(K("RW", kTuning.warps_per_sm) / work.warps, 1)} * device.num_units;
  RingPlan plan{};
  plan.ctas =
      static_cast<int>(std::min(work.runs, most_ctas / work.cta_multiple * work.cta_multiple));
  plan.warps = work.warps;
  const auto runs = static_cast<int>(ceil_div(work.runs, plan.ctas));
  plan.token_stride = work.k + (is_plain ? 32 : 8);
  plan.tokens_offset = std::min(runs, 2) * work.warps * 32 * 16;
  plan.stages_offset = round_up(plan.tokens_offset + work.tokens * plan.token_stride * 2, 128);

  const int stage_bytes = work.warps * kWarpTileRows * (kRingRowBytes + (is_plain ? 0 : 8));
  const int all_stages = runs * ceil_div(work.k / kWarpTileK, work.warps) * (is_plain ? 2 : 1);
  const int budget = K("RB", (runs == 1 ? kTuning.single_run_bytes : kTuning.sm_bytes) / 1024) *
                     1024 / ceil_div(plan.ctas, device.num_units);
  plan.stages =
      std::min({(budget - plan.stages_offset) / stage_bytes, all_stages, kMostRingStages});
  plan.shared_bytes = plan.stages_offset + plan.stages * stage_bytes;
  plan.evicts_first = work.evicts_first;
  plan.triggers_first = K("RT", 0);
  if (plan.stages < std::min(K("RL", kTuning.least_stages), all_stages)) return {};
  return plan;
}

bool try_ring_gemv(const NormLinearParams& p, int warps, const Launch& launch) {
  if (p.grouped() || p.num_groups > 1 || p.gated || !suits_ring(p.weight, p.k)) return false;
  const int64_t runs = ceil_div(p.n, kWarpTileRows);
  const std::optional<RingPlan> ring =
      plan_ring({RingWork::linear, p.weight.format, runs, p.k, p.num_rows, warps}, launch);
  if (ring) launch_kernel(kKernel, {p, *ring}, launch);
  return ring.has_value();
}

}  // namespace opforge
