// Turns a function of the C++ API into one of the C API.
#pragma once

#include <tuple>

#include "opforge/c_api.h"
#include "site.h"

namespace opforge::c {

/// Records the exception that is being handled for opforge_last_error().
opforge_status fail() noexcept;

template <class Work>
opforge_status guarded(Work work) noexcept {
  try {
    work();
    return OPFORGE_OK;
  } catch (...) {
    return fail();
  }
}

template <class T>
T& required(T* pointer, Site site) {
  if (pointer == nullptr) site.refuse("not be NULL");
  return *pointer;
}

Device device_of(opforge_device device, Site site);
Tensor tensor_of(const opforge_tensor& tensor, Site site);
Context context_of(const opforge_context& ctx, Site site);

/// Copies an options struct of any release, which starts with its size, or leaves the defaults for
/// null. Fields that this release lacks must be zero.
opforge_status read_options(void* known, size_t size, const void* given,
                            const char* signature) noexcept;

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

/// The T that a C argument stands for.
template <class T, class Argument>
T convert(Argument argument, [[maybe_unused]] Site site) {
  if constexpr (kIsOptional<T>) {
    return argument ? T(convert<typename T::value_type>(argument, site)) : T();
  } else if constexpr (std::is_same_v<T, Context>) {
    return context_of(required(argument, site), site);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return tensor_of(required(argument, site), site);
  } else if constexpr (std::is_same_v<T, std::vector<Tensor>>) {
    T tensors;
    for (size_t i = 0; i < argument.count; ++i)
      tensors.push_back(tensor_of((&required(argument.tensors, site))[i], site));
    return tensors;
  } else if constexpr (std::is_enum_v<T>) {
    return parse<T>(&required(argument, site), site);
  } else if constexpr (std::is_pointer_v<Argument>) {
    return *argument;
  } else {
    static_assert(std::is_same_v<T, Argument>, "c_api.h and the C++ API differ");
    return argument;
  }
}

/// `signature` names the operator and all of its arguments.
template <class... Parameters, class... Arguments>
opforge_status call(void (*function)(Parameters...), const char* signature,
                    Arguments... arguments) noexcept {
  return guarded([&] {
    size_t index = 0;  // Braces evaluate from left to right.
    std::apply(function, std::tuple<std::decay_t<Parameters>...>{convert<std::decay_t<Parameters>>(
                             arguments, Site{signature, index++})...});
  });
}

}  // namespace opforge::c
