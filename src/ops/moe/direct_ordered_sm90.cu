// direct_sm80.cu with the bits of the sorted pipeline, for batch invariance. Each expert's results
// are summed as in a tiled GEMM, rounded, and then weighted and added as in moe_combine.
#include "ops/gemm/gemv/ordered_sums.cuh"
#include "ops/moe/direct.cuh"

namespace opforge {
namespace {

using namespace direct;

/// 16 outputs of one token. Lane c holds the expert and the weight of choice c.
template <class T>
class Outputs {
 public:
  OPFORGE_DEVICE explicit Outputs(const WithTrigger<DirectParams>& p)
      : p_(p),
        token_(blockIdx.x % p.num_tokens),
        first_(blockIdx.x / p.num_tokens * kWarpTileRows) {
    if (p.triggers_first) pdl_launch_dependents();
    forget_cached_lines();
    const int choice = threadIdx.x % 32;
    expert_ = choice < p.routing.top_k ? p.routing.expert(token_, choice) : 0;
    weight_ = choice < p.routing.top_k ? p.weights.of_slot<T>(token_, choice)
                                       : p.weights.of_shared<T>(token_);
  }

  OPFORGE_DEVICE int expert(int choice) const { return shuffle(expert_, choice); }

  OPFORGE_DEVICE const T* activations() const {
    return static_cast<const T*>(p_.activations) + token_ * p_.activations_per_token();
  }

  template <Format kFormat>
  OPFORGE_DEVICE WarpTile<T, kFormat, true> load(int choice, int expert, int k) const {
    const Experts& experts = p_.experts_of(choice);
    const auto row = [&](int r) { return experts.w2.at<T, kFormat>(expert, first_ + r); };
    return {experts.w2, row(fragment_row()), row(fragment_row() + 8), k, experts.width};
  }

  /// The warps take the choices in turn. total_of(choice) has the token in its first column.
  template <class F>
  OPFORGE_DEVICE void write(F total_of) const {
    __shared__ float results[kMaxGemvWarps][kWarpTileRows];
#pragma unroll 1
    for (int choice = threadIdx.x / 32; choice < p_.choices_per_token();
         choice += blockDim.x / 32) {
      const float4 total = total_of(choice);
      const int own = expert(choice);
      const auto store = [&](int r, float sum) {
        if (p_.has_w2_bias && own >= 0 && choice < p_.routing.top_k)
          sum += p_.w2_bias_at<T>(own, first_ + r);
        results[choice][r] = own < 0 ? 0 : as_float(round_to<T>(sum));
      };
      if (threadIdx.x % 4 == 0) store(fragment_row(), total.x), store(fragment_row() + 8, total.z);
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;
    float sum = 0;
    for (int i = 0; i < p_.choices_per_token(); ++i)
      sum =
          fmaf(results[i][threadIdx.x % kWarpTileRows], shuffle(expert_ < 0 ? 0 : weight_, i), sum);
    if (threadIdx.x < kWarpTileRows) p_.out.row<T>(token_)[first_ + threadIdx.x] = round_to<T>(sum);
  }

 private:
  const DirectParams& p_;
  int token_, first_, expert_;
  float weight_;
};

/// A warp takes one expert's whole rows.
template <class T>
__global__ __maxnreg__(FormatTraits<Format::plain>::kGemvRegisters) void ordered_down_kernel(
    const __grid_constant__ WithTrigger<DirectParams> p) {
  const Outputs<T> outputs(p);
  const int choice = threadIdx.x / 32, expert = outputs.expert(choice);
  const T* const inputs[1] = {outputs.activations() + choice * p.routed.width};
  float4 acc[1] = {};
#pragma unroll 1
  for (int k = 0; k < p.experts_of(choice).width && expert >= 0; k += kWarpTileK) {
    const auto warp_tile = outputs.template load<Format::plain>(choice, expert, k);
    pdl_wait_and_launch();
    multiply_in_order(acc, warp_tile, inputs, [] {}, [] {});
  }
  pdl_wait_and_launch();
  outputs.write([&](int) { return acc[0]; });
}

/// The warps share the tiles of all experts. Those that only fill a warpgroup repeat the last, and
/// an expert of another rank is stood in for by the first.
template <class T>
__global__ __maxnreg__(FormatTraits<Format::fp8>::kGemvRegisters) void ordered_fp8_down_kernel(
    const __grid_constant__ WithTrigger<DirectParams> p) {
  const Outputs<T> outputs(p);
  const int length = static_cast<int>(p.activations_per_token()), width = p.routed.width;
  const Fp8Sums<1> sums;
#pragma unroll 1
  for (int place = threadIdx.x / 32 * kWarpTileK; place < round_up(length, kFp8SumsStep);
       place += blockDim.x / 32 * kWarpTileK) {
    const int k = least(place, length - kWarpTileK), choice = least(k / width, p.routing.top_k);
    const auto warp_tile = outputs.template load<Format::fp8>(
        choice, greatest(outputs.expert(choice), 0), k - choice * width);
    pdl_wait_and_launch();
    const T* const inputs[1] = {outputs.activations() + k - place};
    sums.add(warp_tile, inputs, place);
  }
  pdl_wait_and_launch();
  __syncthreads();
  outputs.write([&](int choice) {
    return sums.total(choice * width, choice * width + p.experts_of(choice).width);
  });
}

}  // namespace

void moe_direct_ordered_sm90(const DirectParams& p, const Launch& launch) {
  const int64_t ctas = count_down_ctas(p);
  dispatch_16_bit(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    const auto start = [&](auto format, auto sums, auto down, const Grid& down_grid) {
      using Sums = type_of<decltype(sums)>;
      launch_grid(up_kernel<T, LayerFormats<decltype(format)::value>, Sums>,
                  up_grid<Sums>(p, format, launch.device), launch, p);
      launch_grid(down, down_grid, launch, with_trigger(p, launch));
    };
    if (p.routed.w13.format == Format::plain) {
      return start(Constant<Format::plain>{}, Type<OrderedSums<>>{}, ordered_down_kernel<T>,
                   {ctas, dim3(32 * p.choices_per_token())});
    }
    const auto length = static_cast<int>(p.activations_per_token());
    const int warps = gemv_warps(launch.device, Format::fp8, ctas, length, 1);
    start(Constant<Format::fp8>{}, Type<Fp8Sums<1>>{}, ordered_fp8_down_kernel<T>,
          Fp8Sums<1>::grid(ctas, warps, length));
  });
}

}  // namespace opforge
