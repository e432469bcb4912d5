// Small float32 matrices that stay in cache, and their products.
#pragma once

#include <vector>

#include "../../geometry.h"
#include "../simd.h"

namespace structdrop {

// A product is made in blocks of 6 rows by 2 vectors. With their factors, those fill AVX2's 16 registers.
constexpr int kBlockRows = 6, kBlockColumns = 2 * kLanes;

constexpr int64_t kLine = 64 / sizeof(float);  // of the cache
constexpr int64_t kRowsAhead = 8;              // how early a row is fetched

SD_INLINE int64_t round_up(int64_t n, int64_t unit) { return divide_up(n, unit) * unit; }

// A view, with any strides.
struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  SD_INLINE float* at(int64_t row, int64_t column = 0) const {
    return data + row * row_stride + column * column_stride;
  }
  SD_INLINE Matrix from(int64_t row, int64_t column = 0) const {
    return {at(row, column), row_stride, column_stride};
  }
  SD_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// A matrix with memory of its own, which begins as zeros. Rows hold whole blocks, and a word's worth of
// elements may be read beyond either end of one.
class Buffer : public Matrix {
 public:
  Buffer(int64_t rows, int64_t columns) {
    // An odd number of cache lines, so that rows do not compete for the same sets of the cache.
    row_stride = round_up(columns, kWord) + kLine;
    storage_.resize(rows * row_stride + 2 * kWord + kLine);
    const auto address = reinterpret_cast<uintptr_t>(storage_.data() + kWord);
    data = reinterpret_cast<float*>(round_up(address, kLine * sizeof(float)));
  }
  Buffer(Buffer&&) = default;

 private:
  std::vector<float> storage_;
};

// A head's rows lie far apart, where the processor does not foresee them.
SD_INLINE void prefetch_row(Matrix matrix, int64_t row, int64_t columns) {
  for (int64_t i = 0; i < columns; i += kLine) __builtin_prefetch(matrix.at(row) + i);
  __builtin_prefetch(matrix.at(row) + columns - 1);
}

inline void copy_scaled(Matrix from, Matrix to, int64_t rows, int64_t columns, float factor) {
  for (int64_t row = 0; row < rows; ++row) {
    prefetch_row(from, row + kRowsAhead, columns);
    prefetch_row(to, row + kRowsAhead, columns);
    for_vectors(columns, [=](int64_t i, int count) SD_LAMBDA {
      store(to.at(row) + i, load(from.at(row) + i, count) * factor, count);
    });
  }
}

inline void copy_transposed(Matrix from, Matrix to, int64_t rows, int64_t columns, float factor) {
  for (int64_t row = 0; row < rows; ++row) {
    prefetch_row(from, row + kRowsAhead, columns);
    const float* source = from.at(row);
#pragma GCC unroll 8
    for (int64_t i = 0; i < columns; ++i) to.at(i)[row] = source[i] * factor;
  }
}

inline void clear(Matrix matrix, int64_t rows) { std::fill(matrix.at(0), matrix.at(rows), 0.0f); }

enum class Write { kReplace, kAdd };

template <int kRows>
SD_INLINE void multiply_rows(Matrix a, Matrix b, Matrix c, int64_t depth, int64_t columns, Write write) {
  for (int64_t column = 0; column < columns; column += kBlockColumns) {
    Floats sums[kRows][2] = {};
    const float *left = a.data, *right = b.data + column;
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k, left += a.column_stride, right += b.row_stride) {
      const Floats low = load(right), high = load(right + kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const float factor = left[row * a.row_stride];
        sums[row][0] += factor * low;
        sums[row][1] += factor * high;
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < 2 * kRows; ++i) {
      float* to = c.at(i / 2) + column + i % 2 * kLanes;
      store(to, write == Write::kAdd ? sums[i / 2][i % 2] + load(to) : sums[i / 2][i % 2]);
    }
  }
}

// c = a @ b, or c += a @ b. `b` and `c` lie in buffers, since their columns are rounded up to whole blocks.
__attribute__((noinline)) inline void multiply(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth,
                                               int64_t columns, Write write) {
  int64_t row = 0;
  // 8 rows go as two blocks of 4, since a block of 2 has too few sums to keep the multipliers busy.
  for (; rows - row >= kBlockRows && rows - row != 8; row += kBlockRows)
    multiply_rows<kBlockRows>(a.from(row), b, c.from(row), depth, columns, write);
  for (; rows - row >= 4; row += 4) multiply_rows<4>(a.from(row), b, c.from(row), depth, columns, write);
  for (; row < rows; ++row) multiply_rows<1>(a.from(row), b, c.from(row), depth, columns, write);
}

}  // namespace structdrop
