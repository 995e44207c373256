#include "opforge/rope.h"

#include "core/call.h"
#include "ops/rope/params.h"

namespace opforge {
namespace {

constexpr Kernel<RopeParams> kKernels[] = {OPFORGE_PORTABLE(rope)};

/// Checks `tensor`, and returns it as [num_tokens, heads, head_dim].
Tensor split_heads(Call& call, const char* name, const Tensor& tensor, const Tensor& query,
                   int64_t head_dim) {
  Argument& argument = call.output(name, tensor).floating().dtype(query.dtype).rank(2, 3).rows();
  if (tensor.rank == 3) {
    argument.shape({query.size(0), Argument::kAny, head_dim});
    return tensor;
  }
  argument.shape({query.size(0), Argument::kAny});
  call.require(tensor.size(1) % head_dim == 0, name, " must have a width that head_dim ", head_dim,
               " divides, got shape ", Shape(tensor));
  Tensor heads = unsqueeze(tensor, 1);
  heads.sizes = {tensor.size(0), tensor.size(1) / head_dim, head_dim};
  heads.strides[1] = head_dim;
  return heads;
}

}  // namespace

void rotary_embedding(const Context& ctx, const Tensor& positions, const Tensor& query,
                      const OptionalTensor& key, int64_t head_dim, const Tensor& cos_sin_cache,
                      bool is_neox, const OptionalTensor& position_axes) {
  Call call(ctx, "rotary_embedding");
  call.require(head_dim > 0, "head_dim must be positive, got ", head_dim);
  const Tensor query_heads = split_heads(call, "query", query, query, head_dim);
  const OptionalTensor key_heads =
      key ? split_heads(call, "key", *key, query, head_dim) : OptionalTensor();
  const int64_t num_tokens = query.size(0);

  call.input("cos_sin_cache", cos_sin_cache).coefficients_for(query).rank(2).rows();
  const int64_t rot = cos_sin_cache.size(1);
  call.require(rot > 0 && rot % 2 == 0 && rot <= head_dim,
               "cos_sin_cache must have an even width from 2 to head_dim ", head_dim, ", got ",
               rot);
  call.input("position_axes", position_axes).index().shape({rot / 2});
  call.require(position_axes || positions.rank != 2,
               "position_axes must be given for positions of shape ", Shape(positions),
               ", got none");
  Argument& argument = call.input("positions", positions).index();
  position_axes ? argument.shape({Argument::kAny, num_tokens}) : argument.shape({num_tokens});
  const Tensor by_axis = position_axes ? positions : unsqueeze(positions, 0);

  call.require_below("positions", call.visible_indices(positions), cos_sin_cache.size(0));
  if (position_axes) {
    call.require_below("position_axes", call.visible_indices(*position_axes), by_axis.size(0));
  }
  call.launch(kKernels,
              RopeParams{query.dtype, is_neox, num_tokens, rot / 2, cos_sin_cache.size(0),
                         by_axis.size(0), query_heads.size(1), key_heads ? key_heads->size(1) : 0,
                         Rows(query_heads), Rows(key_heads), Coefficients(cos_sin_cache),
                         Indices(by_axis), Indices(position_axes)});
}

}  // namespace opforge
