#include <algorithm>

#include "core/choice.h"
#include "opforge/elementwise.h"
#include "ops/attention/fused/params.h"
#include "ops/attention/paged.h"
#include "ops/attention/plan.h"
#include "ops/rope/prologue.h"

namespace opforge {
namespace {

/// Measured on an H100.
constexpr struct {
  /// One cluster for each sequence saves a launch, which is worth so many steps of a CTA.
  int most_lone_steps = 2;
  /// Dealing evens the sequences out only if there are so many clusters for each.
  int least_dealt_share = 2;
} kTuning;

constexpr Kernel<FusedDecodeParams> kKernel{"attention_fused_sm90",
                                            OPFORGE_SM90(fused_decode_sm90)};

struct Option {
  int cluster_shift = 0;  ///< 0 for the three operators.
  bool is_dealt = false;

  std::string name() const {
    if (cluster_shift == 0) return "unfused";
    return is_dealt ? "dealt" : "cluster" + std::to_string(1 << cluster_shift);
  }
};

constexpr Option kDealt{1, true};
constexpr int kMostClusterShift = 4;

bool can_fuse(const FusedDecodeParams& p, const OptionalTensor& gate, const DeviceInfo& device) {
  const PrologueParams& prologue = p.prologue;
  const int vector = least(prologue.vector, gate ? vector_of(*gate) : kMaxVector);
  return can_run(kKernel, p, device) && p.dtype != DType::float32 && !p.is_fp8 && p.softcap == 0 &&
         !p.cu_seqlens_q.present && p.num_seqs > 0 && p.max_kv_len > 0 && p.gqa_ratio > 0 &&
         p.aligned && vector >= 8 && p.head_dim == padded_head_dim(p) &&
         p.block_size % p.kTileKeys == 0 && prologue.rotary.num_axes <= p.kMostAxes &&
         prologue.rotary.num_frequencies % (p.head_dim / p.kLanesPerHead) == 0;
}

/// By their registers.
int resident_ctas(const FusedDecodeParams& p, const DeviceInfo& device) {
  return device.num_units * (p.head_dim > 128 ? 1 : 2);
}

int dealt_clusters(const FusedDecodeParams& p, const DeviceInfo& device) {
  return std::min((resident_ctas(p, device) >> kDealt.cluster_shift) / p.head_groups,
                  p.kMostDealtClusters);
}

bool can_deal(const FusedDecodeParams& p, const DeviceInfo& device) {
  return p.num_seqs <= p.kMostDealtSeqs &&
         dealt_clusters(p, device) >= kTuning.least_dealt_share * p.num_seqs;
}

Option preferred_option(const FusedDecodeParams& p, const DeviceInfo& device) {
  const int64_t clusters = int64_t{p.num_seqs} * p.head_groups;
  // Large clusters leave some SMs of each GPC unused.
  const int ctas = resident_ctas(p, device) * 3 / 4;
  int shift = kMostClusterShift;
  while (shift > 0 && clusters << shift > ctas) --shift;
  if (shift > 0 && std::min(p.max_kv_len, p.window) <= kTuning.most_lone_steps * p.kStepKeys
                                                           << shift)
    return {shift};
  return can_deal(p, device) ? kDealt : Option{};
}

std::vector<Option> all_options(const FusedDecodeParams& p, const DeviceInfo& device) {
  std::vector<Option> options;
  for (int shift = 0; shift <= kMostClusterShift; ++shift) options.push_back({shift});
  if (can_deal(p, device)) options.push_back(kDealt);
  return options;
}

/// The fused kernel takes the new key from its registers, and so relies on this.
void check_slots(const Call& call, const AttentionParams& p, const Tensor& slot_mapping,
                 const Tensor& block_table, const Tensor& seq_lens,
                 const OptionalTensor& cu_seqlens_q) {
  const std::vector<int64_t> slots = call.visible_indices(slot_mapping);
  if (slots.empty()) return;
  const std::vector<int64_t> lengths = call.visible_indices(seq_lens),
                             table = call.visible_indices(block_table),
                             offsets = cu_seqlens_q ? call.visible_indices(*cu_seqlens_q)
                                                    : std::vector<int64_t>();
  for (int s = 0; s < p.num_seqs; ++s) {
    const int64_t begin = cu_seqlens_q ? offsets[s] : s,
                  end = cu_seqlens_q ? offsets[s + 1] : s + 1;
    for (int64_t token = std::max(begin, end - lengths[s]); token < end; ++token) {
      const int64_t position = lengths[s] - (end - token);
      const int64_t place =
          table[s * block_table.size(1) + position / p.block_size] * p.block_size +
          position % p.block_size;
      call.require(slots[token] < 0 || slots[token] == place, "slot_mapping must give token ",
                   token, " its place in block_table, ", place, ", or a negative slot, got ",
                   slots[token]);
    }
  }
}

}  // namespace

void qk_norm_rope_attention(const Context& ctx, const Tensor& out, const Tensor& query,
                            const Tensor& key, const Tensor& value, const Tensor& positions,
                            const Tensor& cos_sin_cache, const Tensor& key_cache,
                            const Tensor& value_cache, const Tensor& slot_mapping,
                            const Tensor& block_table, const Tensor& seq_lens,
                            const OptionalTensor& cu_seqlens_q,
                            const RopeAttentionOptions& options) {
  AttentionOptions attention;
  attention.scale = options.scale;
  attention.window = options.window;
  attention.softcap = options.softcap;
  attention.sinks = options.sinks;
  attention.k_scale = options.prologue.k_scale;
  attention.v_scale = options.prologue.v_scale;
  const OptionalTensor no_lse, values = value_cache;

  // To attention the caches are inputs, so it checks them apart.
  Call reading(ctx, "qk_norm_rope_attention"), call(ctx, "qk_norm_rope_attention");
  call.input("query", query).rank(3);
  call.input("key", key).rank(3);
  call.input("gate", options.gate).like(query).rows();
  call.input("block_table", block_table);
  call.input("seq_lens", seq_lens);
  call.input("cu_seqlens_q", cu_seqlens_q);
  call.input("sinks", options.sinks);
  const PrologueParams prologue =
      check_prologue(call, out, query, key, value, positions, cos_sin_cache, key_cache, values,
                     slot_mapping, options.prologue, options.v_weight);
  const AttentionParams paged =
      check_paged(reading, out, no_lse, "query", query, key_cache, value_cache, block_table,
                  seq_lens, cu_seqlens_q, attention);
  check_slots(call, paged, slot_mapping, block_table, seq_lens, cu_seqlens_q);

  const int groups = ceil_div(int{paged.gqa_ratio}, FusedDecodeParams::kRows);
  FusedDecodeParams p{paged, prologue, Divisor(groups),
                      Divisor(int64_t{groups} * paged.num_kv_heads)};
  if (options.gate && vector_of(*options.gate) >= 8) p.gate = Heads(*options.gate);
  const DeviceInfo& device = call.device();
  const bool fuses = can_fuse(p, options.gate, device);
  const Option option = choose(
      Choice::rope_attention,
      fuses && !device.batch_invariant ? preferred_option(p, device) : Option{},
      [p, device, fuses] { return fuses ? all_options(p, device) : std::vector<Option>(1); });
  if (option.cluster_shift > 0) {
    p.cluster_shift = option.cluster_shift;
    p.clusters = option.is_dealt ? dealt_clusters(p, device) : p.num_seqs;
    return call.run([&](Arena& arena) {
      if (p.is_dealt()) {
        const size_t rows = size_t{1} * p.clusters * p.head_groups * p.kRows;
        p.states = arena.take<OnlineSoftmax>(rows);
        p.acc = arena.take<float>(rows * p.head_dim);
      }
      return [p](const Launch& launch) { launch_kernel(kKernel, p, launch); };
    });
  }
  call.compose([&](const Context& inner, Arena& arena) {
    const Tensor q = arena.take_tensor(query.dtype, shape_of(query));
    qk_norm_rope_cache_ex(inner, q, query, key, value, positions, cos_sin_cache, key_cache,
                          value_cache, slot_mapping, options.prologue, options.v_weight);
    Call attending(inner, "paged_attention");
    AttentionParams rotated = check_paged(attending, out, no_lse, "q", q, key_cache, value_cache,
                                          block_table, seq_lens, cu_seqlens_q, attention);
    rotated.gate = p.gate;
    if (!run_attention(attending, rotated) && options.gate)
      sigmoid_gate(inner, out, out, *options.gate);
  });
}

}  // namespace opforge
