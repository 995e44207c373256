// From run-time values to template arguments: each function calls a generic lambda with a tag.
#pragma once

#include <type_traits>

#include "core/number.h"
#include "opforge/tensor.h"

namespace opforge {

template <class T>
struct Type {
  using type = T;
};

template <class Tag>
using type_of = typename Tag::type;

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

template <class F>
void dispatch_16_bit([[maybe_unused]] DType dtype, F&& f) {
#if defined(__CUDACC__) && defined(OPFORGE_NO_GPU_FLOAT16)
  f(Type<BFloat16>{});  // Call::add has refused float16.
#else
  dtype == DType::float16 ? f(Type<Half>{}) : f(Type<BFloat16>{});
#endif
}

template <class F>
void dispatch_float(DType dtype, F&& f) {
  dtype == DType::float32 ? f(Type<float>{}) : dispatch_16_bit(dtype, f);
}

/// For moving elements without looking at them.
template <class F>
void dispatch_size(int bytes, F&& f) {
  if (bytes == 1) return f(Type<uint8_t>{});
  if (bytes == 2) return f(Type<uint16_t>{});
  if (bytes == 4) return f(Type<uint32_t>{});
  return f(Type<uint64_t>{});
}

/// Calls f(Constant<v>) for the listed v that equals `value`, or else for the last one.
template <auto kFirst, auto... kRest, class F>
void dispatch_value(decltype(kFirst) value, F&& f) {
  if constexpr (sizeof...(kRest) > 0) {
    if (value != kFirst) return dispatch_value<kRest...>(value, f);
  }
  f(Constant<kFirst>{});
}

}  // namespace opforge
