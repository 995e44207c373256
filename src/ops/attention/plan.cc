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
  /// Prefill may split keys where its row blocks leave half the SMs idle, and there can be so many
  /// keys before the queries. It then also takes sequences of two split-KV row blocks, which would
  /// read their keys twice, if those can be so many for all KV heads.
  int split_history = 1024, keys_for_two_blocks = 32768;
  /// Clusters split the keys while their CTAs run at once, with so many steps each. They stay ahead
  /// of prefill, which is slower to start than split-KV, for longer.
  struct {
    double ctas_per_sm;
    int steps;
  } decode_cluster{2, 1}, prefill_cluster{0.75, 4};
  /// An e4m3 cache is staged in so much memory at most, if sequences can have so many keys.
  int staged_bytes = 64 << 20, least_staged_keys = 512;
  int portable_ctas_per_sm = 4;  ///< The portable kernel splits the keys until it has so many.
  int brief_latents = 2048;      ///< In all. With more, Hopper's own kernel makes up for its start.
  int merged_rows = 16;          ///< Of a part, for each CTA that merges.
} kTuning;

constexpr Kernel<PortableParams> kPortableKernels[] = {OPFORGE_PORTABLE(attention)};
constexpr Kernel<ShortKvParams> kShortKvKernel{"attention_brief_sm80",
                                               OPFORGE_SM80(attention_short_kv_sm80)};
constexpr Kernel<ShortKvParams> kClusterKernel{"attention_cluster_sm90",
                                               OPFORGE_SM90(attention_cluster_sm90)};
constexpr Kernel<SplitKvParams> kSplitKvKernel{"attention_split_sm80",
                                               OPFORGE_SM80(attention_split_kv_sm80)};
constexpr Kernel<PrefillParams> kListKernel{"list_query_tiles_sm80",
                                            OPFORGE_SM80(list_query_tiles_sm80)};
constexpr Kernel<PrefillParams> kStageKernel{"stage_keys_sm90", OPFORGE_SM90(stage_keys_sm90)};
constexpr Kernel<MergePartialsParams> kMergeKernel{"attention_merge_sm80",
                                                   OPFORGE_SM80(merge_partials_sm80)};

constexpr Kernel<PrefillParams> kWideKernel{"attention_wide_sm80",
                                            OPFORGE_SM80(attention_wide_sm80)};

constexpr Kernel<PrefillParams> kLatentKernel{"attention_latent_sm90",
                                              OPFORGE_SM90(attention_latent_sm90)};

struct PrefillKernel : Kernel<PrefillParams> {
  int tile_rows;
};

constexpr PrefillKernel kPrefillKernels[] = {
    {{"attention_prefill_sm90", OPFORGE_SM90(attention_prefill_sm90)}, kSm90PrefillRows},
    {{"attention_prefill_sm80", OPFORGE_SM80(attention_prefill_sm80)}, kSm80PrefillRows},
};

bool suits_tensor_cores(const AttentionParams& p, const DeviceInfo& device) {
  const int shared_bytes = p.is_wide() ? WideHeads(p).least_shared_bytes() : kSplitKvSharedBytes;
  return device.tier >= Tier::sm80 && device.shared_bytes >= shared_bytes &&
         p.dtype != DType::float32 && p.aligned && p.num_seqs > 0;
}

int most_queries(const AttentionParams& p) { return p.cu_seqlens_q.present ? p.num_tokens : 1; }

bool may_prefill(const AttentionParams& p) {
  Sequence longest{};
  longest.q_len = most_queries(p);
  return !is_short(p, longest) || p.batch_invariant;
}

int most_prefill_tiles(const AttentionParams& p, int rows) {
  const int all_rows = p.num_tokens * p.gqa_ratio;
  return p.num_seqs == 1
             ? ceil_div(all_rows, rows)
             : all_rows / rows + std::min(p.num_seqs, p.num_tokens / (p.has_one_kernel() ? 1 : 2));
}

bool is_one_wave(const AttentionParams& p, int rows, const DeviceInfo& device) {
  return int64_t{most_prefill_tiles(p, rows)} * p.num_kv_heads <= device.num_units;
}

