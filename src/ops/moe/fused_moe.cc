#include <functional>
#include <optional>

#include "ops/elementwise/movement.h"
#include "ops/gemm/gemv/tuning.h"
#include "ops/gemm/plan.h"
#include "ops/gemm/problem.h"
#include "ops/moe/combine_gemm.h"
#include "ops/moe/direct.h"
#include "ops/moe/steps.h"

namespace opforge {
namespace {

constexpr int64_t kAny = Argument::kAny;

/// Measured on an H100.
constexpr struct {
  /// Without a sort, an expert is read again for each token that takes it. That is the faster way
  /// while there are so many experts for each slot, and no option beyond so many tokens.
  int direct_experts_per_slot = 4, most_direct_tokens = 64;
  int64_t most_direct_4bit_bytes = 128 << 20;  ///< With more, the 4-bit GEMV pays for the sort.
  int widest_ordered = 2048;                   ///< Of the experts whose rows one warp reads alone.
  int l2_per_shared_expert = 4;                ///< So much of a shared expert is prefetched.
  /// Of the upcoming weights. More would hold the routing up, which takes longer with a sort.
  int l2_per_direct_prefetch = 8, l2_per_sorted_prefetch = 5, most_prefetching_tokens = 32;
  int l2_per_first_experts = 6;  ///< What the memory can deliver during a short sort.
  /// The combine takes in the shared expert's second GEMM if it has tiles enough and is short.
  int sms_per_combining_tile = 5, widest_combining = 4096;
  /// From these on, tokens are laid out in order first, for TMA to load.
  int expanding_width = 2048, expanding_rows = 64;
  int64_t gpu_piece_bytes = int64_t{1} << 30, cpu_piece_bytes = int64_t{1} << 28;
} kTuning;

/// The checked arguments, for all tokens or for a piece of them.
struct Layer {
  Tensor out, x;
  Weight w13, w2;
  Tensor topk_weights, topk_ids;
  MoeOptions options;
  ExpertExtras extras;

  int64_t num_tokens() const { return x.size(0); }
  int64_t hidden_size() const { return x.size(1); }
  int64_t top_k() const { return topk_ids.size(1); }
  int64_t width() const { return k_of(w2); }
  int64_t shared_width() const { return options.shared ? k_of(options.shared->w2) : 0; }

  Routing routing() const {
    Routing routing = routing_of(topk_ids, w13.size(0), options.expert_offset);
    routing.map = Indices(extras.expert_map);
    routing.map_size = extras.expert_map ? static_cast<int>(extras.expert_map->size(0)) : 0;
    return routing;
  }

  SlotWeights weights() const {
    return {Coefficients(topk_weights),
            Coefficients(options.shared ? options.shared->token_weights : OptionalTensor()),
            options.shared && options.shared->has_logits};
  }

