// How kernels see tensors: plain structs that pass by value to host and device code.
#pragma once

#include "core/common.h"
#include "core/number.h"
#include "opforge/tensor.h"

namespace opforge {

/// Maps a flat index over some dimensions to an offset. Dimensions are stored innermost first, and
/// merged wherever their strides allow, so most tensors need one multiplication.
struct Offsets {
  int rank = 1;
  int64_t sizes[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {};

  Offsets() = default;
  /// Over the first `num_dims` dimensions of `tensor`.
  Offsets(const Tensor& tensor, int num_dims);

  OPFORGE_INLINE int64_t operator()(int64_t index) const {
    if (rank == 1) return index * strides[0];
    int64_t offset = 0;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int dim = 0; dim < rank; ++dim) {
      const int64_t outer = quotient(index, sizes[dim]);
      offset += (index - outer * sizes[dim]) * strides[dim];
      index = outer;
    }
    return offset;
  }
};

/// The longest vector that any kernel accesses at once, in bytes and so also in elements.
inline constexpr int kMaxVector = 16;

/// The longest vector, in elements, that divides `count`.
constexpr int vector_dividing(int64_t count) {
  const int64_t bits = count | kMaxVector;
  return static_cast<int>(bits & -bits);
}

/// The longest vector, in elements, that can be accessed at the start of every row of `tensor`.
int vector_of(const Tensor& tensor);

/// A tensor as a flat list of its rows. Default-constructed, it stands for an absent tensor.
struct Rows {
  void* data = nullptr;
  Offsets offsets;
  int vector = kMaxVector;

  Rows() = default;
  /// The last `row_rank` dimensions make up a row.
  explicit Rows(const Tensor& tensor, int row_rank = 1);
  explicit Rows(const OptionalTensor& tensor) : Rows(tensor ? Rows(*tensor) : Rows()) {}

  template <class T>
  OPFORGE_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + offsets(index);
  }
};

/// [num_tokens, num_heads] of rows, or of single values.
struct Heads {
  void* data = nullptr;
  int64_t token_stride = 0, head_stride = 0;

  Heads() = default;
  explicit Heads(const Tensor& tensor)
      : data(tensor.data), token_stride(tensor.stride(0)), head_stride(tensor.stride(1)) {}

  template <class T>
  OPFORGE_INLINE T* at(int token, int head) const {
    return static_cast<T*>(data) + token * token_stride + head * head_stride;
  }
};

/// Rows of weights, biases or tables, in the activations' type or in float32.
struct Coefficients {
  const void* data = nullptr;
  int64_t row_stride = 0;
  bool is_float = false;
  int vector = kMaxVector;

  Coefficients() = default;
  /// `row_stride` is the stride of the first dimension.
  explicit Coefficients(const OptionalTensor& tensor);

  template <class T>
  OPFORGE_INLINE const void* address(int64_t offset) const {
    return static_cast<const char*>(data) + offset * (is_float ? sizeof(float) : sizeof(T));
  }

  template <class T>
  OPFORGE_INLINE float at(int64_t offset) const {
    return is_float ? static_cast<const float*>(data)[offset]
                    : to_float(static_cast<const T*>(data)[offset]);
  }
};

/// An int32 or int64 tensor of one or two dimensions.
struct Indices {
  const void* data = nullptr;
  int64_t row_stride = 1;
  int64_t column_stride = 0;
  bool present = false;
  bool is_wide = false;

  Indices() = default;
  explicit Indices(const OptionalTensor& tensor);

  OPFORGE_INLINE int64_t at(int64_t offset) const {
    return is_wide ? static_cast<const int64_t*>(data)[offset]
                   : static_cast<const int32_t*>(data)[offset];
  }
  OPFORGE_INLINE int64_t operator()(int64_t row, int64_t column = 0) const {
    return at(row * row_stride + column * column_stride);
  }

  /// An index on its way from memory. A GPU waits at the first use, and converting it is one.
  struct Pending {
    int64_t wide;
    int32_t narrow;

    OPFORGE_INLINE int64_t value() const { return wide + narrow; }
  };

  /// Zero if absent.
  OPFORGE_INLINE Pending fetch(int64_t row) const {
    return {present && is_wide ? static_cast<const int64_t*>(data)[row * row_stride] : 0,
            present && !is_wide ? static_cast<const int32_t*>(data)[row * row_stride] : 0};
  }
};

/// The number of rows: the product of all sizes but the last.
int64_t count_rows(const Tensor& tensor);

/// The sizes of `tensor`, less the last `dropped`.
std::vector<int64_t> shape_of(const Tensor& tensor, int dropped = 0);

/// `length` entries of dimension `dim`, from `begin`.
Tensor slice(Tensor tensor, int dim, int64_t begin, int64_t length);

/// `tensor` with a new dimension of size 1 at `dim`.
Tensor unsqueeze(Tensor tensor, int dim);

/// `tensor` with its last dimension, which has stride 1, cut into runs of `width`.
Tensor split_last(Tensor tensor, int64_t width);

/// `tensor` with two dimensions exchanged.
Tensor transpose(Tensor tensor, int a, int b);

/// `tensor` as [rows, width], if one stride can step through its rows.
OptionalTensor as_matrix(const Tensor& tensor);

/// Whether the elements lie in row-major order without gaps.
bool is_contiguous(const Tensor& tensor);

}  // namespace opforge
