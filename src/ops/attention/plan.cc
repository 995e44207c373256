#include "ops/attention/plan.h"

#include <algorithm>

#include "core/choice.h"
#include "core/knob.h"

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
  /// Prefill may split keys where its row blocks leave half the SMs idle, and there can be so many
  /// keys before the queries. It then also takes sequences of two split-KV row blocks, which would
  /// read their keys twice, if those can be so many for all KV heads.
  int split_history = 1024, keys_for_two_blocks = 32768;
  /// Clusters split the keys in decode while their CTAs run at once, with so many steps each.
  int cluster_ctas_per_sm = 2, cluster_steps = 4;
  int merged_rows = 16;  ///< Of a part, for each CTA that merges.
} kTuning;

constexpr Kernel<AttentionParams> kPortableKernels[] = {OPFORGE_PORTABLE(attention)};
constexpr Kernel<ShortKvParams> kShortKvKernel{"attention_brief_sm80",
                                               OPFORGE_SM80(attention_short_kv_sm80)};
constexpr Kernel<ShortKvParams> kClusterKernel{"attention_cluster_sm90",
                                               OPFORGE_SM90(attention_cluster_sm90)};
constexpr Kernel<SplitKvParams> kSplitKvKernel{"attention_split_sm80",
                                               OPFORGE_SM80(attention_split_kv_sm80)};
constexpr Kernel<PrefillParams> kListKernel{"list_query_tiles_sm80",
                                            OPFORGE_SM80(list_query_tiles_sm80)};
constexpr Kernel<MergePartialsParams> kMergeKernel{"attention_merge_sm80",
                                                   OPFORGE_SM80(merge_partials_sm80)};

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

ShortKvParams plan_short_kv(const AttentionParams& p, int parts_shift = 0) {
  const int all_heads = p.num_seqs * p.num_kv_heads;
  return {p,
          int64_t{all_heads} * ceil_div(most_queries(p) * p.gqa_ratio, kShortKvRows),
          Divisor(all_heads),
          parts_shift,
          knob("CP", 4),
          knob("CT", 0) != 0};
}

int64_t most_short_kv_steps(const AttentionParams& p) {
  const int64_t span =
      int64_t{p.window} * (p.causal ? 1 : 2) + std::min(most_queries(p), kShortKvRows) - 1;
  return ceil_div(std::min<int64_t>(p.max_kv_len, span), kShortKvKeys);
}

/// A CTA merges eight channels at the least.
int most_parts_shift(const AttentionParams& p, const DeviceInfo& device) {
  return device.tier < kClusterKernel.tier ? 0 : padded_head_dim(p) > 64 ? 4 : 3;
}

/// The log of the best cluster's size, or 0 for none.
int preferred_parts_shift(const AttentionParams& p, const DeviceInfo& device) {
  if (p.num_seqs > 1 && most_queries(p) > 1) return 0;
  const int64_t steps = most_short_kv_steps(p), row_blocks = plan_short_kv(p).num_row_blocks;
  int shift = 0;
  while (shift < std::min(most_parts_shift(p, device), knob("CS", 4)) && 1 << shift < steps &&
         row_blocks << (shift + 1) <=
             int64_t{knob("CC", kTuning.cluster_ctas_per_sm)} * device.num_units) {
    ++shift;
  }
  return !may_prefill(p) && steps <= knob("CN", kTuning.cluster_steps) << shift ? shift : 0;
}

/// For a batch whose table or window has few keys.
bool prefers_short_kv(const AttentionParams& p, const DeviceInfo& device) {
  const int64_t steps = most_short_kv_steps(p);
  if (most_queries(p) == 1) return steps <= kTuning.decode_steps;
  return steps <= kTuning.prefill_steps &&
         plan_short_kv(p).num_row_blocks * std::max<int64_t>(steps, 1) <=
             kTuning.prefill_steps_per_sm * device.num_units *
                 std::min(p.num_seqs, kTuning.most_counted_seqs);
}

bool can_split_prefill(const AttentionParams& p, const DeviceInfo& device) {
  return 2 * p.num_kv_heads <= device.num_units && p.max_kv_len >= 2 * kLeastPartKeys;
}

bool prefers_split_prefill(const AttentionParams& p, int rows, const DeviceInfo& device) {
  const int64_t tiles = ceil_div(p.num_tokens * p.gqa_ratio, rows);
  return can_split_prefill(p, device) && 2 * tiles * p.num_kv_heads <= device.num_units &&
         std::min(p.max_kv_len - p.num_tokens, p.window) >= kTuning.split_history;
}

/// The rows up to which a sequence goes to the split-KV kernel.
int short_rows_of(const AttentionParams& p, int most_rows, const DeviceInfo& device) {
  const int64_t keys = int64_t{std::min(p.max_kv_len, p.window)} * p.num_seqs * p.num_kv_heads;
  const bool is_long = prefers_split_prefill(p, most_rows, device) &&
                       keys >= knob("K2", kTuning.keys_for_two_blocks);
  return is_long ? kSplitKvRows : 2 * kSplitKvRows;
}

struct Option {
  bool is_short_kv;
  int prefill_rows = 0;  ///< 0 where no sequence can be long enough for prefill.
  bool splits_prefill = false;
  int parts_shift = 0;  ///< Of short-KV.

  std::string name() const {
    if (parts_shift > 0) return "cluster" + std::to_string(1 << parts_shift);
    if (is_short_kv) return "short_kv";
    if (prefill_rows == 0) return "split_kv";
    return "prefill/rows" + std::to_string(prefill_rows) + (splits_prefill ? "/split" : "");
  }
};

