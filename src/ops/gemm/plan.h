// A GEMM with its kernel chosen and its scratch memory set aside: the building block that the GEMM
// operators and fused_moe share.
#pragma once

#include "core/call.h"
#include "core/choice.h"
#include "ops/gemm/params.h"
#include "ops/gemm/quantize/quantize.h"

namespace opforge {

/// Sizes of a GEMM stay below this, so that kernels can count rows and columns in 32 bits.
inline constexpr int64_t kMaxGemmSize = int64_t{1} << 30;

/// For `rows` in all, and weights whose last two sizes are n and k in either order.
void require_gemm_sizes(const Call& call, int64_t rows, const Tensor& weight);

/// For out [(groups,) rows, n], x [(groups,) rows, k] and weight [(groups,) n or 2n, k].
GemmParams gemm_params(const Tensor& out, const Tensor& x, const Weight& weight);

inline constexpr Kernel<QuantizeParams> kQuantizeKernels[] = {OPFORGE_PORTABLE(quantize)};

/// Whether a kernel takes `p`, which has transposed weights.
bool takes_transposed_weights(const GemmParams& p, const DeviceInfo& device);

/// Whether a GEMV can give the bits of the tiled kernel that batch invariance would choose for `p`.
bool keeps_gemms_order(const GemmParams& p, const DeviceInfo& device);

class GemmPlan {
 public:
  /// `earlier` has the same counts and runs just before. Its tile list is used again if it fits.
  GemmPlan(const GemmParams& params, const DeviceInfo& device, Arena& arena,
           Choice choice = Choice::gemm, const GemmPlan* earlier = nullptr);

  /// The tiles that are still to be listed, which the caller then does before run().
  Tiles hand_over_listing();

  /// Likewise the rounding of x to e4m3, if there is any.
  std::optional<QuantizeParams> hand_over_quantising();

  /// If `next` reads this GEMM's output and would first round it to e4m3, does that here instead
  /// where the kernel can. The output itself is then never written.
  void quantize_for(GemmPlan& next);

  /// `earlier` has the same x. If both would round it to e4m3, this GEMM reads the other's copy.
  void share_tokens_of(const GemmPlan& earlier);

  /// Whether it runs on Hopper's tiles with both operands straight from shared memory.
  bool is_plain_wgmma() const;

  /// The launches before the GEMM's own, for a caller that has a kernel in place of that.
  void prepare(const Launch& launch) const;
  void run(const Launch& launch) const;
  const GemmParams& params() const { return params_; }

 private:
  GemmParams params_;
  const Kernel<GemmParams>* kernel_ = nullptr;
  std::optional<QuantizeParams> quantize_;  ///< Of x, first.
  bool lists_tiles_ = false;
};

}  // namespace opforge
