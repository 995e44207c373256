// A norm, a router and a mixture-of-experts layer on the CPU, without PyTorch. For a GPU, put the
// buffers there, and name that device and a stream in the tensors and the context.
#include <cstdio>
#include <random>
#include <vector>

#include "opforge/opforge.h"

namespace {

using opforge::DType;
using opforge::Tensor;

/// opforge only ever sees views; the memory is the caller's.
class Buffers {
 public:
  Tensor empty(const std::vector<int64_t>& shape, DType dtype = DType::float32) {
    Tensor tensor = Tensor::contiguous(nullptr, dtype, shape);
    tensor.data = owned_.emplace_back(tensor.numel()).data();
    return tensor;
  }

  Tensor random(const std::vector<int64_t>& shape, float deviation) {
    const Tensor tensor = empty(shape);
    std::normal_distribution<float> normal(0, deviation);
    for (float& value : owned_.back()) value = normal(engine_);
    return tensor;
  }

 private:
  std::vector<std::vector<float>> owned_;
  std::mt19937 engine_;
};

}  // namespace

int main() {
  constexpr int64_t kTokens = 4, kHidden = 256, kExperts = 8, kWidth = 128, kTopK = 2;
  Buffers buffers;
  const Tensor x = buffers.random({kTokens, kHidden}, 1);
  const Tensor norm_weight = buffers.random({kHidden}, 1);
  const Tensor router = buffers.random({kExperts, kHidden}, 0.06f);
  const Tensor w13 = buffers.random({kExperts, 2 * kWidth, kHidden}, 0.06f);
  const Tensor w2 = buffers.random({kExperts, kHidden, kWidth}, 0.09f);
  const Tensor normed = buffers.empty({kTokens, kHidden});
  const Tensor logits = buffers.empty({kTokens, kExperts});
  const Tensor weights = buffers.empty({kTokens, kTopK});
  const Tensor ids = buffers.empty({kTokens, kTopK}, DType::int32);
  const Tensor out = buffers.empty({kTokens, kHidden});

  const auto layer = [&](const opforge::Context& ctx) {
    opforge::rms_norm(ctx, normed, x, norm_weight);
    opforge::linear(ctx, logits, normed, router);
    opforge::moe_topk(ctx, weights, ids, logits, kTopK);
    opforge::fused_moe(ctx, out, normed, w13, w2, weights, ids);
  };
  const opforge::Device cpu;
  std::vector<char> workspace(opforge::workspace_size(cpu, layer));
  layer({cpu, nullptr, opforge::fixed_workspace(workspace.data(), workspace.size())});

  for (int token = 0; token < kTokens; ++token) {
    const int32_t* experts = static_cast<const int32_t*>(ids.data) + token * kTopK;
    std::printf("token %d: experts %d and %d, out[0] = %+.4f\n", token, experts[0], experts[1],
                static_cast<const float*>(out.data)[token * kHidden]);
  }
}
