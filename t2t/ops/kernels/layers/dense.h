// The affine layer, finished while each block is in the cache: y = dropout(relu(x * W + bias)).
#pragma once

#include "layers/dropout.h"
#include "layers/int8.h"

namespace t2t {

struct DenseFinish {
  Matrix bias;  // One row, or none.
  bool relu;
  Dropout dropout;  // Only with relu.
};

// Writes y. `row_scales` is for int8, where x holds words.
inline void Dense(const Matrix& x, const float* row_scales, const Weights& weights,
                  const DenseFinish& finish, const Matrix& y, const ThreadPool& pool) {
  Multiply(RowsOf(x), weights, y, pool,
           [&](Matrix sums, Matrix block, int64_t top, int64_t side) {
             const Weights own = weights;
             const auto [biases, relu, dropout] = finish;
             const bool has_bias = biases.rows;
             const Row bias = biases[0];
             for (int64_t r = 0; r < sums.rows; ++r) {
               const Row out = block[r];
               const auto mask = dropout.dropped ? dropout[top + r] : Dropout::OfRow{};
               for (int64_t c = 0; c < out.size; c += kLanes) {
                 Floats value = Read<Floats>(sums.floats(r) + c);
                 if (own.is_int8()) value = own.Scaled(value, row_scales[top + r], side + c);
                 if (has_bias) value += bias.Load(side + c);
                 if (relu) value = value < 0 ? Floats{} : value;
                 if (mask.threshold) value *= mask.Factors(side + c);
                 out.Store(c, value);
               }
             }
           },
           {finish.bias,
            Matrix::Of(weights.scales(), 2 * weights.is_int8(), weights.panels() * kPanel, false)});
}

// out = the sum of the rows, in order.
inline void AddRows(const Matrix rows, const Row out) {
  for (int64_t c = 0; c < out.size; c += kLanes) {
    Floats sum{};
    for (int64_t r = 0; r < rows.rows; ++r) sum += rows[r].Load(c);
    out.Store(c, sum);
  }
}

// Takes the gradient of y back through the finish. With relu it writes `inner`, which may be
// `upstream`; an output of 0 was cut off or dropped, so no mask is needed. It writes any bias.
inline void DenseFinishGradient(const Matrix& y, const Matrix& upstream, const DenseFinish& finish,
                                const Matrix& inner, const ThreadPool& pool) {
  Workspace room;
  const Matrix parts = room.Zeros(ThreadPool::Parts(upstream), upstream.columns);
  const float gain = finish.dropout.gain();
  const bool relu = finish.relu;
  pool.ForEachRow(upstream, [=](int64_t r, int64_t part) {
    const Row output = y[r], in = upstream[r], out = inner[r];
    float* const sums = parts.floats(part);
    for (int64_t c = 0; c < in.size; c += kLanes) {
      Floats value = in.Load(c);
      if (relu) out.Store(c, value = output.Load(c) > 0 ? value * gain : Floats{});
      Write(sums + c, Read<Floats>(sums + c) + value);
    }
  });
  if (finish.bias.rows) AddRows(parts, finish.bias[0]);
}

// out = left * right, or out += that, in the given precision.
inline void Product(const Factor& left, const Factor& right, Precision precision, const Matrix& out,
                    bool adds, const ThreadPool& pool, Workspace& room) {
  Multiply(left, Pack(right, precision, room, pool), out, pool,
           [&](Matrix sums, Matrix block, int64_t, int64_t) { Copy(sums, block, adds); });
}

}  // namespace t2t