ShortKvParams plan_short_kv(const AttentionParams& p, int parts_shift = 0) {
  const int all_heads = p.num_seqs * p.num_kv_heads;
  return {p, int64_t{all_heads} * ceil_div(most_queries(p) * p.gqa_ratio, kShortKvRows),
          Divisor(all_heads), parts_shift};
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
  if (p.batch_invariant || (p.num_seqs > 1 && most_queries(p) > 1)) return 0;
  const int64_t steps = most_short_kv_steps(p), row_blocks = plan_short_kv(p).num_row_blocks;
  const auto& most = may_prefill(p) ? kTuning.prefill_cluster : kTuning.decode_cluster;
  const auto most_ctas = static_cast<int64_t>(most.ctas_per_sm * device.num_units);
  int shift = 0;
  while (shift < most_parts_shift(p, device) && 1 << shift < steps &&
         row_blocks << (shift + 1) <= most_ctas) {
    ++shift;
  }
  return steps <= most.steps << shift ? shift : 0;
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
  return !p.batch_invariant && 2 * p.num_kv_heads <= device.num_units &&
         p.max_kv_len >= 2 * kLeastPartKeys;
}

/// For splitting the keys of row blocks of `rows`.
bool leaves_room(const AttentionParams& p, int rows, const DeviceInfo& device) {
  const int64_t tiles = ceil_div(p.num_tokens * p.gqa_ratio, rows);
  return can_split_prefill(p, device) && 2 * tiles * p.num_kv_heads <= device.num_units;
}

bool prefers_split_prefill(const AttentionParams& p, int rows, const DeviceInfo& device) {
  return leaves_room(p, rows, device) &&
         std::min(p.max_kv_len - p.num_tokens, p.window) >= kTuning.split_history;
}

/// The rows up to which a sequence goes to the split-KV kernel.
int short_rows_of(const AttentionParams& p, int most_rows, const DeviceInfo& device) {
  const int64_t keys = int64_t{std::min(p.max_kv_len, p.window)} * p.num_seqs * p.num_kv_heads;
  const bool is_long =
      prefers_split_prefill(p, most_rows, device) && keys >= kTuning.keys_for_two_blocks;
  return is_long ? kSplitKvRows : 2 * kSplitKvRows;
}

/// For as many sequences as can use their keys often enough, in row blocks of `rows`.
int staged_slabs(const AttentionParams& p, int rows, const DeviceInfo& device) {
  if (!p.is_fp8 || device.tier < kStageKernel.tier) return 0;
  const int64_t seqs =
      std::min(p.num_seqs, p.num_tokens * p.gqa_ratio / ((kLeastStagedUses - 1) * rows + 1));
  const int64_t slab_bytes = int64_t{4} * kStagedSlab * p.num_kv_heads * p.head_dim;
  return static_cast<int>(
      std::min(seqs * ceil_div(p.max_kv_len, kStagedSlab), kTuning.staged_bytes / slab_bytes));
}

struct Option {
  bool is_short_kv;
  int prefill_rows = 0;  ///< 0 where no sequence can be long enough for prefill.
  bool splits_prefill = false;
  int parts_shift = 0;  ///< Of short-KV.
  bool stages = false;

  std::string name() const {
    if (parts_shift > 0) return "cluster" + std::to_string(1 << parts_shift);
    if (is_short_kv) return "short_kv";
    if (prefill_rows == 0) return "split_kv";
    return "prefill/rows" + std::to_string(prefill_rows) + (splits_prefill ? "/split" : "") +
           (stages ? "/staged" : "");
  }
};

Option preferred_option(const AttentionParams& p, int most_rows, const Call& call) {
  const DeviceInfo& device = call.device();
  if (prefers_short_kv(p, device) && !p.batch_invariant) return {true};
  if (const int shift = preferred_parts_shift(p, device); shift > 0) return {true, 0, false, shift};
  if (!may_prefill(p)) return {false};
  const bool splits = call.has_workspace() && prefers_split_prefill(p, most_rows, device);
  // Lower tiles are faster if they still all run at once. Parts do so anyway.
  const bool is_low = splits ? p.num_tokens * p.gqa_ratio <= kSm80PrefillRows * p.num_seqs
                             : is_one_wave(p, kSm80PrefillRows, device) || most_queries(p) == 1;
  const int rows = is_low ? kSm80PrefillRows : most_rows;
  const bool stages = call.has_workspace() && staged_slabs(p, rows, device) > 0 &&
                      std::min(p.max_kv_len, p.window) >= kTuning.least_staged_keys;
  return {false, rows, splits, 0, stages};
}