  Layer piece(int64_t begin, int64_t length) const {
    Layer piece = *this;
    length = least(length, num_tokens() - begin);
    for (Tensor* t : {&piece.out, &piece.x, &piece.topk_weights, &piece.topk_ids}) {
      *t = slice(*t, 0, begin, length);
    }
    if (options.shared && options.shared->token_weights) {
      piece.options.shared->token_weights = slice(*options.shared->token_weights, 0, begin, length);
    }
    return piece;
  }
};

/// For a GEMV. Hopper's tiles prefetch for themselves, and the 4-bit GEMV starts on all experts at
/// once.
FirstExperts plan_first_experts(const GemmParams& up, const DeviceInfo& device) {
  const Weights& w = up.weight;
  const int64_t unit = w.format == Format::plain ? 2 : 1, row_bytes = w.bytes_of(up.k);
  if (!device.dependent_launch || up.hopper.weight_rows > 0 || !suits_tensor_cores(up) ||
      packing_of(w.format) == 4 || w.row_stride * unit != row_bytes)
    return {};
  const int64_t ctas = device.l2_bytes / kTuning.l2_per_first_experts / FirstExperts::kShare;
  return {static_cast<const char*>(w.data), w.group_stride * unit,
          static_cast<int>(least(row_bytes * up.weight_rows(), ctas * FirstExperts::kShare)),
          static_cast<int>(ctas)};
}

constexpr Kernel<CombineGemmParams> kCombineGemmKernel{"combine_gemm_sm90",
                                                       OPFORGE_SM90(combine_gemm_sm90)};

/// Of a shared expert's w2.
bool prefers_fused_combine(const GemmParams& p, const DeviceInfo& device) {
  const int64_t tiles =
      int64_t{ceil_div(p.num_rows, kCombineGemmTile)} * ceil_div(p.n, kCombineGemmTile);
  return tiles * kTuning.sms_per_combining_tile >= device.num_units &&
         p.k <= kTuning.widest_combining;
}

/// Sort the slots; multiply by w13, gathering rows and applying the activation; multiply by w2,
/// scattering rows back to slot order; add up each token's rows.
class SortedPipeline {
 public:
  SortedPipeline(const Layer& layer, const DeviceInfo& device, Arena& arena) : layer_(layer) {
    const DType dtype = layer.x.dtype;
    const int64_t num_slots = layer.topk_ids.numel();
    order_ = arena.take_tensor(DType::int32, {num_slots});
    const Tensor counts = arena.take_tensor(DType::int32, {layer.w13.size(0)});
    const Tensor activations = arena.take_tensor(dtype, {num_slots, layer.width()});
    y_ = arena.take_tensor(dtype, {num_slots, layer.hidden_size()});
    sort_ = plan_sort(layer.routing(), nullptr, order_, counts, device, arena);

    GemmParams up = gated_gemm(activations, layer.x, layer.w13);
    up.counts = Indices(counts);
    up.bias = Coefficients(layer.extras.w13_bias);
    // Tiles read each row once per run of weight rows. Where that is often, it pays to lay the rows
    // out in order first, in the memory that y does not need yet, and have TMA load them.
    expands_ = device.tier == Tier::sm90 && !layer.w13.scale &&
               layer.width() >= kTuning.expanding_width &&
               typical_rows(up) >= kTuning.expanding_rows;
    if (expands_) {
      up.x = Matrices(y_);
    } else {
      up.gather = static_cast<const int32_t*>(order_.data);
      up.gather_divisor = static_cast<int32_t>(layer.top_k());
    }
    GemmParams down = gemm_params(y_, activations, layer.w2);
    down.counts = up.counts;
    down.bias = Coefficients(layer.extras.w2_bias);
    down.scatter = Indices(order_);
    gemms_.reserve(4);
    const auto add_gemms = [&](Choice of_w13, const GemmParams& w13, Choice of_w2,
                               const GemmParams& w2) {
      GemmPlan& first = gemms_.emplace_back(w13, device, arena, of_w13);
      GemmPlan& second = gemms_.emplace_back(w2, device, arena, of_w2, &first);
      if (!device.batch_invariant) first.quantize_for(second);  // Only some tiles can.
    };
    add_gemms(Choice::w13, up, Choice::w2, down);
    for (int i = 0; i < 2 && device.tier != Tier::cpu; ++i)
      sort_.lists[i] = gemms_[i].hand_over_listing();

    if (const auto& shared = layer.options.shared) {
      const Tensor inner = arena.take_tensor(dtype, {layer.num_tokens(), layer.shared_width()});
      shared_y_ = arena.take_tensor(dtype, shape_of(layer.out));
      GemmParams shared_up = gated_gemm(inner, layer.x, shared->w13);
      GemmParams shared_down = gemm_params(*shared_y_, inner, shared->w2);
      shared_up.fp8_adds_no_launch = gemms_[0].params().weight.quantizes_activations;
      shared_down.fp8_adds_no_launch = prefers_fused_combine(shared_down, device);
      add_gemms(Choice::shared_w13, shared_up, Choice::shared_w2, shared_down);
      gemms_[2].share_tokens_of(gemms_[0]);
      fuses_combine_ = device.tier == Tier::sm90 && fuses_combine(device);
    }
    if (!sort_.histograms) sort_.first_experts = plan_first_experts(gemms_[0].params(), device);
  }

