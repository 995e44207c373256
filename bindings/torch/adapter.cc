#include "adapter.h"

#include <dlfcn.h>

#include <algorithm>

namespace opforge::pytorch {
namespace {

using torch::headeronly::ScalarType;
using Library = torch::stable::detail::StableLibrary;

std::optional<DType> dtype_of(const TorchTensor& tensor) {
  static const std::pair<int32_t, DType> known[] = {
      {aoti_torch_dtype_bfloat16(), DType::bfloat16},
      {aoti_torch_dtype_float32(), DType::float32},
      {aoti_torch_dtype_float16(), DType::float16},
      {aoti_torch_dtype_int32(), DType::int32},
      {aoti_torch_dtype_int64(), DType::int64},
      {aoti_torch_dtype_float8_e4m3fn(), DType::float8_e4m3},
      {aoti_torch_dtype_uint8(), DType::uint8},
      {aoti_torch_dtype_bool(), DType::boolean}};
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [torch_code, dtype] : known) {
    if (code == torch_code) return dtype;
  }
  return {};
}

std::string dtype_name(const TorchTensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  const auto type = static_cast<ScalarType>(code);
  return type == ScalarType::Double ? "float64" : torch::headeronly::toString(type);
}

/// Found at run time, so that one binary serves PyTorch builds with and without CUDA.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(library ? dlsym(library, "aoti_torch_get_current_cuda_stream")
                                            : nullptr);
  }();
  void* stream = nullptr;
  if (getter == nullptr || getter(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw DeviceError("PyTorch did not give its current CUDA stream");
  }
  return stream;
}

TorchTensor allocate(size_t bytes, Device device) {
  const auto size = static_cast<int64_t>(bytes);
  const int64_t stride = 1;
  const int32_t type =
      device.type == DeviceType::cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), type, device.index,
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw DeviceError("out of memory for a workspace of " + std::to_string(bytes) + " bytes");
  }
  return TorchTensor(handle);
}

}  // namespace

Tensor Frame::view(const TorchTensor& tensor, Site site) {
  const std::optional<DType> dtype = dtype_of(tensor);
  if (!dtype) {
    site.refuse("have a float type of 32 bits or fewer, or int32, int64, uint8 or bool, got " +
                dtype_name(tensor));
  }
  const auto sizes = tensor.sizes();
  if (sizes.size() > kMaxRank) {
    site.refuse("have at most " + std::to_string(kMaxRank) + " dimensions, got " +
                std::to_string(sizes.size()));
  }
  Tensor view{tensor.data_ptr(), *dtype, {}, static_cast<int>(sizes.size())};
  if (tensor.is_cuda()) {
    view.device = {DeviceType::cuda, tensor.get_device_index()};
  } else if (!tensor.is_cpu()) {
    site.refuse("be on a CPU or a CUDA device, got another kind");
  }
  std::copy(sizes.begin(), sizes.end(), view.sizes.begin());
  std::copy_n(tensor.strides().begin(), view.rank, view.strides.begin());
  if (!device_) device_ = view.device;
  return view;
}

Context Frame::context() {
  const Device device = device_.value_or(Device{});
  return {device, device.type == DeviceType::cuda ? current_stream(device.index) : nullptr,
          [this, device](size_t bytes) {
            return workspace_.emplace(allocate(bytes, device)).data_ptr();
          }};
}

void define(const char* schema, void (*call)(StableIValue*, uint64_t, uint64_t)) {
  static Library schemas(Library::Kind::FRAGMENT, "opforge", "", __FILE__, __LINE__);
  static Library cpu(Library::Kind::IMPL, "opforge", "CPU", __FILE__, __LINE__);
  static Library cuda(Library::Kind::IMPL, "opforge", "CUDA", __FILE__, __LINE__);
  schemas.def(schema);
  const std::string name = Site{schema, 0}.op();
  cpu.impl(name.c_str(), call);
  cuda.impl(name.c_str(), call);
}

}  // namespace opforge::pytorch
