#include "core/views.h"

#include <string>
#include <utility>

namespace opforge {

Tensor Tensor::contiguous(const void* data, DType dtype, const std::vector<int64_t>& sizes,
                          Device device) {
  if (sizes.size() > kMaxRank) {
    throw InvalidArgument("a tensor must have at most " + std::to_string(kMaxRank) +
                          " dimensions, got " + std::to_string(sizes.size()));
  }
  Tensor tensor{const_cast<void*>(data), dtype, device, static_cast<int>(sizes.size())};
  int64_t stride = 1;
  for (int dim = tensor.rank - 1; dim >= 0; --dim) {
    tensor.sizes[dim] = sizes[dim];
    tensor.strides[dim] = stride;
    stride *= sizes[dim];
  }
  return tensor;
}

Offsets::Offsets(const Tensor& tensor, int num_dims) {
  int used = 0;
  for (int dim = num_dims - 1; dim >= 0; --dim) {
    if (tensor.size(dim) <= 1) continue;
    if (used > 0 && tensor.stride(dim) == sizes[used - 1] * strides[used - 1]) {
      sizes[used - 1] *= tensor.size(dim);
    } else {
      sizes[used] = tensor.size(dim);
      strides[used++] = tensor.stride(dim);
    }
  }
  rank = greatest(used, 1);
}

int vector_of(const Tensor& tensor) {
  const int element = size_of(tensor.dtype);
  auto bits = reinterpret_cast<int64_t>(tensor.data);
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) {
    if (tensor.size(dim) > 1) bits |= tensor.stride(dim) * element;
  }
  // A longer vector is several accesses of kMaxVector bytes.
  const int bytes = vector_dividing(bits);
  return bytes == kMaxVector ? kMaxVector : greatest(bytes / element, 1);
}

Rows::Rows(const Tensor& tensor, int row_rank)
    : data(tensor.data), offsets(tensor, tensor.rank - row_rank), vector(vector_of(tensor)) {}

Coefficients::Coefficients(const OptionalTensor& tensor) {
  if (!tensor) return;
  data = tensor->data;
  row_stride = tensor->stride(0);
  is_float = tensor->dtype == DType::float32;
  vector = vector_of(*tensor);
}

Indices::Indices(const OptionalTensor& tensor) {
  if (!tensor) return;
  data = tensor->data;
  row_stride = tensor->stride(0);
  column_stride = tensor->rank > 1 ? tensor->stride(1) : 0;
  present = true;
  is_wide = tensor->dtype == DType::int64;
}

int64_t count_rows(const Tensor& tensor) {
  int64_t count = 1;
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) count *= tensor.size(dim);
  return count;
}

std::vector<int64_t> shape_of(const Tensor& tensor, int dropped) {
  return {tensor.sizes.begin(), tensor.sizes.begin() + (tensor.rank - dropped)};
}

Tensor slice(Tensor tensor, int dim, int64_t begin, int64_t length) {
  if (dim < 0) dim += tensor.rank;
  tensor.data =
      static_cast<char*>(tensor.data) + begin * tensor.stride(dim) * size_of(tensor.dtype);
  tensor.sizes[dim] = length;
  return tensor;
}

Tensor unsqueeze(Tensor tensor, int dim) {
  for (int i = tensor.rank++; i > dim; --i) {
    tensor.sizes[i] = tensor.sizes[i - 1];
    tensor.strides[i] = tensor.strides[i - 1];
  }
  tensor.sizes[dim] = 1;
  tensor.strides[dim] = 0;
  return tensor;
}

Tensor split_last(Tensor tensor, int64_t width) {
  const int last = tensor.rank++;
  tensor.sizes[last - 1] /= width;
  tensor.strides[last - 1] = width;
  tensor.sizes[last] = width;
  tensor.strides[last] = 1;
  return tensor;
}

Tensor transpose(Tensor tensor, int a, int b) {
  std::swap(tensor.sizes[a], tensor.sizes[b]);
  std::swap(tensor.strides[a], tensor.strides[b]);
  return tensor;
}

OptionalTensor as_matrix(const Tensor& tensor) {
  const Offsets rows(tensor, tensor.rank - 1);
  if (rows.rank > 1) return {};
  return Tensor{tensor.data,
                tensor.dtype,
                tensor.device,
                2,
                {count_rows(tensor), tensor.size(-1)},
                {rows.strides[0], tensor.stride(-1)}};
}

bool is_contiguous(const Tensor& tensor) {
  const Offsets all(tensor, tensor.rank);
  return all.rank == 1 && (all.sizes[0] == 1 || all.strides[0] == 1);
}

}  // namespace opforge
