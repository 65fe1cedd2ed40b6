// The affine layer, finished while each block is in the cache: y = dropout(relu(x * W + bias)).
#pragma once

#include "layers/dropout.h"
#include "layers/weights.h"

namespace t2t {

struct DenseFinish {
  Matrix bias;  // One row, or none.
  bool relu;
  Dropout dropout;  // Only with relu.
  Matrix residual;  // float32 in the shape of y, or none. It is added last.
  // If given, row i of x stands for the rows of y from starts[i] up to starts[i + 1].
  const int64_t* starts;
  Matrix aside;  // What `Weights::Split` has set aside of each row of x.
};

// The rows that differ from the one before, and then the number of rows.
inline std::vector<int64_t> StartsOfRuns(const Matrix& x) {
  std::vector<int64_t> starts;
  starts.reserve(x.rows + 1);
  for (int64_t r = 0; r <= x.rows; ++r) {
    if (!r || r == x.rows || memcmp(x[r].data, x[r - 1].data, x.stride)) starts.push_back(r);
  }
  return starts;
}

// Finishes the block of sums at `top` and `side`. With the usual choices known, a vector takes a
// few instructions, which counts where the depth is small.
template <bool kInt8, bool kPlain>
void FinishBlock(const Matrix sums, const float* row_scales, const Weights weights,
                 const DenseFinish finish, const Matrix y, int64_t top, int64_t side) {
  thread_local Workspace room;
  const Matrix block = y.Columns(side, sums.columns);
  const auto start = [&](int64_t r) { return finish.starts ? finish.starts[top + r] : top + r; };
  float* const bias = room.Zeros(1, block.columns).floats(0);
  for (int64_t c = 0; finish.bias.rows && c < block.columns; c += kLanes) {
    Write(bias + c, finish.bias[0].Load(side + c));
  }
  const Floats least = Floats{} + (finish.relu ? 0 : -INFINITY);
  for (int64_t r = 0, to = start(0), end = start(sums.rows); to < end; r += ++to == start(r + 1)) {
    const Row out{block[to].data, block.columns, !kPlain && block.is_half};
    const Row skip{finish.residual[to].data, finish.residual.columns, false};
    const float *const row = sums.floats(r), row_scale = kInt8 ? row_scales[top + r] : 0;
    const float row_bias = kInt8 && weights.channels ? *finish.aside.floats(top + r) : 0;
    const auto mask = !kPlain && finish.dropout.dropped ? finish.dropout[to] : Dropout::OfRow{};
    const auto finished = [&](int64_t c) {
      Floats value = Read<Floats>(row + c);
      if constexpr (kInt8) value = weights.Scaled(value, row_scale, side + c) + row_bias;
      value = Max(least, value + Read<Floats>(bias + c));
      return mask.threshold ? value * mask.Factors(side + c) : value;
    };
    int64_t c = 0;
#pragma GCC unroll 2
    for (; kPlain && !skip.size && c + kLanes <= out.size; c += kLanes)
      Write(out.data + 4 * c, finished(c));
    for (; c < out.size; c += kLanes)
      out.Store(c, skip.size ? skip.Load(side + c) + finished(c) : finished(c));
  }
}

// Turns a block of whole sums into floats, and adds the products of the outliers.
inline void AddOutliers(const Matrix sums, const float* row_scales, const Matrix aside,
                        const Weights weights, int64_t side) {
  for (int64_t r = 0; r < sums.rows; ++r) {
    float* const row = sums.floats(r);
    for (int64_t c = 0; c < sums.columns; c += kLanes) {
      Write(row + c, weights.Scaled(Read<Floats>(row + c), row_scales[r], side + c));
    }
  }
  Multiply(RowsOf(aside), weights.exact(), side, sums, true);
}

// Writes y. `row_scales` is for int8, where x holds words.
inline void Dense(const Matrix& x, const float* row_scales, const Weights& weights,
                  const DenseFinish& finish, const Matrix& y, const ThreadPool& pool) {
  static constexpr std::array kKinds{FinishBlock<false, false>, FinishBlock<false, true>,
                                     FinishBlock<true, false>, FinishBlock<true, true>};
  const bool is_whole = weights.is_int8() && !weights.outliers;
  const auto own = kKinds[2 * is_whole + !(y.is_half || finish.dropout.dropped)];
  Multiply(RowsOf(x), weights, y, pool,
           [&](Matrix sums, Matrix, int64_t top, int64_t side) {
             if (weights.outliers) {
               AddOutliers(sums, row_scales + top, finish.aside.Rows(top, sums.rows), weights,
                           side);
             }
             own(sums, row_scales, weights, finish, y, top, side);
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
