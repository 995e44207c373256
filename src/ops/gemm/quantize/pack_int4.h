// Repacks a checkpoint's int4 tensors into the layout that formats/traits.h describes.
#pragma once

#include "core/kernel.h"
#include "ops/gemm/formats/weights.h"
#include "ops/gemm/quantize/nibbles.h"

namespace opforge {

/// A stored matrix as [along K, along N], whichever way it lies in memory.
struct StoredMatrix {
  const void* data = nullptr;
  int64_t k_stride = 0, n_stride = 0;

  StoredMatrix() = default;
  explicit StoredMatrix(const Tensor& t)
      : data(t.data), k_stride(t.stride(0)), n_stride(t.stride(1)) {}

  template <class T = uint32_t>
  OPFORGE_INLINE T at(int64_t k, int64_t n) const {
    return static_cast<const T*>(data)[k * k_stride + n * n_stride];
  }
};

struct PackInt4Params {
  /// The unit of work. Its rows share AWQ's words, and its columns lie in one group.
  static constexpr int kTileRows = 8, kTileColumns = 32;

  Int4Layout layout;
  DType scale_dtype;
  int64_t n, k;
  int64_t stored_group, packed_group;  ///< Columns for each scale, before and after.
  Matrices data, scale;
  StoredMatrix codes, zeros, scales;
  Indices order;

  /// Of 8 x 8 nibbles.
  static OPFORGE_INLINE void transpose(uint32_t (&words)[8]) {
    for (int i = 0; i < 4; ++i) exchange_bits(words[i], words[i + 4], 16, 0x0000ffff);
    for (int i = 0; i < 4; ++i)
      exchange_bits(words[i + i / 2 * 2], words[i + i / 2 * 2 + 2], 8, 0xff00ff);
    for (int i = 0; i < 4; ++i) exchange_bits(words[2 * i], words[2 * i + 1], 4, 0x0f0f0f0f);
  }

  OPFORGE_INLINE int64_t stored_column(int64_t column) const {
    const int64_t stored = order.present ? order(column) : column;
    return in_range(stored, k) ? stored : 0;
  }

  /// The words of eight columns, for `rows` rows.
  OPFORGE_INLINE void pack_words(int64_t row, int rows, int64_t column) const {
    uint32_t words[kTileRows] = {};
    if (layout == Int4Layout::awq) {
      uint32_t block[8];
      for (int j = 0; j < 8; ++j)
        block[nibble_of(j)] = codes.at(stored_column(column + j), row / 8);
      transpose(block);
      for (int r = 0; r < kTileRows; ++r) words[r] = block[nibble_of(r)];
    } else if (order.present) {
      for (int j = 0; j < 8; ++j) {
        const int64_t from = stored_column(column + j);
        for (int r = 0; r < rows; ++r)
          words[r] |= (codes.at(from / 8, row + r) >> from % 8 * 4 & 15) << 4 * nibble_of(j);
      }
    } else {
      for (int r = 0; r < rows; ++r) words[r] = interleave_nibbles(codes.at(column / 8, row + r));
    }
    for (int r = 0; r < rows; ++r)
      *reinterpret_cast<uint32_t*>(data.row<char>(0, row + r) + column / 2) = words[r];
  }

  OPFORGE_INLINE float stored_scale(int64_t group, int64_t row) const {
    if (scale_dtype == DType::float16) return to_float(scales.at<Half>(group, row));
    if (scale_dtype == DType::bfloat16) return to_float(scales.at<BFloat16>(group, row));
    return scales.at<float>(group, row);
  }

  OPFORGE_INLINE void pack_scales(int64_t row, int rows, int64_t index) const {
    const int64_t group = quotient(index * packed_group, stored_group);
    // The first GPTQ format subtracts from the whole word, so a zero of 0 borrows from the next.
    const uint32_t word =
        zeros.data ? zeros.at(group, row / 8) + (layout == Int4Layout::gptq ? 0x11111111u : 0)
                   : 0x88888888u;
    for (int r = 0; r < rows; ++r) {
      const uint32_t zero = word >> 4 * (layout == Int4Layout::awq ? nibble_of(r) : r) & 15;
      scale.row<uint32_t>(0, row + r)[index] =
          (bit_cast<uint32_t>(stored_scale(group, row + r)) & ~15u) | zero;
    }
  }

  OPFORGE_INLINE void pack_tile(int64_t row, int64_t column) const {
    const int rows = static_cast<int>(least<int64_t>(n - row, kTileRows));
    for (int j = 0; j < kTileColumns; j += 8) {
      // With a constant count, the loops unroll.
      rows == kTileRows ? pack_words(row, kTileRows, column + j)
                        : pack_words(row, rows, column + j);
    }
    const int64_t index = quotient(column, packed_group);
    if (index * packed_group == column) pack_scales(row, rows, index);
  }
};

OPFORGE_DECLARE_PORTABLE(pack_int4, PackInt4Params);

}  // namespace opforge