std::vector<Option> all_options(const AttentionParams& p, int most_rows, const DeviceInfo& device) {
  std::vector<Option> options;
  for (int shift = 0; shift <= most_parts_shift(p, device); ++shift)
    options.push_back({true, 0, false, shift});
  if (!may_prefill(p)) options.push_back({false});
  for (int rows = most_rows; may_prefill(p) && rows >= kSm80PrefillRows; rows /= 2) {
    for (const bool splits : {false, true}) {
      if (splits && !can_split_prefill(p, device)) continue;
      options.push_back({false, rows, splits});
      if (staged_slabs(p, rows, device) > 0) options.push_back({false, rows, splits, 0, true});
    }
  }
  return options;
}

PortableParams plan_portable(const AttentionParams& given, const Call& call, Arena& arena) {
  PortableParams p{given};
  if (call.device().tier == Tier::cpu || !call.has_workspace() || p.batch_invariant) return p;
  const int64_t ctas = int64_t{kTuning.portable_ctas_per_sm} * call.device().num_units;
  const int steps = ceil_div(std::min(p.max_kv_len, p.window), kPortableKeys);
  const int64_t parts = std::min<int64_t>(ctas / std::max<int64_t>(p.num_row_blocks(), 1), steps);
  if (parts <= 1) return p;
  const size_t rows = parts * p.num_tokens * p.num_kv_heads * p.gqa_ratio;
  return {given, static_cast<int>(parts), arena.take<OnlineSoftmax>(rows),
          arena.take<float>(rows * p.value_dim)};
}

Staging plan_staging(const AttentionParams& p, int slabs, Arena& arena) {
  const int64_t head_bytes = int64_t{2} * p.head_dim, row_bytes = head_bytes * p.num_kv_heads;
  const int64_t bytes = row_bytes * slabs * kStagedSlab;
  const auto cache = [&] {
    return Cache{arena.take<char>(bytes), bytes, row_bytes, head_bytes, {}};
  };
  return {slabs, arena.take<int>(p.num_seqs), cache(), cache()};
}

Partials plan_partials(const AttentionParams& p, int num_ctas, int per_cta, int max_rows,
                       Arena& arena) {
  const size_t rows = size_t{1} * num_ctas * per_cta * max_rows;
  return {num_ctas,
          per_cta,
          max_rows,
          arena.take<Merging>(num_ctas),
          arena.take<OnlineSoftmax>(rows),
          arena.take<float>(rows * p.value_dim)};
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
                                  std::min(plan.tile_rows, most_queries(p) * p.gqa_ratio), arena);
  }
  if (option.stages) plan.staging = plan_staging(p, staged_slabs(p, plan.tile_rows, device), arena);
  plan.heads_at_once =
      option.splits_prefill
          ? p.num_kv_heads
          : std::min(ceil_div(kTuning.prefill_waves * device.num_units, plan.max_tiles + 1),
                     p.num_kv_heads);
  const bool splits_itself =
      option.splits_prefill && p.is_wide() && !p.cu_seqlens_q.present &&
      p.num_seqs * ceil_div(int{p.gqa_ratio}, plan.tile_rows) <= kMostUnlistedBlocks;
  if (splits_itself) {
    // Parts may be as short as one step.
    if (p.is_latent) plan.least_part_keys = kSm90LatentKeys;
    if (plan.tile_rows <= WideHeads::kMostRows) plan.least_part_keys = WideHeads::kKeys;
    return plan;
  }
  if (option.splits_prefill || option.stages || p.num_seqs > 1 ||
      !is_one_wave(p, plan.tile_rows, device)) {
    plan.tiles = arena.take<PrefillTile>(plan.max_tiles);
    plan.queue = arena.take<TileQueue>(1);
  }
  return plan;
}

MergePartialsParams plan_merge(const PrefillParams& p) {
  const int rows = p.partials.max_rows * (p.is_wide() ? ceil_div(p.value_dim, 128) : 1);
  int shift = 0;
  while (kTuning.merged_rows << shift < rows) ++shift;
  return {p, p.partials, shift};
}

