#include "ops/gemm/pad/pad.h"

#include <utility>

#include "core/call.h"
#include "ops/gemm/problem.h"

namespace opforge {
namespace {

/// Below these, on an H100, the portable kernels are faster than the copies and what follows them.
constexpr int kLeastRows = 3, kLeastK = 64;

constexpr Kernel<PadParams> kKernel{"pad_rows_simt", OPFORGE_SIMT(pad_rows_simt)};

bool pays(const GemmParams& p, const DeviceInfo& device) {
  return device.tier >= Tier::sm80 && !suits_tensor_cores(p) && p.dtype != DType::float32 &&
         p.weight.format == Format::plain && (p.num_rows >= kLeastRows || device.batch_invariant) &&
         p.k >= kLeastK;
}

}  // namespace

PaddedOperands::PaddedOperands(GemmParams& p, const Call& call, Arena& arena) {
  if (!call.has_workspace() || !pays(p, call.device())) return;
  const int32_t padded_k = round_up(p.k, kPaddedMultiple);
  const auto pad = [&](Matrices& operand, int32_t rows) -> std::optional<PadParams> {
    if (padded_k == p.k && operand.vector >= kPaddedMultiple) return {};
    const int32_t groups = operand.group_stride == 0 ? 1 : p.num_groups;
    const Matrices padded(arena.take_tensor(p.dtype, {groups, rows, padded_k}));
    return PadParams{padded, std::exchange(operand, padded), groups, rows, p.k};
  };
  x_ = pad(p.x, p.x_rows);
  weight_ = pad(p.weight, p.weight_rows());
  p.k = padded_k;
}

Launch PaddedOperands::copy(Launch launch) const {
  if (x_) launch_kernel(kKernel, *x_, launch);
  if (weight_) launch_kernel(kKernel, *weight_, launch);
  launch.constant_weights &= !weight_;
  return launch;
}

}  // namespace opforge
