// The 2-D LSTM (Graves et al., 2007), with the lambda gate of Leifert et al., 2016.
//
// It is the plain unit, whose cell before is lambda * c_up + (1 - lambda) * c_left. The points of
// an anti-diagonal do not depend on each other, so they share one matrix product.
#pragma once

#include "lstm/lstm_cpu.h"

namespace t2t {

// The tensors' rows: [B, R, C] for a grid, and [B, C] for the row above it.
struct Grids {
  int64_t rows, columns, units;
  std::vector<int> heights, widths;

  struct Point {
    int64_t at, above;  // In the grid, and in the row above it.
    bool is_top, is_leftmost;
  };

  // Calls visit(points) for parts of each anti-diagonal of some grids, small enough for the cache.
  template <typename Visit>
  void Sweep(const std::vector<int>& own, bool backward, Visit visit) const {
    int diagonals = 0;
    for (const int b : own) diagonals = std::max(diagonals, heights[b] + widths[b] - 1);
    std::vector<Point> points;
    for (int step = 0; step < diagonals; ++step) {
      const int diagonal = backward ? diagonals - 1 - step : step;
      for (const int b : own) {
        for (int r = std::max(diagonal - widths[b] + 1, 0); r < heights[b] && r <= diagonal; ++r) {
          const int c = diagonal - r;
          points.push_back({(b * rows + r) * columns + c, b * columns + c, r == 0, c == 0});
          if (points.size() == kPoints) visit(points), points.clear();
        }
      }
      visit(points), points.clear();
    }
  }

  // A point's neighbours in a grid of [.., units]. Left of the grid lies `edge`.
  template <typename T>
  T* Up(const Point& point, T* grid, T* above) const {
    return point.is_top ? above + point.above * units : grid + (point.at - columns) * units;
  }
  template <typename T>
  T* Left(const Point& point, T* grid, T* edge) const {
    return point.is_leftmost ? edge : grid + (point.at - 1) * units;
  }

  void ZeroPadding(int b, float* values, int64_t width) const {
    for (int64_t r = 0; r < rows && columns > 0; ++r) {
      float* row = values + (b * rows + r) * columns * width;
      std::fill(row + (r < heights[b] ? widths[b] : 0) * width, row + columns * width, 0.0f);
    }
  }

  void Mix(const float* gates, const float* up, const float* left, float* lambda,
           float* mixed) const {
    const int64_t count = units;
    T2T_INDEPENDENT
    for (int64_t h = 0; h < count; ++h) {
      lambda[h] = Sigmoid(gates[4 * count + h]);
      mixed[h] = lambda[h] * up[h] + (1 - lambda[h]) * left[h];
    }
  }

  // `recurrent` takes the output above and the output on the left, side by side.
  void Forward(const std::vector<int>& own, const PackedMatrix& recurrent, const float* projected,
               const float* hidden_above, const float* cells_above, float* gates, float* outputs,
               float* cells) const {
    const std::vector<float> zeros(units);
    std::vector<float> inputs(kPoints * 2 * units), products(kPoints * recurrent.stride());
    std::vector<float> lambda(units), mixed(units);
    const float* input_rows[kPoints];
    for (const int b : own) {
      ZeroPadding(b, gates, 5 * units), ZeroPadding(b, outputs, units),
          ZeroPadding(b, cells, units);
    }
    Sweep(own, false, [&](const std::vector<Point>& points) {
      for (size_t p = 0; p < points.size(); ++p) {
        float* row = &inputs[p * 2 * units];
        std::copy_n(Up<const float>(points[p], outputs, hidden_above), units, row);
        std::copy_n(Left<const float>(points[p], outputs, zeros.data()), units, row + units);
        input_rows[p] = row;
      }
      recurrent.Multiply(input_rows, points.size(), products.data());
      for (size_t p = 0; p < points.size(); ++p) {
        const int64_t at = points[p].at * units;
        Add(5 * units, projected + 5 * at, &products[p * recurrent.stride()], gates + 5 * at);
        Mix(gates + 5 * at, Up<const float>(points[p], cells, cells_above),
            Left<const float>(points[p], cells, zeros.data()), lambda.data(), mixed.data());
        LstmRow(units, gates + 5 * at, mixed.data(), outputs + at, cells + at);
      }
    });
  }

  // `d_outputs` and `d_cells` come in as the gradients from outside, and are added to. So are
  // `d_hidden_above` and `d_cells_above`, which start at zero.
  void Backward(const std::vector<int>& own, const PackedMatrix& transposed, const float* gates,
                const float* cells, const float* cells_above, float* d_outputs, float* d_cells,
                float* d_gates, float* d_hidden_above, float* d_cells_above) const {
    const int64_t count = units;
    const std::vector<float> zeros(units);
    std::vector<float> products(kPoints * transposed.stride()), lambda(units), mixed(units),
        unused(units);
    const float* gate_rows[kPoints];
    for (const int b : own) ZeroPadding(b, d_gates, 5 * units);
    Sweep(own, true, [&](const std::vector<Point>& points) {
      for (size_t p = 0; p < points.size(); ++p) {
        const Point& point = points[p];
        const int64_t at = point.at * units;
        const float *up = Up(point, cells, cells_above), *left = Left(point, cells, zeros.data());
        float *d_up = Up(point, d_cells, d_cells_above),
              *d_left = Left(point, d_cells, unused.data());
        float *d_mixed = d_cells + at, *d_lambda = d_gates + 5 * at + 4 * units,
              *share = lambda.data();
        Mix(gates + 5 * at, up, left, share, mixed.data());
        LstmRowBackward(units, gates + 5 * at, mixed.data(), d_outputs + at, d_cells + at,
                        d_gates + 5 * at, d_mixed);
        T2T_INDEPENDENT
        for (int64_t h = 0; h < count; ++h) {
          d_lambda[h] = d_mixed[h] * (up[h] - left[h]) * share[h] * (1 - share[h]);
          d_up[h] += d_mixed[h] * share[h];
          d_left[h] += d_mixed[h] * (1 - share[h]);
        }
        gate_rows[p] = d_gates + 5 * at;
      }
      transposed.Multiply(gate_rows, points.size(), products.data());
      for (size_t p = 0; p < points.size(); ++p) {
        const float* product = &products[p * transposed.stride()];
        float *d_up = Up(points[p], d_outputs, d_hidden_above),
              *d_left = Left(points[p], d_outputs, unused.data());
        Add(units, d_up, product, d_up);
        Add(units, d_left, product + units, d_left);
      }
    });
  }

  static constexpr size_t kPoints = 48;
};

}  // namespace t2t
