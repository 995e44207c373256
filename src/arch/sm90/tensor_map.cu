#include "arch/sm90/tensor_map.h"

#include <string>

#include "arch/simt/launch.cuh"

namespace opforge::sm90 {
namespace {

/// Looked up at run time, so that the library loads on a machine without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  simt::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                               cudaEnableDefault, nullptr),
              "looking up the driver");
  if (function == nullptr) throw DeviceError("the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, std::initializer_list<TensorMapDim> dims) {
  static const auto encode = find_encoder();
  cuuint64_t sizes[5], strides[5];
  cuuint32_t boxes[5], steps[5];
  cuuint32_t rank = 0;
  for (const TensorMapDim& dim : dims) {
    sizes[rank] = dim.size;
    strides[rank] = dim.size > 1 ? dim.stride * 2 : 16;
    boxes[rank] = dim.box;
    steps[rank++] = 1;
  }
  const CUtensorMapSwizzle swizzle = boxes[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : boxes[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes,
                  strides + 1, boxes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread has no context until the runtime has done some work on it.
    int device = 0;
    simt::check(cudaGetDevice(&device), "reading the current device");
    simt::check(cudaSetDevice(device), "selecting the device");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw DeviceError("CUDA failed while describing a tensor to TMA: error " +
                      std::to_string(status));
  }
  return map;
}

}  // namespace opforge::sm90
