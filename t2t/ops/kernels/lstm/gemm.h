// A few rows times a matrix that was packed once, for every step of a recurrence.
#pragma once

#include "common/product.h"

namespace t2t {

class PackedMatrix {
 public:
  // Packs a row-major [rows, columns] matrix, or its transpose.
  PackedMatrix(const float* matrix, int64_t rows, int64_t columns, bool transpose)
      : packed_(Pack({Matrix::Of(matrix, rows, columns), !transpose}, Precision::kFloat32, room_)) {
  }

  // The floats in a row of a product: the matrix's width, rounded up.
  int64_t stride() const { return RoundUp(packed_.count, kLanes); }

  // products[r] = rows[r] * matrix.
  void Multiply(const float* const* rows, int count, float* products) const {
    thread_local Workspace room;
    const Matrix left = room.Take(count, packed_.words);
    for (int r = 0; r < count; ++r) std::copy_n(rows[r], left.columns, left.floats(r));
    t2t::Multiply(RowsOf(left), packed_, 0, Matrix::Of(products, count, stride()));
  }

 private:
  Workspace room_;
  const Packed packed_;
};

}  // namespace t2t
