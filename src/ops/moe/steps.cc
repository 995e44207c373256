#include "ops/moe/steps.h"

#include "ops/elementwise/movement.h"

namespace opforge {
namespace {

/// Of the sort, measured on an H100.
constexpr struct {
  int one_launch_chunks = 8;  ///< Up to here every CTA counts all slots.
  int most_chunks = 64;       ///< Every CTA reads every chunk's histogram.
} kTuning;

}  // namespace

SortParams plan_sort(const Routing& routing, void* src_to_dst, const Tensor& dst_to_src,
                     const Tensor& counts, const DeviceInfo& device, Arena& arena) {
  SortParams p{};
  p.routing = routing;
  p.num_slots = static_cast<int32_t>(dst_to_src.numel());
  p.src_to_dst = static_cast<int32_t*>(src_to_dst);
  p.dst_to_src = static_cast<int32_t*>(dst_to_src.data);
  p.counts = static_cast<int32_t*>(counts.data);
  const bool are_few = p.num_slots <= kTuning.one_launch_chunks * SortParams::kShortChunk;
  p.chunk_slots =
      are_few ? SortParams::kShortChunk
              : round_up(ceil_div(p.num_slots, kTuning.most_chunks), SortParams::kChunkStep);
  p.num_chunks = greatest(ceil_div(p.num_slots, p.chunk_slots), 1);
  if (!are_few && device.tier != Tier::cpu) {
    p.histograms = arena.take<int32_t>(int64_t{p.num_chunks} * (routing.num_experts + 1));
  }
  return p;
}

void check_routing(Call& call, const Tensor& logits, int64_t top_k, const TopkOptions& options) {
  const int64_t num_experts = logits.size(-1);
  const int64_t num_groups = options.num_groups;
  const int64_t top_groups = options.top_groups.value_or(num_groups);
  require_num_experts(call, "the last size of logits", num_experts);
  call.require(num_groups >= 1 && num_experts % num_groups == 0, "num_groups must divide the ",
               num_experts, " experts, got ", num_groups);
  call.require(top_groups >= 1 && top_groups <= num_groups, "top_groups must be from 1 to ",
               num_groups, ", got ", top_groups);
  const int64_t competing = num_experts / num_groups * top_groups;
  call.require(top_k >= 1 && top_k <= competing, "top_k must be from 1 to ", competing, ", got ",
               top_k);
  call.input("bias", options.bias).coefficients_for(logits).shape({num_experts}).rows();
}

TopkParams topk_params(const Tensor& topk_weights, const Tensor& topk_ids, const Tensor& logits,
                       const TopkOptions& options) {
  return {logits.dtype,
          count_rows(logits),
          static_cast<int>(logits.size(-1)),
          static_cast<int>(topk_ids.size(-1)),
          static_cast<int>(options.num_groups),
          static_cast<int>(options.top_groups.value_or(options.num_groups)),
          options.scoring == Scoring::sigmoid,
          options.renormalize,
          options.scale,
          Rows(topk_weights),
          Rows(topk_ids),
          Rows(logits),
          Coefficients(options.bias),
          {}};
}

void moe_topk(const Context& ctx, const Tensor& topk_weights, const Tensor& topk_ids,
              const Tensor& logits, int64_t top_k, const TopkOptions& options) {
  Call call(ctx, "moe_topk");
  call.input("logits", logits).floating().rows();
  check_routing(call, logits, top_k, options);
  std::vector<int64_t> shape = shape_of(logits);
  shape.back() = top_k;
  call.output("topk_weights", topk_weights).dtype(DType::float32).shape(shape).rows();
  call.output("topk_ids", topk_ids).dtype(DType::int32).shape(shape).rows();
  call.launch(kTopkKernels, topk_params(topk_weights, topk_ids, logits, options));
}

void moe_compute_index(const Context& ctx, const Tensor& src_to_dst, const Tensor& dst_to_src,
                       const Tensor& tokens_per_expert, const Tensor& topk_ids,
                       int64_t num_experts) {
  Call call(ctx, "moe_compute_index");
  call.input("topk_ids", topk_ids).index().rank(2);
  require_num_experts(call, "num_experts", num_experts);
  const int64_t num_slots = topk_ids.numel();
  call.require(num_slots < kMaxSlots, "topk_ids must have fewer than ", kMaxSlots,
               " elements, got ", num_slots);
  call.output("src_to_dst", src_to_dst).dtype(DType::int32).shape({num_slots}).rows();
  call.output("dst_to_src", dst_to_src).dtype(DType::int32).shape({num_slots}).rows();
  call.output("tokens_per_expert", tokens_per_expert)
      .dtype(DType::int32)
      .shape({num_experts})
      .rows();
  call.run([&](Arena& arena) {
    const SortParams p = plan_sort(routing_of(topk_ids, num_experts), src_to_dst.data, dst_to_src,
                                   tokens_per_expert, call.device(), arena);
    return [p](const Launch& launch) { launch_best(kSortKernels, p, launch); };
  });
}

void moe_expand(const Context& ctx, const Tensor& out, const Tensor& x, const Tensor& dst_to_src,
                int64_t top_k) {
  Call call(ctx, "moe_expand");
  call.input("x", x).floating().rank(2).rows();
  call.input("dst_to_src", dst_to_src).index().rank(1);
  call.require(top_k >= 1 && top_k <= kMaxExperts, "top_k must be from 1 to ", kMaxExperts,
               ", got ", top_k);
  call.output("out", out).dtype(x.dtype).shape({dst_to_src.size(0), x.size(1)}).rows();
  call.require_below("dst_to_src", call.visible_indices(dst_to_src), x.size(0) * top_k);
  call.launch([&](const Launch& launch) { launch_gather(launch, out, x, dst_to_src, top_k); });
}

void moe_combine(const Context& ctx, const Tensor& out, const Tensor& y,
                 const Tensor& topk_weights) {
  Call call(ctx, "moe_combine");
  call.input("y", y).floating().rank(2).rows();
  call.input("topk_weights", topk_weights).coefficients_for(y).rank(2).rows();
  call.require(y.size(0) == topk_weights.numel(), "y must have ", topk_weights.numel(),
               " rows, one per element of topk_weights, got ", y.size(0));
  call.output("out", out).dtype(y.dtype).shape({topk_weights.size(0), y.size(1)}).rows();
  Routing routing;
  routing.top_k = static_cast<int>(topk_weights.size(1));
  call.launch(kCombineKernels, CombineParams{y.dtype,
                                             out.size(0),
                                             out.size(1),
                                             Rows(out),
                                             Rows(y),
                                             routing,
                                             {Coefficients(topk_weights), {}}});
}

}  // namespace opforge
