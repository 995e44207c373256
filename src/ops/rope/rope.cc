#include "opforge/rope.h"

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
                              const PrologueOptions& options) {
  call.require(key_cache.rank == 4 && key_cache.size(3) > 0,
               "key_cache must have 4 dimensions, the last not empty, got shape ",
               Shape(key_cache));
  const int64_t head_dim = key_cache.size(3);
  const Tensor q = split_heads(call, call.input("query", query), query, query, head_dim);
  const Tensor k = split_heads(call, call.input("key", key), key, query, head_dim);
  const Tensor v = split_heads(call, call.input("value", value).like(key), value, query, head_dim);
  const Tensor o = split_heads(call, call.output("out", out).like(query), out, query, head_dim);
  call.input("q_weight", options.q_weight).coefficients_for(q).shape({head_dim}).rows();
  call.input("k_weight", options.k_weight).coefficients_for(q).shape({head_dim}).rows();
  call.require(options.eps >= 0, "eps must be zero or more, got ", options.eps);
  return {check_rotary(call, q, positions, cos_sin_cache, options.is_neox, options.position_axes),
          check_cache_write(call, k, v, key_cache, value_cache, slot_mapping, options.k_scale,
                            options.v_scale),
          q.size(1),
          Rows(o),
          Rows(q),
          {Coefficients(options.q_weight), Coefficients(options.k_weight)},
          options.eps,
          options.weight_offset};
}

void qk_norm_rope_cache(const Context& ctx, const Tensor& out, const Tensor& query,
                        const Tensor& key, const Tensor& value, const Tensor& positions,
                        const Tensor& cos_sin_cache, const Tensor& key_cache,
                        const Tensor& value_cache, const Tensor& slot_mapping,
                        const PrologueOptions& options) {
  Call call(ctx, "qk_norm_rope_cache");
  const OptionalTensor values = value_cache;
  call.launch(kPrologueKernels,
              check_prologue(call, out, query, key, value, positions, cos_sin_cache, key_cache,
                             values, slot_mapping, options));
}

}  // namespace opforge
