// A few rows times a matrix that was packed once. The TensorFlow wheel exports no BLAS, and its own
// product would pack the matrix again at every step of a recurrence.
#pragma once

#include "common.h"

namespace t2t {

// The compiler maps these vectors to AVX-512, AVX, SSE or NEON, or to plain floats.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Lanes __attribute__((vector_size(4 * kLanes), may_alias));
typedef float UnalignedLanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

class PackedMatrix {
 public:
  // Packs a row-major [rows, columns] matrix, or its transpose.
  PackedMatrix(const float* matrix, int64_t rows, int64_t columns, bool transpose)
      : depth_(transpose ? columns : rows) {
    const int64_t width = transpose ? rows : columns;
    panels_.resize((width + kPanel - 1) / kPanel * depth_);
    for (int64_t first = 0; first < width; first += kPanel) {
      Panel* panel = &panels_[first / kPanel * depth_];
      const int64_t count = std::min<int64_t>(kPanel, width - first);
      for (int64_t k = 0; k < depth_; ++k) {
        for (int64_t n = 0; n < count; ++n) {
          panel[k].values[n] =
              transpose ? matrix[(first + n) * columns + k] : matrix[k * columns + first + n];
        }
      }
    }
  }

  // The floats in a row of a product: the matrix's width, rounded up.
  int64_t stride() const { return panels_.size() / depth_ * kPanel; }

  // products[r] = rows[r] * matrix. Each row's result is the same whatever the others are.
  void Multiply(const float* const* rows, int count, float* products) const {
    const int blocks = (count + kMostRows - 1) / kMostRows;
    const int64_t width = stride();
    for (int64_t first = 0; first < width; first += kPanel) {
      const Panel* panel = &panels_[first / kPanel * depth_];
      for (int block = 0, done = 0; block < blocks; ++block) {
        const int size = (count - done) / (blocks - block);
        Tile<kMostRows>(size, rows + done, panel, products + done * width + first, width);
        done += size;
      }
    }
  }

 private:
  // Twelve sums, two of the matrix and one of a row: that fills sixteen registers.
  static constexpr int kPanel = 2 * kLanes, kMostRows = 6;
  struct alignas(4 * kPanel) Panel {
    float values[kPanel];
  };

  template <int kRows>
  void Tile(int size, const float* const* rows, const Panel* panel, float* out,
            int64_t stride) const {
    if constexpr (kRows > 1) {
      if (size < kRows) return Tile<kRows - 1>(size, rows, panel, out, stride);
    }
    Lanes left[kRows] = {}, right[kRows] = {};
    const int64_t depth = depth_;
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k) {
      const Lanes* pair = reinterpret_cast<const Lanes*>(panel[k].values);
      const Lanes first = pair[0], second = pair[1];
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        left[r] += rows[r][k] * first;
        right[r] += rows[r][k] * second;
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      *reinterpret_cast<UnalignedLanes*>(out + r * stride) = left[r];
      *reinterpret_cast<UnalignedLanes*>(out + r * stride + kLanes) = right[r];
    }
  }

  int64_t depth_;
  std::vector<Panel> panels_;  // [width / kPanel, depth]
};

}  // namespace t2t
