// Short-KV attention: small batches with few keys, whose time is the length of one warp's chain of
// instructions. It is FlashAttention-2 (Dao, 2023) with a CTA's warps splitting each step instead
// of the rows: by keys for Q K^T and by channels for P V, so that nothing is merged at the end.
//
//   Tile      16 GQA-packed rows by 64 keys; a warp for each 32 channels; mma.sync
//   Pipeline  cp.async, one K and one V buffer: each loads while the other is in use
#include "ops/attention/short_kv.cuh"

namespace opforge {
namespace {

using namespace simt;
using namespace sm80;

template <class T, int kDim>
__global__ __maxnreg__(128) void short_kv_kernel(const __grid_constant__ ShortKvParams p) {
  ShortKv<T, kDim> short_kv(p);
  short_kv.start();
  short_kv.attend([&](const WarpSoftmax<T>& softmax, const auto& acc) {
    const int channel = threadIdx.x / 32 * kWarpChannels;
    if (short_kv.block().rows <= 8) {
      softmax.write(acc, softmax.template finish<1>(channel == 0), channel);
    } else {
      softmax.write(acc, softmax.finish(channel == 0), channel);
    }
  });
  clear_padding<T, kDim / kWarpChannels>(p);
  await_all_copies();
}

}  // namespace

void attention_short_kv_sm80(const ShortKvParams& p, const Launch& launch) {
  dispatch_heads(p, [&](auto type, auto dim) {
    launch_grid(short_kv_kernel<type_of<decltype(type)>, dim>,
                {p.num_row_blocks, 32 * dim / kWarpChannels, sizeof(ShortKvShared<dim>)}, launch,
                p);
  });
}

}  // namespace opforge
