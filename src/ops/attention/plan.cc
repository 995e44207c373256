#include "ops/attention/plan.h"

#include <algorithm>

namespace opforge {
namespace {

constexpr Kernel<AttentionParams> kPortableKernels[] = {OPFORGE_PORTABLE(attention)};
constexpr Kernel<SplitParams> kSplitKernel{OPFORGE_SM80(attention_split_sm80)};
constexpr Kernel<PrefillParams> kListKernel{OPFORGE_SM80(list_query_tiles_sm80)};

struct PrefillKernel : Kernel<PrefillParams> {
  int tile_rows;
};

constexpr PrefillKernel kPrefillKernels[] = {
    {{OPFORGE_SM90(attention_prefill_sm90)}, kSm90PrefillRows},
    {{OPFORGE_SM80(attention_prefill_sm80)}, kSm80PrefillRows},
};

bool suits_tensor_cores(const AttentionParams& p, const DeviceInfo& device) {
  return device.tier >= Tier::sm80 && device.shared_bytes >= kSplitSharedBytes &&
         p.dtype != DType::float32 && p.aligned && p.num_seqs > 0;
}

SplitParams plan_split(const AttentionParams& p, bool may_prefill, const DeviceInfo& device,
                       Arena& arena) {
  // Merging takes as long as a worker does for this many keys.
  constexpr int kFewKeys = 192;
  const int64_t most_workers = device.num_units * (device.shared_bytes / kSplitSharedBytes);
  const int64_t blocks = int64_t{p.num_seqs} * p.num_kv_heads * ceil_div(+p.group, kSplitRows);
  const bool cuts_keys = p.cu_seqlens_q.present || blocks > most_workers ||
                         std::min(p.max_kv_len, p.window) > kFewKeys;
  const auto num_workers = static_cast<int>(cuts_keys ? most_workers : blocks);
  const int max_rows = p.cu_seqlens_q.present ? kSplitRows : std::min<int>(p.group, kSplitRows);
  const size_t rows = size_t{2} * num_workers * max_rows;
  return {p,
          num_workers,
          max_rows,
          arena.take<Merging>(num_workers),
          arena.take<Mass>(rows),
          arena.take<float>(rows * p.head_dim),
          may_prefill,
          cuts_keys};
}

PrefillParams plan_prefill(const AttentionParams& p, int tile_rows, const DeviceInfo& device,
                           Arena& arena) {
  const int max_tiles = p.num_tokens * p.group / tile_rows + std::min(p.num_seqs, p.num_tokens / 2);
  // Few heads at once keep their keys in the L2, but the last ones must have work for all.
  const int heads_at_once = std::min(ceil_div(2 * device.num_units, max_tiles + 1), p.num_kv_heads);
  if (p.num_seqs == 1 && int64_t{max_tiles} * p.num_kv_heads <= device.num_units)
    return {p, tile_rows, max_tiles, heads_at_once, nullptr, nullptr};
  return {p,
          tile_rows,
          max_tiles,
          heads_at_once,
          arena.take<RowBlock>(max_tiles),
          arena.take<TileQueue>(1)};
}

}  // namespace

void run_attention(const Call& call, const AttentionParams& p) {
  const DeviceInfo& device = call.device();
  if (!suits_tensor_cores(p, device)) return call.launch(kPortableKernels, p);

  Sequence longest{};
  longest.q_len = p.cu_seqlens_q.present ? p.num_tokens : 1;
  const bool may_prefill = !is_short(p, longest);
  const PrefillKernel& kernel = select_kernel(kPrefillKernels, PrefillParams{}, device);
  call.run([&](Arena& arena) {
    const SplitParams split = plan_split(p, may_prefill, device, arena);
    const PrefillParams prefill =
        may_prefill ? plan_prefill(p, kernel.tile_rows, device, arena) : PrefillParams{};
    return [=, &kernel](const Launch& launch) {
      if (prefill.tiles) launch_kernel(kListKernel, prefill, launch);
      if (may_prefill) launch_kernel(kernel, prefill, launch);
      launch_kernel(kSplitKernel, split, launch);
    };
  });
}

}  // namespace opforge