/// Hopper has kernels for MLA, absorbed and expanded, whose row blocks are the highest.
int most_wide_rows(const AttentionParams& p, const DeviceInfo& device) {
  if (device.tier < Tier::sm90) return WideHeads::kMostRows;
  if (p.is_latent) return kSm90LatentRows;
  return WideHeads(p).key_dim == WideHeads::kExpandedKeyDim ? kSm90PrefillRows
                                                            : WideHeads::kMostRows;
}

Option preferred_wide_option(const AttentionParams& p, const Call& call) {
  int rows = most_wide_rows(p, call.device());
  const int needed = most_queries(p) * p.gqa_ratio;
  const bool is_brief = p.is_latent && !p.batch_invariant &&
                        int64_t{p.num_seqs} * p.max_kv_len <= kTuning.brief_latents;
  if ((rows == WideHeads::kMostRows || is_brief) && needed <= WideHeads::kLeastRows)
    rows = WideHeads::kLeastRows;
  return {
      false, rows,
      call.has_workspace() && leaves_room(p, std::min(rows, std::max(needed, 1)), call.device())};
}

std::vector<Option> all_wide_options(const AttentionParams& p, const DeviceInfo& device) {
  std::vector<Option> options;
  for (int rows = WideHeads::kLeastRows; rows <= most_wide_rows(p, device); rows *= 2) {
    options.push_back({false, rows});
    if (can_split_prefill(p, device)) options.push_back({false, rows, true});
  }
  return options;
}

/// The models with an output gate have such heads.
bool can_gate(const AttentionParams& p, const DeviceInfo& device) {
  return device.tier == Tier::sm90 && !p.is_wide() && padded_head_dim(p) == kMaxNarrowHeadDim &&
         !p.bends_logits();
}

}  // namespace

bool run_attention(const Call& call, AttentionParams p) {
  const DeviceInfo& device = call.device();
  p.batch_invariant = device.batch_invariant;
  if (!suits_tensor_cores(p, device)) {
    takes_shortcut(Choice::attention, {"tensor_cores", false, false}, "portable");
    call.run([&](Arena& arena) {
      return [params = plan_portable(p, call, arena)](const Launch& launch) {
        launch_best(kPortableKernels, params, launch);
      };
    });
    return false;
  }
  const PrefillKernel& narrow = select_kernel(kPrefillKernels, PrefillParams{}, device);
  const int rows = narrow.tile_rows;
  p.short_rows = short_rows_of(p, rows, device);
  const Option option = choose(
      Choice::attention,
      p.is_wide() ? preferred_wide_option(p, call) : preferred_option(p, rows, call),
      [=] { return p.is_wide() ? all_wide_options(p, device) : all_options(p, rows, device); });
  if (option.is_short_kv || !can_gate(p, device)) p.gate = {};
  if (option.is_short_kv) {
    call.launch([&](const Launch& launch) {
      launch_kernel(option.parts_shift > 0 ? kClusterKernel : kShortKvKernel,
                    plan_short_kv(p, option.parts_shift), launch);
    });
    return false;
  }

  const Kernel<PrefillParams>* kernel = &narrow;
  if (p.is_latent && p.is_wide()) kernel = &kLatentKernel;
  if (p.is_wide() && option.prefill_rows <= WideHeads::kMostRows) kernel = &kWideKernel;
  const bool prefills = option.prefill_rows > 0;
  call.run([&](Arena& arena) {
    const PrefillParams prefill =
        prefills ? plan_prefill(p, option, device, arena) : PrefillParams{};
    const bool splits = !prefills || !prefill.takes_all();
    const SplitKvParams split_kv = splits ? plan_split_kv(p, device, arena) : SplitKvParams{};
    return [=](const Launch& launch) {
      if (prefill.tiles) launch_kernel(kListKernel, prefill, launch);
      if (option.stages) launch_kernel(kStageKernel, prefill, launch);
      if (prefills) launch_kernel(*kernel, prefill, launch);
      if (prefill.ctas_per_head > 0) launch_kernel(kMergeKernel, plan_merge(prefill), launch);
      if (splits) launch_kernel(kSplitKvKernel, split_kv, launch);
    };
  });
  return p.gate.data != nullptr;
}

}  // namespace opforge