Option choose_option(const AttentionParams& p, int most_rows, const DeviceInfo& device) {
  Option preferred{prefers_short_kv(p, device)};
  if (const int shift = preferred_parts_shift(p, device); shift > 0 && !preferred.is_short_kv) {
    preferred = {true, 0, false, shift};
  } else if (may_prefill(p)) {
    preferred.splits_prefill = prefers_split_prefill(p, most_rows, device);
    // Lower tiles are faster if they still all run at once. Parts do so anyway.
    const bool is_low = preferred.splits_prefill
                            ? p.num_tokens * p.gqa_ratio <= kSm80PrefillRows * p.num_seqs
                            : is_one_wave(p, kSm80PrefillRows, device);
    preferred.prefill_rows = is_low ? kSm80PrefillRows : most_rows;
  }
  return choose(Choice::attention, preferred,
                [most_rows, most_shift = most_parts_shift(p, device), prefills = may_prefill(p),
                 can_split = can_split_prefill(p, device)] {
                  std::vector<Option> options;
                  for (int shift = 0; shift <= most_shift; ++shift)
                    options.push_back({true, 0, false, shift});
                  if (!prefills) options.push_back({false});
                  for (int rows = most_rows; prefills && rows >= kSm80PrefillRows; rows /= 2) {
                    options.push_back({false, rows});
                    if (can_split) options.push_back({false, rows, true});
                  }
                  return options;
                });
}

Partials plan_partials(const AttentionParams& p, int num_ctas, int per_cta, int max_rows,
                       Arena& arena) {
  const size_t rows = size_t{1} * num_ctas * per_cta * max_rows;
  return {num_ctas,
          per_cta,
          max_rows,
          arena.take<Merging>(num_ctas),
          arena.take<OnlineSoftmax>(rows),
          arena.take<float>(rows * p.head_dim)};
}

SplitKvParams plan_split_kv(const AttentionParams& p, const DeviceInfo& device, Arena& arena) {
  const auto num_ctas =
      static_cast<int>(device.num_units * (device.shared_bytes / kSplitKvSharedBytes));
  const int max_rows =
      p.cu_seqlens_q.present ? kSplitKvRows : std::min<int>(p.gqa_ratio, kSplitKvRows);
  return {p, plan_partials(p, num_ctas, 2, max_rows, arena), may_prefill(p)};
}

PrefillParams plan_prefill(const AttentionParams& p, Option option, const DeviceInfo& device,
                           Arena& arena) {
  PrefillParams plan{p, option.prefill_rows, most_prefill_tiles(p, option.prefill_rows)};
  if (option.splits_prefill) {
    plan.ctas_per_head = device.num_units / p.num_kv_heads;
    plan.max_tiles += plan.ctas_per_head;
    plan.partials = plan_partials(p, plan.ctas_per_head * p.num_kv_heads, 1,
                                  std::min(plan.tile_rows, p.num_tokens * p.gqa_ratio), arena);
  }
  plan.heads_at_once =
      option.splits_prefill
          ? p.num_kv_heads
          : std::min(ceil_div(kTuning.prefill_waves * device.num_units, plan.max_tiles + 1),
                     p.num_kv_heads);
  if (option.splits_prefill || p.num_seqs > 1 || !is_one_wave(p, plan.tile_rows, device)) {
    plan.tiles = arena.take<PrefillTile>(plan.max_tiles);
    plan.queue = arena.take<TileQueue>(1);
  }
  return plan;
}

MergePartialsParams plan_merge(const PrefillParams& p) {
  int shift = 0;
  while (knob("MR", kTuning.merged_rows) << shift < p.partials.max_rows) ++shift;
  return {p, p.partials, shift};
}

}  // namespace

void run_attention(const Call& call, AttentionParams p) {
  const DeviceInfo& device = call.device();
  if (!suits_tensor_cores(p, device)) {
    takes_shortcut(Choice::attention, {"tensor_cores", false, false}, "portable");
    return call.launch(kPortableKernels, p);
  }
  const PrefillKernel& kernel = select_kernel(kPrefillKernels, PrefillParams{}, device);
  p.short_rows = short_rows_of(p, kernel.tile_rows, device);
  const Option option = choose_option(p, kernel.tile_rows, device);
  if (option.is_short_kv) {
    return call.launch([&](const Launch& launch) {
      launch_kernel(option.parts_shift > 0 ? kClusterKernel : kShortKvKernel,
                    plan_short_kv(p, option.parts_shift), launch);
    });
  }

  const bool prefills = option.prefill_rows > 0;
  call.run([&](Arena& arena) {
    const PrefillParams prefill =
        prefills ? plan_prefill(p, option, device, arena) : PrefillParams{};
    const bool splits = !prefills || !prefill.takes_all();
    const SplitKvParams split_kv = splits ? plan_split_kv(p, device, arena) : SplitKvParams{};
    return [=, &kernel](const Launch& launch) {
      if (prefill.tiles) launch_kernel(kListKernel, prefill, launch);
      if (prefills) launch_kernel(kernel, prefill, launch);
      if (prefill.ctas_per_head > 0) launch_kernel(kMergeKernel, plan_merge(prefill), launch);
      if (splits) launch_kernel(kSplitKvKernel, split_kv, launch);
    };
  });
}

}  // namespace opforge
