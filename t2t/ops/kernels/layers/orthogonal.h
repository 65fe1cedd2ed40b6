// Muon's direction: a matrix with its singular values taken near 1, by Newton and Schulz.
#pragma once

#include "layers/adam.h"
#include "layers/dense.h"

namespace t2t {

// Writes `out`. The coefficients are those of Jordan et al., 2024.
inline void MakeOrthogonal(const Matrix& x, const Matrix& out, Precision precision) {
  const ThreadPool pool(1);
  thread_local Workspace rooms[4];
  const bool is_tall = x.rows > x.columns;
  const int64_t side = std::min(x.rows, x.columns);
  const Matrix gram = rooms[0].Take(side, side), factor = rooms[1].Take(side, side);
  // Turns alternate between the two, and the last writes `out`.
  Matrix from = rooms[2].Take(x.rows, x.columns), to = out;
  const float share =
      1 / std::sqrt(std::max(SumOfSquares(x.floats(0), x.rows * x.columns), 1e-30f));
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t c = 0; c < x.columns; c += kLanes) from[r].Store(c, x[r].Load(c) * share);
  }
  // result = gain * left * right + other_gain * other
  const auto product = [&](Factor left, Factor right, float gain, Matrix other, float other_gain,
                           Matrix result) {
    Multiply(left, Pack(right, precision, rooms[3], pool), result, pool,
             [=](Matrix sums, Matrix block, int64_t top, int64_t first) {
               for (int64_t r = 0; r < sums.rows; ++r) {
                 for (int64_t c = 0; c < sums.columns; c += kLanes) {
                   const Floats added =
                       other.rows ? other[top + r].Load(first + c) * other_gain : Floats{};
                   block[r].Store(c, sums[r].Load(c) * gain + added);
                 }
               }
             });
  };
  for (int turn = 0; turn < 5; ++turn, std::swap(from, to)) {
    product({from, is_tall}, {from, is_tall}, 1, {}, 0, gram);
    product(RowsOf(gram), ColumnsOf(gram), 2.0315f, gram, -4.775f, factor);
    product(RowsOf(is_tall ? from : factor), ColumnsOf(is_tall ? factor : from), 1, from, 3.4445f,
            to);
  }
}

}  // namespace t2t
