// What both bindings need to refuse an argument by its name.
#pragma once

#include <string>
#include <string_view>

#include "opforge/moe.h"

namespace opforge {

/// An argument's place in a signature such as "relu(Tensor(a!) out, Tensor x, float slope=0)".
struct Site {
  std::string_view signature;
  size_t index;

  std::string op() const { return std::string(signature.substr(0, signature.find('('))); }

  [[noreturn]] void refuse(const std::string& complaint) const {
    std::string_view rest = signature.substr(0, signature.rfind(" ->"));
    rest = rest.substr(0, rest.size() - 1);
    for (size_t i = 0; i < index; ++i) rest.remove_prefix(rest.find(',') + 1);
    rest = rest.substr(0, rest.find_first_of(",="));
    throw InvalidArgument(op() + ": " + std::string(rest.substr(rest.find_last_of(" (") + 1)) +
                          " must " + complaint);
  }
};

/// The option that users call `name`.
template <class Option>
Option parse(const std::string& name, Site site) {
  if constexpr (std::is_same_v<Option, Activation>) {
    if (name == "silu") return Activation::silu;
    if (name == "gelu") return Activation::gelu;
    if (name == "gelu_tanh") return Activation::gelu_tanh;
    if (name == "clamped_swiglu") return Activation::clamped_swiglu;
    site.refuse("be 'silu', 'gelu', 'gelu_tanh' or 'clamped_swiglu', got '" + name + "'");
  } else if constexpr (std::is_same_v<Option, Int4Layout>) {
    if (name == "gptq") return Int4Layout::gptq;
    if (name == "gptq_v2") return Int4Layout::gptq_v2;
    if (name == "awq") return Int4Layout::awq;
    if (name == "compressed_tensors") return Int4Layout::compressed_tensors;
    site.refuse("be 'gptq', 'gptq_v2', 'awq' or 'compressed_tensors', got '" + name + "'");
  } else {
    if (name == "softmax") return Scoring::softmax;
    if (name == "sigmoid") return Scoring::sigmoid;
    site.refuse("be 'softmax' or 'sigmoid', got '" + name + "'");
  }
}

}  // namespace opforge
