#include "core/call.h"

#include <algorithm>

#include "core/choice.h"
#include "core/overlap.h"
#include "core/tape.h"

namespace opforge {
namespace {

thread_local std::vector<std::string_view> launched;
thread_local bool is_composing = false;

}  // namespace

const std::vector<std::string_view>& last_kernels() { return launched; }

void record_kernel(const char* name) {
  if (std::find(launched.begin(), launched.end(), name) == launched.end()) {
    launched.emplace_back(name);
  }
}

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  for (size_t dim = 0; dim < shape.rank; ++dim) {
    if (dim > 0) stream << ", ";
    shape.sizes[dim] == Argument::kAny ? stream << '*' : stream << shape.sizes[dim];
  }
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.type == DeviceType::cpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

Argument& Argument::dtype(std::initializer_list<DType> allowed) {
  if (!tensor_ || std::count(allowed.begin(), allowed.end(), tensor_->dtype) > 0) return *this;
  std::string names;
  for (const DType dtype : allowed)
    names += (names.empty() ? "" : " or ") + std::string(name_of(dtype));
  call_->require(false, name_, " must have dtype ", names, ", got ", name_of(tensor_->dtype));
  return *this;
}

Argument& Argument::coefficients_for(const Tensor& x) {
  return x.dtype == DType::float32 ? dtype(x.dtype) : dtype({x.dtype, DType::float32});
}

Argument& Argument::rank(int lowest, int highest) {
  if (!tensor_ || (tensor_->rank >= lowest && tensor_->rank <= highest)) return *this;
  const std::string range = lowest == highest ? "" : " to " + std::to_string(highest);
  call_->require(false, name_, " must have ", lowest, range, " dimensions, got shape ",
                 Shape(*tensor_));
  return *this;
}

Argument& Argument::shape(const std::vector<int64_t>& sizes) {
  if (!tensor_) return *this;
  const bool matches = std::equal(
      sizes.begin(), sizes.end(), tensor_->sizes.begin(), tensor_->sizes.begin() + tensor_->rank,
      [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; });
  call_->require(matches, name_, " must have shape ", Shape(sizes.data(), sizes.size()), ", got ",
                 Shape(*tensor_));
  return *this;
}

Argument& Argument::unit_stride() {
  if (!tensor_ || tensor_->rank == 0) return *this;
  call_->require(tensor_->stride(-1) == 1 || tensor_->size(-1) == 1 || tensor_->numel() == 0, name_,
                 " must have stride 1 in its last dimension, got ", tensor_->stride(-1));
  return *this;
}

Argument& Argument::may_alias(const Tensor& input) {
  aliases_[aliases_[0] ? 1 : 0] = &input;
  return *this;
}

Call::Call(const Context& ctx, const char* op)
    : ctx_(ctx), op_(op), launch_{describe(ctx.device), ctx.stream} {
  const Settings& limits = settings();
  require(ctx.device.type == DeviceType::cpu || limits.max_tier != Tier::cpu,
          "tensors must be on the cpu while the tier is capped at cpu, got ", ctx.device);
  DeviceInfo& device = launch_.device;
  device.tier = std::min(device.tier, limits.max_tier);
  device.isa = std::min(device.isa, limits.max_isa);
  device.dependent_launch &= limits.dependent_launch;
  device.batch_invariant = limits.batch_invariant;
  launch_.constant_weights = limits.constant_weights && device.dependent_launch;
  arguments_.reserve(12);
  if (!is_composing) launched.clear();
  begin_plan(op, is_composing);
}

Argument& Call::add(const char* name, const Tensor* tensor, bool is_output) {
  if (tensor) {
    require(in_range(tensor->rank, kMaxRank + 1), name, " must have at most ", kMaxRank,
            " dimensions, got ", tensor->rank);
    require(tensor->device == ctx_.device, name, " must be on ", ctx_.device, ", got ",
            tensor->device);
#ifdef OPFORGE_NO_GPU_FLOAT16
    require(tensor->dtype != DType::float16 || ctx_.device.type == DeviceType::cpu, name,
            " is float16, which this build lacks on a GPU: build with OPFORGE_GPU_FLOAT16=ON");
#endif
    for (int dim = 0; dim < tensor->rank; ++dim) {
      require(tensor->size(dim) >= 0 && tensor->stride(dim) >= 0, name,
              " must have no negative size or stride, got size ", tensor->size(dim), " and stride ",
              tensor->stride(dim), " in dimension ", dim);
    }
    require(tensor->data != nullptr || tensor->numel() == 0 || ctx_.dry_run, name,
            " must have data, got a null pointer");
  }
  return arguments_.emplace_back(Argument(*this, name, tensor, is_output));
}

bool Call::check_outputs() const {
  bool has_work = false;
  for (const Argument& output : arguments_) {
    if (!output.is_output_ || !output.tensor_) continue;
    const Tensor& tensor = *output.tensor_;
    has_work |= tensor.numel() > 0;
    require(!may_overlap_itself(tensor), output.name_, " must not overlap itself, got shape ",
            Shape(tensor), " with strides ", Shape(tensor.strides.data(), tensor.rank));
    if (tensor.data == nullptr) continue;  // A dry run needs no memory.
    for (const Argument& other : arguments_) {
      if (!other.tensor_ || (other.is_output_ && &other >= &output)) continue;
      const bool may_alias =
          other.tensor_ == output.aliases_[0] || other.tensor_ == output.aliases_[1];
      if (may_alias && same_view(tensor, *other.tensor_)) continue;
      require(!may_overlap(tensor, *other.tensor_), output.name_, " must not overlap ", other.name_,
              may_alias ? " unless they are the same view" : "", ", but they share memory");
    }
  }
  return has_work;
}

void* Call::take_workspace(size_t bytes) const {
  bytes += Arena::kAlignment;
  Tape* tape = Tape::recording();
  if (tape && ctx_.device.type == DeviceType::cpu && !ctx_.dry_run && !is_composing)
    return tape->workspace(bytes);
  void* workspace = nullptr;
  try {
    if (ctx_.workspace) workspace = ctx_.workspace(bytes);
  } catch (const InvalidArgument& error) {
    require(false, error.what());
  }
  const bool may_lack = ctx_.dry_run && (has_workspace() || !is_composing);
  require(workspace != nullptr || may_lack, "workspace must hold ", bytes, " bytes, got none");
  return workspace;
}

void Call::compose(const std::function<void(const Context&, Arena&)>& steps) const {
  const auto run_steps = [&](const Context& inner, Arena& arena) {
    const struct Composing {
      Composing() { is_composing = true; }
      ~Composing() { is_composing = false; }
    } composing;
    try {
      steps(inner, arena);
    } catch (const InvalidArgument& error) {
      require(false, std::strchr(error.what(), ' ') + 1);  // Under this operator's name.
    }
  };
  const bool has_work = check_outputs();
  Arena counter(ctx_.device);
  const size_t inner_bytes = workspace_size(ctx_.device, [&](Context dry) {
    if (has_work && !has_workspace() && !ctx_.dry_run) dry.workspace = nullptr;
    run_steps(dry, counter);
  });
  if (!has_work) return;
  counter.take(inner_bytes);
  Arena arena(counter.used() > 0 ? take_workspace(counter.used()) : nullptr, ctx_.device);
  if (ctx_.dry_run) return;
  Context inner{ctx_.device, ctx_.stream};
  if (inner_bytes > 0) inner.workspace = fixed_workspace(arena.take(inner_bytes), inner_bytes);
  run_steps(inner, arena);
}

std::vector<int64_t> Call::visible_indices(const Tensor& indices) const {
  const bool on_gpu = ctx_.device.type != DeviceType::cpu;
  if (ctx_.dry_run || indices.numel() == 0 || (on_gpu && !settings().debug)) return {};

  const Offsets offsets(indices, indices.rank);
  Indices source;
  source.data = indices.data;
  source.is_wide = indices.dtype == DType::int64;
  std::vector<int64_t> staging;
  if (on_gpu) {
    staging.resize(offsets(indices.numel() - 1) + 1);
    const gpu::Guard guard(ctx_.device);
    const size_t bytes = staging.size() * size_of(indices.dtype);
    if (!gpu::read_back(staging.data(), indices.data, bytes, ctx_.stream)) return {};
    source.data = staging.data();
  }
  std::vector<int64_t> values(indices.numel());
  for (int64_t i = 0; i < indices.numel(); ++i) values[i] = source.at(offsets(i));
  return values;
}

void Call::require_below(const char* name, const std::vector<int64_t>& indices,
                         int64_t limit) const {
  for (const int64_t index : indices) {
    require(index < limit, name, " must hold indices below ", limit, ", got ", index);
  }
}

void Call::require_distinct(const char* name, std::vector<int64_t> indices) const {
  std::sort(indices.begin(), indices.end());
  const auto repeat =
      std::adjacent_find(std::lower_bound(indices.begin(), indices.end(), 0), indices.end());
  if (repeat != indices.end()) {
    require(false, name, " must name each destination once, got ", *repeat, " twice");
  }
}

void Call::require_offsets(const char* name, const Tensor& offsets, int64_t limit) const {
  int64_t previous = 0;
  for (const int64_t offset : visible_indices(offsets)) {
    require(offset >= previous && offset <= limit, name, " must rise from 0 or more to at most ",
            limit, ", got ", offset, " after ", previous);
    previous = offset;
  }
}

}  // namespace opforge
