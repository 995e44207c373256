#include "ops/attention/plan.h"

#include <algorithm>

#include "core/choice.h"

namespace opforge {
namespace {

/// Measured on an H100.
constexpr struct {
  /// The others are faster than short-KV for each key, and slower to start: more so with several
  /// sequences. It wins up to so many steps of a CTA, and in prefill of an SM for each sequence.
  int decode_steps = 3, prefill_steps = 2, prefill_steps_per_sm = 4, most_counted_seqs = 2;
  /// Few heads at once keep their keys in the L2, but the last ones must have so many waves of
  /// work.
  int prefill_waves = 2;
} kTuning;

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

int most_queries(const AttentionParams& p) { return p.cu_seqlens_q.present ? p.num_tokens : 1; }

bool may_prefill(const AttentionParams& p) {
  Sequence longest{};
  longest.q_len = most_queries(p);
  return !is_short(p, longest);
}

int most_prefill_tiles(const AttentionParams& p, int rows) {
  const int all_rows = p.num_tokens * p.gqa_ratio;
  return p.num_seqs == 1 ? ceil_div(all_rows, rows)
                         : all_rows / rows + std::min(p.num_seqs, p.num_tokens / 2);
}

bool is_one_wave(const AttentionParams& p, int rows, const DeviceInfo& device) {
  return int64_t{most_prefill_tiles(p, rows)} * p.num_kv_heads <= device.num_units;
}

ShortKvParams plan_short_kv(const AttentionParams& p) {
  const int all_heads = p.num_seqs * p.num_kv_heads;
  return {p, int64_t{all_heads} * ceil_div(most_queries(p) * p.gqa_ratio, kShortKvRows),
          Divisor(all_heads)};
}

/// For a batch whose table or window has few keys.
bool prefers_short_kv(const AttentionParams& p, const DeviceInfo& device) {
  const int queries = most_queries(p);
  const int64_t span = int64_t{p.window} * (p.causal ? 1 : 2) + std::min(queries, kShortKvRows) - 1;
  const int64_t steps = ceil_div(std::min<int64_t>(p.max_kv_len, span), kShortKvKeys);
  if (queries == 1) return steps <= kTuning.decode_steps;
  return steps <= kTuning.prefill_steps &&
         plan_short_kv(p).num_row_blocks * std::max<int64_t>(steps, 1) <=
             kTuning.prefill_steps_per_sm * device.num_units *
                 std::min(p.num_seqs, kTuning.most_counted_seqs);
}

struct Option {
  bool is_short_kv;
  int prefill_rows = 0;  ///< 0 where no sequence can be long enough for prefill.

  std::string name() const {
    if (is_short_kv) return "short_kv";
    return prefill_rows > 0 ? "prefill/rows" + std::to_string(prefill_rows) : "split_kv";
  }
};

Option choose_option(const AttentionParams& p, int most_rows, const DeviceInfo& device) {
  if (!may_prefill(p)) most_rows = 0;
  // Lower tiles are faster if they still all run at once.
  const int rows =
      most_rows > 0 && is_one_wave(p, kSm80PrefillRows, device) ? kSm80PrefillRows : most_rows;
  return choose(Choice::attention, Option{prefers_short_kv(p, device), rows}, [most_rows] {
    std::vector<Option> options{{true}, {false, most_rows}};
    if (most_rows > kSm80PrefillRows) options.push_back({false, kSm80PrefillRows});
    return options;
  });
}

SplitKvParams plan_split_kv(const AttentionParams& p, const DeviceInfo& device, Arena& arena) {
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
          may_prefill(p)};
}

PrefillParams plan_prefill(const AttentionParams& p, int tile_rows, const DeviceInfo& device,
                           Arena& arena) {
  const int max_tiles = most_prefill_tiles(p, tile_rows);
  const int heads_at_once =
      std::min(ceil_div(kTuning.prefill_waves * device.num_units, max_tiles + 1), p.num_kv_heads);
  if (p.num_seqs == 1 && is_one_wave(p, tile_rows, device))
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
  if (!suits_tensor_cores(p, device)) {
    takes_shortcut(Choice::attention, {"tensor_cores", false, false}, "portable");
    return call.launch(kPortableKernels, p);
  }
  const PrefillKernel& kernel = select_kernel(kPrefillKernels, PrefillParams{}, device);
  const Option option = choose_option(p, kernel.tile_rows, device);
  if (option.is_short_kv) {
    return call.launch(
        [&](const Launch& launch) { launch_kernel(kShortKvKernel, plan_short_kv(p), launch); });
  }

  const bool prefills = option.prefill_rows > 0;
  call.run([&](Arena& arena) {
    const PrefillParams prefill =
        prefills ? plan_prefill(p, option.prefill_rows, device, arena) : PrefillParams{};
    const bool splits = !prefills || !prefill.takes_all();
    const SplitKvParams split_kv = splits ? plan_split_kv(p, device, arena) : SplitKvParams{};
    return [=, &kernel](const Launch& launch) {
      if (prefill.tiles) launch_kernel(kListKernel, prefill, launch);
      if (prefills) launch_kernel(kernel, prefill, launch);
      if (splits) launch_kernel(kSplitKvKernel, split_kv, launch);
    };
  });
}

}  // namespace opforge
