// What gated_deltanet shares with the operators that it is made of.
#pragma once

#include "core/call.h"
#include "ops/gdn/params.h"

namespace opforge {

inline constexpr Kernel<ConvParams> kConvKernels[] = {OPFORGE_PORTABLE(conv)};

/// Of checked tensors.
ConvParams conv_params(const Tensor& out, const Tensor& x, const Tensor& weight,
                       const Tensor& state, const Batch& batch, const OptionalTensor& bias,
                       bool activates);

/// Of checked tensors, and without q, k, v, g and beta.
DeltaParams delta_params(const Tensor& out, int64_t num_k_heads, const Tensor& state,
                         const Batch& batch);

/// `p` with the rest of its operands.
DeltaParams with_tokens(DeltaParams p, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& g, const Tensor& beta);

bool suits_chunks(const DeltaParams& p, const DeviceInfo& device);

void run_delta_rule(const Call& call, DeltaParams p);

/// As run_delta_rule(), on Hopper, with the convolution and the gated norm inside the chunk
/// kernels.
void run_chunked_layer(const Call& call, DeltaParams p, LayerEnds ends);

void require_orientation(const Call& call, const Tensor& state);

}  // namespace opforge