  void run(const Launch& launch) const {
    launch_best(kSortKernels, sort_, launch);
    if (expands_) launch_gather(launch, y_, layer_.x, order_, layer_.top_k());
    for (const GemmPlan& gemm : gemms_)
      fuses_combine_ && &gemm == &gemms_.back() ? gemm.prepare(launch) : gemm.run(launch);
    const CombineParams combine{
        y_.dtype, layer_.num_tokens(), layer_.hidden_size(), Rows(layer_.out),
        Rows(y_), layer_.routing(),    layer_.weights(),     Rows(shared_y_)};
    fuses_combine_ ? launch_kernel(kCombineGemmKernel, {gemms_.back().params(), combine}, launch)
                   : launch_best(kCombineKernels, combine, launch);
  }

 private:
  bool fuses_combine(const DeviceInfo& device) const {
    const GemmParams& p = gemms_.back().params();
    const bool can_run =
        gemms_.back().is_plain_wgmma() && p.n % 8 == 0 && vector_of(layer_.out) >= 8;
    const bool pays = prefers_fused_combine(p, device) && !is_forced(Choice::shared_w2);
    return takes_shortcut(Choice::combine, {"fused", can_run, pays, true}, "unfused");
  }

  GemmParams gated_gemm(const Tensor& out, const Tensor& x, const Weight& w13) const {
    GemmParams p = gemm_params(out, x, w13);
    p.gated = true;
    p.activation = layer_.options.activation;
    return p;
  }

