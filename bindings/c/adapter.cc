#include "adapter.h"

#include <algorithm>
#include <cstdio>

namespace opforge::c {
namespace {

static_assert(static_cast<int>(DType::float8_e4m3) == OPFORGE_FLOAT8_E4M3 &&
              static_cast<int>(DType::boolean) == OPFORGE_BOOL);

// Not a string, so that running out of memory can be reported.
thread_local char last_error[1024];

opforge_status record(opforge_status status, const char* message) {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

}  // namespace

opforge_status fail() noexcept {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return record(OPFORGE_INVALID_ARGUMENT, error.what());
  } catch (const DeviceError& error) {
    return record(OPFORGE_DEVICE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return record(OPFORGE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(OPFORGE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(OPFORGE_INTERNAL_ERROR, "an unknown exception");
  }
}

Device device_of(opforge_device device, Site site) {
  if (device.type == OPFORGE_CPU) return {};
  if (device.type == OPFORGE_CUDA && device.index >= 0) return {DeviceType::cuda, device.index};
  site.refuse("name a CPU or a CUDA device, got type " + std::to_string(device.type) +
              " and index " + std::to_string(device.index));
}

Tensor tensor_of(const opforge_tensor& tensor, Site site) {
  if (tensor.dtype < 0 || tensor.dtype > OPFORGE_BOOL)
    site.refuse("have an opforge_dtype, got " + std::to_string(tensor.dtype));
  if (tensor.rank < 0 || tensor.rank > kMaxRank) {
    site.refuse("have at most " + std::to_string(kMaxRank) + " dimensions, got " +
                std::to_string(tensor.rank));
  }
  if (tensor.rank > 0 && tensor.sizes == nullptr) site.refuse("have sizes, got NULL");
  Tensor view = Tensor::contiguous(tensor.data, static_cast<DType>(tensor.dtype),
                                   {tensor.sizes, tensor.sizes + tensor.rank},
                                   device_of(tensor.device, site));
  if (tensor.strides) std::copy_n(tensor.strides, tensor.rank, view.strides.begin());
  return view;
}

Context context_of(const opforge_context& ctx, Site site) {
  const Device device = device_of(ctx.device, site);
  if (!ctx.workspace_needed && ctx.workspace_bytes == 0) return {device, ctx.stream};
  if (!ctx.workspace_needed)
    return {device, ctx.stream, fixed_workspace(ctx.workspace, ctx.workspace_bytes)};
  const auto measure = [most = ctx.workspace_needed](size_t bytes) -> void* {
    *most = std::max(*most, bytes);
    return nullptr;
  };
  return {device, nullptr, measure, /*dry_run=*/true};
}

opforge_status read_options(void* known, size_t size, const void* given,
                            const char* signature) noexcept {
  return guarded([&] {
    if (given == nullptr) return;
    const Site site{signature, 0};
    const size_t given_size = *static_cast<const size_t*>(given);
    const auto* bytes = static_cast<const char*>(given);
    if (given_size < sizeof(size_t))
      site.refuse("have its size set, got " + std::to_string(given_size));
    if (given_size > size &&
        std::any_of(bytes + size, bytes + given_size, [](char byte) { return byte != 0; }))
      site.refuse("set no field that this release of the library lacks");
    std::copy_n(bytes, std::min(size, given_size), static_cast<char*>(known));
  });
}

}  // namespace opforge::c

const char* opforge_last_error() { return opforge::c::last_error; }
