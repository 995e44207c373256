#include "ops/attention/plan.h"

#include <algorithm>
#include <optional>

namespace opforge {
namespace {

constexpr Kernel<AttentionParams> kPortableKernels[] = {OPFORGE_PORTABLE(attention)};
constexpr Kernel<ShortKvParams> kShortKvKernel{"attention_brief_sm80",
                                               OPFORGE_SM80(attention_short_kv_sm80)};
constexpr Kernel<SplitKvParams> kSplitKvKernel{"attention_split_sm80",
                                               OPFORGE_SM80(attention_split_kv_sm80)};
constexpr Kernel<PrefillParams> kListKernel{"list_query_tiles_sm80",
                                            OPFORGE_SM80(list_query_tiles_sm80)};

struct PrefillKernel : Kernel<PrefillParams> {
  int tile_rows;
};

constexpr PrefillKernel kPrefillKernels[] = {
    {{"attention_prefill_sm90", OPFORGE_SM90(attention_prefill_sm90)}, kSm90PrefillRows},
    {{"attention_prefill_sm80", OPFORGE_SM80(attention_prefill_sm80)}, kSm80PrefillRows},
};

bool suits_tensor_cores(const AttentionParams& p, const DeviceInfo& device) {
  return device.tier >= Tier::sm80 && device.shared_bytes >= kSplitKvSharedBytes &&
         p.dtype != DType::float32 && p.aligned && p.num_seqs > 0;
}

/// For a batch whose table or window has few keys.
std::optional<ShortKvParams> plan_short_kv(const AttentionParams& p, const DeviceInfo& device) {
  const int queries = p.cu_seqlens_q.present ? p.num_tokens : 1;
  const int all_heads = p.num_seqs * p.num_kv_heads;
  const int64_t ctas = int64_t{all_heads} * ceil_div(queries * p.gqa_ratio, kShortKvRows);
  const int64_t span = int64_t{p.window} * (p.causal ? 1 : 2) + std::min(queries, kShortKvRows) - 1;
  const int64_t steps = ceil_div(std::min<int64_t>(p.max_kv_len, span), kShortKvKeys);
  // The others are faster for each key, and slower to start: more so with several sequences.
  const bool pays = queries == 1 ? steps <= 3
                                 : steps <= 2 && ctas * std::max<int64_t>(steps, 1) <=
                                                     4 * device.num_units * std::min(p.num_seqs, 2);
  if (!pays) return {};
  return ShortKvParams{p, ctas, Divisor(all_heads)};
}

SplitKvParams plan_split_kv(const AttentionParams& p, bool may_prefill, const DeviceInfo& device,
                            Arena& arena) {
  const auto num_ctas =
      static_cast<int>(device.num_units * (device.shared_bytes / kSplitKvSharedBytes));
  const int max_rows =
      p.cu_seqlens_q.present ? kSplitKvRows : std::min<int>(p.gqa_ratio, kSplitKvRows);
  const size_t rows = size_t{2} * num_ctas * max_rows;
  return {p,
          num_ctas,
          max_rows,
          arena.take<Merging>(num_ctas),
          arena.take<OnlineSoftmax>(rows),
          arena.take<float>(rows * p.head_dim),
          may_prefill};
}

PrefillParams plan_prefill(const AttentionParams& p, int tile_rows, const DeviceInfo& device,
                           Arena& arena) {
  const auto tiles_of = [&](int rows) {
    const int all_rows = p.num_tokens * p.gqa_ratio;
    return p.num_seqs == 1 ? ceil_div(all_rows, rows)
                           : all_rows / rows + std::min(p.num_seqs, p.num_tokens / 2);
  };
  // Lower tiles are faster if they still all run at once.
  if (int64_t{tiles_of(kSm80PrefillRows)} * p.num_kv_heads <= device.num_units)
    tile_rows = kSm80PrefillRows;
  const int max_tiles = tiles_of(tile_rows);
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
  if (const std::optional<ShortKvParams> short_kv = plan_short_kv(p, device)) {
    return call.launch(
        [&](const Launch& launch) { launch_kernel(kShortKvKernel, *short_kv, launch); });
  }

  Sequence longest{};
  longest.q_len = p.cu_seqlens_q.present ? p.num_tokens : 1;
  const bool may_prefill = !is_short(p, longest);
  const PrefillKernel& kernel = select_kernel(kPrefillKernels, PrefillParams{}, device);
  call.run([&](Arena& arena) {
    const PrefillParams prefill =
        may_prefill ? plan_prefill(p, kernel.tile_rows, device, arena) : PrefillParams{};
    const bool may_split = !may_prefill || !prefill.takes_all();
    const SplitKvParams split =
        may_split ? plan_split_kv(p, may_prefill, device, arena) : SplitKvParams{};
    return [=, &kernel](const Launch& launch) {
      if (prefill.tiles) launch_kernel(kListKernel, prefill, launch);
      if (may_prefill) launch_kernel(kernel, prefill, launch);
      if (may_split) launch_kernel(kSplitKvKernel, split, launch);
    };
  });
}

}  // namespace opforge