  Layer layer_;
  Tensor order_, y_;
  OptionalTensor shared_y_;
  SortParams sort_{};
  bool expands_ = false, fuses_combine_ = false;
  std::vector<GemmPlan> gemms_;
};

/// The longest equal pieces whose intermediate rows stay within a fixed budget.
int64_t piece_length(const Layer& layer, const DeviceInfo& device) {
  const int64_t budget =
      device.tier == Tier::cpu ? kTuning.cpu_piece_bytes : kTuning.gpu_piece_bytes;
  const int64_t per_token = (layer.top_k() * (layer.width() + layer.hidden_size() + 8) +
                             layer.shared_width() + layer.hidden_size()) *
                            size_of(layer.x.dtype);
  const int64_t pieces = ceil_div(layer.num_tokens(), greatest<int64_t>(budget / per_token, 1));
  return ceil_div(layer.num_tokens(), pieces);
}

using Work = std::function<void(const Launch&)>;

Work sorted_work(const Layer& layer, const DeviceInfo& device, Arena& arena) {
  const int64_t length = piece_length(layer, device);
  size_t bytes = 0;
  for (const int64_t begin : {int64_t{0}, (layer.num_tokens() - 1) / length * length}) {
    Arena counter;
    const SortedPipeline measured(layer.piece(begin, length), device, counter);
    bytes = greatest(bytes, counter.used());
  }
  return [layer, length, workspace = arena.take(bytes)](const Launch& launch) {
    for (int64_t begin = 0; begin < layer.num_tokens(); begin += length) {
      Arena reused(workspace);
      SortedPipeline(layer.piece(begin, length), launch.device, reused).run(launch);
    }
  };
}

Experts experts_of(const Weight& w13, const Weight& w2, bool& aligned) {
  const Experts experts{Weights(w13), Weights(w2), static_cast<int>(k_of(w2))};
  aligned &=
      experts.w13.is_aligned(static_cast<int>(k_of(w13))) && experts.w2.is_aligned(experts.width);
  return experts;
}

constexpr Kernel<DirectParams> kDirectKernel{"moe_direct_sm80", OPFORGE_SM80(moe_direct_sm80)};

constexpr Kernel<DirectParams> kOrderedKernel{"moe_direct_ordered_sm90",
                                              OPFORGE_SM90(moe_direct_ordered_sm90)};

bool suits_ordered(const DirectParams& p, const DeviceInfo& device) {
  const Format format = p.routed.w13.format;
  // With e4m3 tokens, the rows of all of a token's experts are walked as one.
  const int64_t joined = round_up<int64_t>(p.activations_per_token(), kFp8SumsStep);
  const auto suits = [&](const Experts& experts) {
    const int64_t length = format == Format::plain ? experts.width : joined;
    return experts.w13.format == format && experts.w2.format == format &&
           experts.width <= kTuning.widest_ordered && experts.width % kWarpTileK == 0 &&
           can_keep_order(experts.w13, p.hidden_size, device) &&
           can_keep_order(experts.w2, static_cast<int>(length), device);
  };
  return p.choices_per_token() <= kMaxGemvWarps && suits(p.routed) &&
         (p.shared.width == 0 || suits(p.shared));
}

std::optional<DirectParams> plan_direct(const Layer& layer, int64_t all_experts,
                                        const DeviceInfo& device) {
  bool aligned = least(vector_of(layer.x), vector_dividing(layer.hidden_size())) >= 8;
  const auto& shared = layer.options.shared;
  DirectParams p{layer.x.dtype,
                 static_cast<int>(layer.num_tokens()),
                 static_cast<int>(layer.hidden_size()),
                 layer.options.activation,
                 layer.extras.w13_bias.has_value(),
                 layer.extras.w2_bias.has_value(),
                 Rows(layer.out),
                 Rows(layer.x),
                 layer.routing(),
                 layer.weights(),
                 experts_of(layer.w13, layer.w2, aligned),
                 shared ? experts_of(shared->w13, shared->w2, aligned) : Experts{},
                 nullptr};
  p.w13_bias = Coefficients(layer.extras.w13_bias);
  p.w2_bias = Coefficients(layer.extras.w2_bias);
  if (shared && device.dependent_launch) {
    const int64_t row_bytes = p.shared.w13.bytes_of(p.hidden_size);
    const int64_t rows =
        device.l2_bytes / kTuning.l2_per_shared_expert / greatest<int64_t>(row_bytes, 1);
    p.prefetched_w13_rows = static_cast<int>(least(rows, int64_t{2} * p.shared.width));
    p.prefetched_w2_rows = rows >= int64_t{3} * p.shared.width ? p.hidden_size : 0;
  }
  p.keeps_order = device.batch_invariant && suits_ordered(p, device);
  const int64_t slots = layer.topk_ids.numel(),
                expert_bytes = int64_t{3} * p.routed.width * p.routed.w13.bytes_of(p.hidden_size);
  const bool is_long = packing_of(p.routed.w13.format) == 4 &&
                       expert_bytes > kTuning.most_direct_4bit_bytes / greatest<int64_t>(slots, 1);
  const bool pays = layer.num_tokens() == 1 ||
                    (slots * kTuning.direct_experts_per_slot <= all_experts && !is_long);
  const bool can_run = device.tier >= kDirectKernel.tier && layer.x.dtype != DType::float32 &&
                       layer.top_k() <= 31 && aligned &&
                       (pays || layer.num_tokens() <= kTuning.most_direct_tokens);
  return takes_shortcut(Choice::moe, {"direct", can_run, pays, p.keeps_order}, "sorted")
             ? std::optional(p)
             : std::nullopt;
}

Work direct_work(DirectParams p, Arena& arena) {
  p.activations = arena.take<uint16_t>(p.num_tokens * p.activations_per_token());
  return [p](const Launch& launch) {
    launch_kernel(p.keeps_order ? kOrderedKernel : kDirectKernel, p, launch);
  };
}

/// Large weights' own kernel loads their first third of an L2 early.
Upcoming plan_upcoming(const OptionalTensor& weights, int64_t num_tokens, int l2_per_prefetch,
                       const DeviceInfo& device) {
  if (!weights || !is_contiguous(*weights) || !device.dependent_launch ||
      num_tokens > kTuning.most_prefetching_tokens)
    return {};
  const int64_t size = weights->numel() * size_of(weights->dtype), l2 = device.l2_bytes;
  const int64_t skipped = (3 * size > 2 * l2 ? l2 / 3 : 0) & -int64_t{Upcoming::kPiece};
  const auto first = skipped + static_cast<int64_t>(-reinterpret_cast<uintptr_t>(weights->data) %
                                                    Upcoming::kPiece);
  const int64_t pieces = least(size - first, l2 / l2_per_prefetch) / Upcoming::kPiece;
  if (pieces <= 0 || weights->data == nullptr) return {};
  return {static_cast<const char*>(weights->data) + first, static_cast<int>(pieces)};
}

void require_width(const Call& call, const char* name, const Weight& w13) {
  const int64_t rows = w13.size(-2);
  call.require(rows > 0 && rows % 2 == 0 && greatest(rows, w13.size(-1)) < kMaxGemmSize, name,
               " must have an even, positive number of rows and sizes below ", kMaxGemmSize,
               ", got shape ", Shape(w13));
}

/// All but the routing.
void check_layer(Call& call, const Tensor& out, const Tensor& x, const Weight& w13,
                 const Weight& w2, const MoeOptions& options, const ExpertExtras& extras) {
  call.input("x", x).floating().rank(2).rows();
  const int64_t hidden_size = x.size(1);
  check_weight(call, "w13", "w13.scale", w13, x, {kAny, kAny, hidden_size});
  require_num_experts(call, "the first size of w13", w13.size(0));
  require_width(call, "w13", w13);
  check_weight(call, "w2", "w2.scale", w2, x, {w13.size(0), hidden_size, w13.size(1) / 2});
  call.require(options.expert_offset >= 0, "expert_offset must not be negative, got ",
               options.expert_offset);
  call.input("w13_bias", extras.w13_bias).coefficients_for(x).shape(shape_of(w13, 1)).rows();
  call.input("w2_bias", extras.w2_bias).coefficients_for(x).shape(shape_of(w2, 1)).rows();
  call.input("expert_map", extras.expert_map).index().rank(1);
  if (extras.expert_map) {
    call.require(options.expert_offset == 0, "expert_offset must be 0 beside an expert_map, got ",
                 options.expert_offset);
    require_num_experts(call, "the size of expert_map", extras.expert_map->size(0));
    call.require_below("expert_map", call.visible_indices(*extras.expert_map), w13.size(0));
  }
  if (const auto& shared = options.shared) {
    check_weight(call, "shared.w13", "shared.w13.scale", shared->w13, x, {kAny, hidden_size});
    require_width(call, "shared.w13", shared->w13);
    check_weight(call, "shared.w2", "shared.w2.scale", shared->w2, x,
                 {hidden_size, shared->w13.size(0) / 2});
    Argument& weights =
        call.input("shared.token_weights", shared->token_weights).coefficients_for(x);
    const bool is_column = shared->token_weights && shared->token_weights->rank == 2;
    is_column ? weights.shape({x.size(0), 1}) : weights.shape({x.size(0)});
  }
  call.output("out", out).like(x).rows().may_alias(x);
}

}  // namespace

void fused_moe(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& w13,
               const Weight& w2, const Tensor& topk_weights, const Tensor& topk_ids,
               const MoeOptions& options) {
  fused_moe_ex(ctx, out, x, w13, w2, topk_weights, topk_ids, options, {});
}

void fused_moe_ex(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& w13,
                  const Weight& w2, const Tensor& topk_weights, const Tensor& topk_ids,
                  const MoeOptions& options, const ExpertExtras& extras) {
  Call call(ctx, "fused_moe");
  check_layer(call, out, x, w13, w2, options, extras);
  call.input("topk_ids", topk_ids).index().shape({x.size(0), kAny});
  call.require(topk_ids.size(1) >= 1 && topk_ids.size(1) <= kMaxExperts,
               "topk_ids must have from 1 to ", kMaxExperts, " columns, got ", topk_ids.size(1));
  call.input("topk_weights", topk_weights).coefficients_for(x).shape(shape_of(topk_ids)).rows();

  const Layer layer{out, x, w13, w2, topk_weights, topk_ids, options, extras};
  const std::optional<DirectParams> direct = plan_direct(layer, w13.size(0), call.device());
  call.run([&](Arena& arena) {
    return direct ? direct_work(*direct, arena) : sorted_work(layer, call.device(), arena);
  });
}

void routed_moe(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& w13,
                const Weight& w2, const Tensor& logits, int64_t top_k, bool renormalize,
                const MoeOptions& options) {
  TopkOptions routing;
  routing.renormalize = renormalize;
  routed_moe_ex(ctx, out, x, w13, w2, logits, top_k, routing, options, {});
}

void routed_moe_ex(const Context& ctx, const Tensor& out, const Tensor& x, const Weight& w13,
                   const Weight& w2, const Tensor& logits, int64_t top_k,
                   const TopkOptions& routing, const MoeOptions& options,
                   const ExpertExtras& extras, const OptionalTensor& upcoming,
                   const OptionalTensor& expert_scales) {
  Call call(ctx, "routed_moe");
  check_layer(call, out, x, w13, w2, options, extras);
  call.input("upcoming", upcoming);
  call.input("logits", logits).coefficients_for(x).shape({x.size(0), kAny}).rows();
  check_routing(call, logits, top_k, routing);
  call.input("expert_scales", expert_scales)
      .coefficients_for(logits)
      .shape({logits.size(1)})
      .rows();
  call.require(!extras.expert_map || extras.expert_map->size(0) == logits.size(1),
               "expert_map must have an entry for each of the ", logits.size(1), " logits, got ",
               extras.expert_map ? extras.expert_map->size(0) : 0);

  call.run([&](Arena& arena) -> Work {
    const std::vector<int64_t> shape{x.size(0), top_k};
    const Tensor weights = arena.take_tensor(DType::float32, shape),
                 ids = arena.take_tensor(DType::int32, shape);
    const Layer layer{out, x, w13, w2, weights, ids, options, extras};
    std::optional<DirectParams> direct = plan_direct(layer, logits.size(1), call.device());
    TopkParams topk = topk_params(weights, ids, logits, routing);
    topk.expert_scales = Coefficients(expert_scales);
    const bool routes_itself = direct && logits.size(1) <= DirectParams::kMostLogits &&
                               (logits.dtype == DType::float32 || topk.is_plain_softmax());
    // A large shared expert keeps the memory busy during the routing by itself.
    if (!routes_itself || !options.shared || direct->prefetched_w2_rows > 0) {
      const int l2_per_prefetch =
          routes_itself ? kTuning.l2_per_direct_prefetch : kTuning.l2_per_sorted_prefetch;
      topk.upcoming = plan_upcoming(upcoming, x.size(0), l2_per_prefetch, call.device());
    }
    if (routes_itself) {
      direct->topk = topk;
      return direct_work(*direct, arena);
    }
    const Work mix =
        direct ? direct_work(*direct, arena) : sorted_work(layer, call.device(), arena);
    return [topk, mix](const Launch& launch) {
      launch_best(kTopkKernels, topk, launch);
      mix(launch);
    };
  });
}

}  // namespace opforge
