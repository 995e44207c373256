#include "core/tape.h"

#include <cstring>

#include "core/common.h"

namespace opforge {

Tape*& Tape::recording() {
  thread_local Tape* tape = nullptr;
  return tape;
}

void Tape::add(ErasedKernel kernel, const void* params, size_t size, const Launch& launch) {
  const size_t first = params_.size();
  params_.resize(first + ceil_div(size, sizeof(Bytes::value_type)));
  std::memcpy(&params_[first], params, size);
  steps_.push_back({kernel, first, launch});
}

void* Tape::workspace(size_t bytes) {
  const size_t size = ceil_div(bytes, sizeof(Bytes::value_type));
  if (workspaces_.empty() || workspaces_.back().size() < size) workspaces_.emplace_back(size);
  return workspaces_.back().data();
}

void Tape::replay() const {
  for (const Step& step : steps_) step.kernel(&params_[step.first], step.launch);
}

void run_cpu_kernel(ErasedKernel kernel, const void* params, size_t size, const Launch& launch) {
  if (Tape* tape = Tape::recording()) tape->add(kernel, params, size, launch);
  kernel(params, launch);
}

}  // namespace opforge
