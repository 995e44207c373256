// Turns a function of the C++ API into a PyTorch operator, over the stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "opforge/opforge.h"
#include "site.h"

namespace opforge::pytorch {

using TorchTensor = torch::stable::Tensor;

/// The state of one call: its device is that of its first tensor.
class Frame {
 public:
  Tensor view(const TorchTensor& tensor, Site site);
  /// On PyTorch's current stream, with a workspace from PyTorch's allocator.
  Context context();

 private:
  std::optional<Device> device_;
  std::optional<TorchTensor> workspace_;
};

/// How PyTorch passes a parameter of type T (`Boxed`), and how that becomes a T.
template <class T>
struct Parameter {
  using Boxed = std::conditional_t<std::is_enum_v<T>, std::string,
                                   std::conditional_t<std::is_same_v<T, float>, double, T>>;
  static T convert(const Boxed& value, Frame& /*frame*/, [[maybe_unused]] Site site) {
    if constexpr (std::is_enum_v<T>) {
      return parse<T>(value, site);
    } else {
      return static_cast<T>(value);
    }
  }
};

template <class T>
struct Parameter<std::optional<T>> {
  using Boxed = std::optional<typename Parameter<T>::Boxed>;
  static std::optional<T> convert(const Boxed& value, Frame& frame, Site site) {
    return value ? Parameter<T>::convert(*value, frame, site) : std::optional<T>();
  }
};

template <>
struct Parameter<Tensor> {
  using Boxed = TorchTensor;
  static Tensor convert(const Boxed& value, Frame& frame, Site site) {
    return frame.view(value, site);
  }
};

template <>
struct Parameter<std::vector<Tensor>> {
  using Boxed = std::vector<TorchTensor>;
  static std::vector<Tensor> convert(const Boxed& values, Frame& frame, Site site) {
    std::vector<Tensor> views;
    for (const TorchTensor& value : values) views.push_back(frame.view(value, site));
    return views;
  }
};

template <auto kFunction>
struct Operator;

template <class... Args, void (*kFunction)(const Context&, Args...)>
struct Operator<kFunction> {
  static inline const char* schema = nullptr;

  static void call(StableIValue* stack, uint64_t /*num_args*/, uint64_t /*num_outputs*/) {
    unbox_and_call(stack, std::index_sequence_for<Args...>{});
  }

 private:
  template <class Arg>
  using P = Parameter<std::decay_t<Arg>>;

  template <size_t... kIndex>
  static void unbox_and_call(StableIValue* stack, std::index_sequence<kIndex...> /*indices*/) {
    // Take ownership of the whole stack before anything can throw.
    const std::tuple<typename P<Args>::Boxed...> boxed{
        torch::stable::detail::to<typename P<Args>::Boxed>(stack[kIndex])...};
    Frame frame;
    const std::tuple<std::decay_t<Args>...> args{
        P<Args>::convert(std::get<kIndex>(boxed), frame, Site{schema, kIndex})...};
    kFunction(frame.context(), std::get<kIndex>(args)...);
  }
};

/// Registers a kernel for CPU and CUDA tensors.
void define(const char* schema, void (*call)(StableIValue*, uint64_t, uint64_t));

/// `schema` lists the parameters of kFunction that follow the context.
template <auto kFunction>
void bind(const char* schema) {
  Operator<kFunction>::schema = schema;
  define(schema, &Operator<kFunction>::call);
}

}  // namespace opforge::pytorch
