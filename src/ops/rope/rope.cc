#include "opforge/rope.h"

#include <algorithm>

#include "ops/cache/cache_write.h"
#include "ops/rope/prologue.h"

namespace opforge {
namespace {

constexpr int64_t kAny = Argument::kAny;
constexpr Kernel<RopeParams> kRopeKernels[] = {OPFORGE_PORTABLE(rope)};
constexpr Kernel<PrologueParams> kPrologueKernels[] = {OPFORGE_PORTABLE(prologue)};

/// Checks `tensor`, which is `argument`, and returns it as [num_tokens, heads, head_dim].
Tensor split_heads(const Call& call, Argument& argument, const Tensor& tensor, const Tensor& query,
                   int64_t head_dim) {
  argument.floating().dtype(query.dtype).rank(2, 3).rows();
  if (tensor.rank == 3) {
    argument.shape({query.size(0), kAny, head_dim});
    return tensor;
  }
  argument.shape({query.size(0), kAny});
  call.require(tensor.size(1) % head_dim == 0, argument.name(), " must have a width that head_dim ",
               head_dim, " divides, got shape ", Shape(tensor));
  return split_last(tensor, head_dim);
}

/// For `query` [num_tokens, heads, head_dim].
Rotary check_rotary(Call& call, const Tensor& query, const Tensor& positions,
                    const Tensor& cos_sin_cache, bool is_neox,
                    const OptionalTensor& position_axes) {
  call.input("cos_sin_cache", cos_sin_cache).coefficients_for(query).rank(2).rows();
  const int64_t rot = cos_sin_cache.size(1);
  call.require(rot > 0 && rot % 2 == 0 && rot <= query.size(2),
               "cos_sin_cache must have an even width from 2 to head_dim ", query.size(2), ", got ",
               rot);
  call.input("position_axes", position_axes).index().shape({rot / 2});
  call.require(position_axes || positions.rank != 2,
               "position_axes must be given for positions of shape ", Shape(positions),
               ", got none");
  Argument& argument = call.input("positions", positions).index();
  position_axes ? argument.shape({kAny, query.size(0)}) : argument.shape({query.size(0)});
  const Tensor by_axis = position_axes ? positions : unsqueeze(positions, 0);

  call.require_below("positions", call.visible_indices(positions), cos_sin_cache.size(0));
  if (position_axes) {
    call.require_below("position_axes", call.visible_indices(*position_axes), by_axis.size(0));
  }
  return {is_neox,
          rot / 2,
          cos_sin_cache.size(0),
          by_axis.size(0),
          Coefficients(cos_sin_cache),
          Indices(by_axis),
          Indices(position_axes)};
}

}  // namespace

void rotary_embedding(const Context& ctx, const Tensor& positions, const Tensor& query,
                      const OptionalTensor& key, int64_t head_dim, const Tensor& cos_sin_cache,
                      bool is_neox, const OptionalTensor& position_axes) {
  Call call(ctx, "rotary_embedding");
  call.require(head_dim > 0, "head_dim must be positive, got ", head_dim);
  const Tensor q = split_heads(call, call.output("query", query), query, query, head_dim);
  const OptionalTensor k =
      key ? split_heads(call, call.output("key", *key), *key, query, head_dim) : OptionalTensor();
  call.launch(kRopeKernels,
              RopeParams{check_rotary(call, q, positions, cos_sin_cache, is_neox, position_axes),
                         q.dtype, q.size(0), q.size(1), k ? k->size(1) : 0, Rows(q), Rows(k)});
}

PrologueParams check_prologue(Call& call, const Tensor& out, const Tensor& query, const Tensor& key,
                              const Tensor& value, const Tensor& positions,
                              const Tensor& cos_sin_cache, const Tensor& key_cache,
                              const OptionalTensor& value_cache, const Tensor& slot_mapping,
                              const PrologueOptions& options, const OptionalTensor& v_weight) {
  const auto width_of = [&](const char* name, const Tensor& cache) {
    call.require(cache.rank == 4 && in_range(cache.size(3) - 1, INT32_MAX), name,
                 " must have 4 dimensions, the last not empty, got shape ", Shape(cache));
    return cache.size(3);
  };
  const int64_t head_dim = width_of("key_cache", key_cache),
                value_dim = width_of("value_cache", value_cache.value_or(key_cache));
  const Tensor q = split_heads(call, call.input("query", query), query, query, head_dim);
  const Tensor k = split_heads(call, call.input("key", key), key, query, head_dim);
  std::vector<int64_t> shape = shape_of(key);
  shape.back() = shape.back() / head_dim * value_dim;
  const Tensor v =
      split_heads(call, call.input("value", value).shape(shape), value, query, value_dim);
  const Tensor o = split_heads(call, call.output("out", out).like(query), out, query, head_dim);
  call.require(greatest(q.size(0), greatest(q.size(1), k.size(1))) <= INT32_MAX,
               "there must be fewer than 2^31 tokens and heads, got shapes ", Shape(query), " and ",
               Shape(key));
  call.require(options.eps >= 0, "eps must be zero or more, got ", options.eps);

  PrologueParams p{
      check_rotary(call, q, positions, cos_sin_cache, options.is_neox, options.position_axes),
      check_cache_write(call, k, v, key_cache, value_cache, slot_mapping, options.k_scale,
                        options.v_scale),
      Heads(o),
      {},
      vector_of(o),
      options.eps,
      options.weight_offset};
  const auto check_side = [&](int side, const Tensor& x, const char* name,
                              const OptionalTensor& weight) {
    call.input(name, weight).coefficients_for(q).shape({x.size(2)}).rows();
    p.sides[side] = {Heads(x), static_cast<int>(x.size(1)), static_cast<int>(x.size(2)),
                     Coefficients(weight)};
    p.vector = std::min({p.vector, vector_of(x), p.sides[side].weight.vector});
  };
  check_side(p.kQueries, q, "q_weight", options.q_weight);
  check_side(p.kKeys, k, "k_weight", options.k_weight);
  check_side(p.kValues, v, "v_weight", v_weight);
  p.vector =
      std::min({p.vector, p.cache.sides[0].vector, p.cache.sides[1].vector, p.rotary.table.vector});
  return p;
}

void qk_norm_rope_cache(const Context& ctx, const Tensor& out, const Tensor& query,
                        const Tensor& key, const Tensor& value, const Tensor& positions,
                        const Tensor& cos_sin_cache, const Tensor& key_cache,
                        const Tensor& value_cache, const Tensor& slot_mapping,
                        const PrologueOptions& options) {
  qk_norm_rope_cache_ex(ctx, out, query, key, value, positions, cos_sin_cache, key_cache,
                        value_cache, slot_mapping, options, {});
}

void qk_norm_rope_cache_ex(const Context& ctx, const Tensor& out, const Tensor& query,
                           const Tensor& key, const Tensor& value, const Tensor& positions,
                           const Tensor& cos_sin_cache, const Tensor& key_cache,
                           const Tensor& value_cache, const Tensor& slot_mapping,
                           const PrologueOptions& options, const OptionalTensor& v_weight) {
  Call call(ctx, "qk_norm_rope_cache");
  const OptionalTensor values = value_cache;
  call.launch(kPrologueKernels,
              check_prologue(call, out, query, key, value, positions, cos_sin_cache, key_cache,
                             values, slot_mapping, options, v_weight));
}

}  // namespace opforge
