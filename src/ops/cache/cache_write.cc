#include "ops/cache/cache_write.h"

#include "opforge/cache.h"

namespace opforge {
namespace {

constexpr Kernel<CacheWriteParams> kKernels[] = {OPFORGE_PORTABLE(cache_write)};

CacheSide side_of(Call& call, const Tensor& source, const Tensor& cache, const char* scale_name,
                  const OptionalTensor& scale) {
  return {Rows(source),
          cache.data,
          cache.stride(0),
          cache.stride(1),
          cache.stride(2),
          least(vector_of(source), vector_of(cache)),
          head_scales(call, scale_name, scale, cache)};
}

}  // namespace

CacheWriteParams check_cache_write(Call& call, const Tensor& key, const OptionalTensor& value,
                                   const Tensor& key_cache, const OptionalTensor& value_cache,
                                   const Tensor& slot_mapping, const OptionalTensor& k_scale,
                                   const OptionalTensor& v_scale) {
  call.output("key_cache", key_cache)
      .dtype({key.dtype, DType::float8_e4m3})
      .shape({Argument::kAny, Argument::kAny, key.size(1), key.size(2)})
      .rows();
  std::vector<int64_t> shape = shape_of(key_cache);
  shape.back() = value.value_or(key).size(2);
  call.output("value_cache", value_cache).dtype(key_cache.dtype).shape(shape).rows();
  call.require(value.has_value() == value_cache.has_value(),
               "value and value_cache must be given together, got only ",
               value ? "value" : "value_cache");
  call.require(value || !v_scale, "v_scale must come with value, got none");
  call.input("slot_mapping", slot_mapping).index().shape({key.size(0)});

  CacheWriteParams p{key.dtype,
                     key_cache.dtype != key.dtype,
                     key.size(0),
                     key.size(1),
                     key.size(2),
                     key_cache.size(1),
                     key_cache.size(0) * key_cache.size(1),
                     Indices(slot_mapping),
                     value ? 2 : 1,
                     {}};
  p.sides[1] = p.sides[0] = side_of(call, key, key_cache, "k_scale", k_scale);
  if (value) p.sides[1] = side_of(call, *value, *value_cache, "v_scale", v_scale);

  const std::vector<int64_t> slots = call.visible_indices(slot_mapping);
  call.require_below("slot_mapping", slots, p.num_slots);
  call.require_distinct("slot_mapping", slots);
  return p;
}

void reshape_paged_cache(const Context& ctx, const Tensor& key, const OptionalTensor& value,
                         const Tensor& key_cache, const OptionalTensor& value_cache,
                         const Tensor& slot_mapping, const OptionalTensor& k_scale,
                         const OptionalTensor& v_scale) {
  Call call(ctx, "reshape_paged_cache");
  call.input("key", key).floating().rank(3).rows();
  call.input("value", value).like(key).rows();
  call.launch(kKernels, check_cache_write(call, key, value, key_cache, value_cache, slot_mapping,
                                          k_scale, v_scale));
}

}  // namespace opforge
