// One call of an operator: check the arguments, plan, take the workspace, launch.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>
#include <vector>

#include "core/arena.h"
#include "core/gpu.h"
#include "core/kernel.h"
#include "core/views.h"
#include "opforge/context.h"

namespace opforge {

class Call;

/// Chained checks on one tensor argument. All of them pass for an absent one.
class Argument {
 public:
  Argument& dtype(std::initializer_list<DType> allowed);
  Argument& dtype(DType allowed) { return dtype({allowed}); }
  Argument& floating() { return dtype({DType::float32, DType::float16, DType::bfloat16}); }
  Argument& index() { return dtype({DType::int32, DType::int64}); }
  /// The dtypes that may stand beside activations `x`.
  Argument& coefficients_for(const Tensor& x);

  Argument& rank(int lowest, int highest);
  Argument& rank(int exactly) { return rank(exactly, exactly); }
  /// A size of kAny matches every size.
  Argument& shape(const std::vector<int64_t>& sizes);
  /// The dtype and shape of `other`.
  Argument& like(const Tensor& other) { return dtype(other.dtype).shape(shape_of(other)); }
  /// In the last dimension, if there is one.
  Argument& unit_stride();
  Argument& rows() { return rank(1, kMaxRank).unit_stride(); }

  /// Lets this output be exactly `input`, for working in place.
  Argument& may_alias(const Tensor& input);
  Argument& may_alias(const OptionalTensor& input) { return input ? may_alias(*input) : *this; }

  const char* name() const { return name_; }

  static constexpr int64_t kAny = -1;

 private:
  friend class Call;
  Argument(const Call& call, const char* name, const Tensor* tensor, bool is_output)
      : call_(&call), name_(name), tensor_(tensor), is_output_(is_output) {}

  const Call* call_;
  const char* name_;
  const Tensor* tensor_;
  bool is_output_;
  const Tensor* aliases_[2] = {};
};

class Call {
 public:
  Call(const Context& ctx, const char* op);

  // Each registers a tensor, which must outlive the call, and checks its device. The reference is
  // valid until the next one is registered.
  Argument& input(const char* name, const Tensor& t) { return add(name, &t, false); }
  Argument& output(const char* name, const Tensor& t) { return add(name, &t, true); }
  Argument& input(const char* name, const OptionalTensor& t) { return add(name, get(t), false); }
  Argument& output(const char* name, const OptionalTensor& t) { return add(name, get(t), true); }

  /// Unless `condition` holds, throws InvalidArgument with the operator's name and `parts`.
  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (condition) return;
    std::ostringstream message;
    ((message << op_ << ": ") << ... << parts);
    throw InvalidArgument(message.str());
  }

  /// The values of an index tensor in row-major order, on the CPU or when debugging. Otherwise
  /// none: a GPU's indices stay there, and its kernels skip the bad ones.
  std::vector<int64_t> visible_indices(const Tensor& indices) const;
  void require_below(const char* name, const std::vector<int64_t>& indices, int64_t limit) const;
  /// Negative indices may repeat.
  void require_distinct(const char* name, std::vector<int64_t> indices) const;
  /// For the bounds of packed sequences.
  void require_offsets(const char* name, const Tensor& offsets, int64_t limit) const;

  const DeviceInfo& device() const { return launch_.device; }

  /// A program may give none to a call that has never needed any. Faster plans must then give way.
  bool has_workspace() const { return ctx_.workspace != nullptr; }

  /// `plan(arena)` takes what scratch memory it needs and returns the work, a callable taking the
  /// Launch. It is called once more after the workspace is known. Empty outputs need no work.
  template <class Plan>
  void run(Plan&& plan) const {
    if (!check_outputs()) return;
    Arena counter;
    const auto work = plan(counter);
    Arena arena(counter.used() > 0 ? take_workspace(counter.used()) : nullptr);
    if (ctx_.dry_run) return;
    const gpu::Guard guard(ctx_.device);
    counter.used() > 0 ? plan(arena)(launch_) : work(launch_);
  }

  /// For work that needs no scratch memory.
  template <class Work>
  void launch(Work&& work) const {
    run([&](Arena&) { return work; });
  }

  template <class Params, size_t kCount>
  void launch(const Kernel<Params> (&kernels)[kCount], const Params& params) const {
    launch([&](const Launch& launch) { launch_best(kernels, params, launch); });
  }

  /// For an operator that is made of others: `steps` takes what passes between them from the arena,
  /// and calls them with the context. It is first run dry, so that all their checks come first.
  void compose(const std::function<void(const Context&, Arena&)>& steps) const;

 private:
  static const Tensor* get(const OptionalTensor& tensor) { return tensor ? &*tensor : nullptr; }
  Argument& add(const char* name, const Tensor* tensor, bool is_output);
  /// Refuses overlap, and returns whether any output has elements.
  bool check_outputs() const;
  void* take_workspace(size_t bytes) const;

  const Context& ctx_;
  const char* op_;
  Launch launch_;
  std::vector<Argument> arguments_;
};

/// Prints a shape in a message.
struct Shape {
  const int64_t* sizes;
  size_t rank;

  explicit Shape(const Tensor& tensor) : sizes(tensor.sizes.data()), rank(tensor.rank) {}
  Shape(const int64_t* sizes, size_t rank) : sizes(sizes), rank(rank) {}
};

std::ostream& operator<<(std::ostream& stream, Shape shape);
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace opforge
