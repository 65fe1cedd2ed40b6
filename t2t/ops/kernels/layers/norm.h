// Layer norm, and with no bias RMS norm. The backward pass computes a row's statistics again.
#pragma once

#include "layers/dense.h"

namespace t2t {

struct Norm {
  Matrix scale, bias;  // One row each. With a bias, the mean is subtracted.
  float epsilon;

  struct Statistics {
    float mean, inverse;
  };

  T2T_SHARED Statistics Of(const Row x) const {
    Floats sum{}, squares{};
    for (int64_t c = 0; bias.rows && c < x.size; c += kLanes) sum += x.Load(c);
    const float share = 1.0f / x.size, mean = SumOf(sum) * share;
    for (int64_t c = 0; c < x.size; c += kLanes) {
      const Floats centered = x.Within(c, x.Load(c) - mean);
      squares += centered * centered;
    }
    return {mean, 1 / std::sqrt(SumOf(squares) * share + epsilon)};
  }

  T2T_SHARED Row Forward(const Row in, const Row out) const {
    const Row gains{scale.data, in.size, false}, shifts{bias.data, bias.columns, false};
    const auto [mean, inverse] = Of(in);
    for (int64_t c = 0; c < in.size; c += kLanes) {
      out.Store(c, (in.Load(c) - mean) * inverse * gains.Load(c) + shifts.Load(c));
    }
    return out;
  }

  void Forward(const Matrix& x, const Matrix& y, const ThreadPool& pool) const {
    pool.ForEachRow(x, [=, *this](int64_t r, int64_t) { Forward(x[r], y[r]); });
  }

  // Writes dx, which may be dy, and the rows of `gradients`.
  void Backward(const Matrix& x, const Matrix& dy, const Matrix& dx, const Norm& gradients,
                const ThreadPool& pool) const {
    Workspace scale_room, bias_room;
    const Matrix scale_parts = scale_room.Zeros(ThreadPool::Parts(x), x.columns);
    const Matrix bias_parts = bias_room.Zeros(ThreadPool::Parts(x), x.columns);
    pool.ForEachRow(x, [=, *this](int64_t r, int64_t part) {
      const Row in = x[r], upstream = dy[r], out = dx[r], gains = scale[0];
      float *const d_scale = scale_parts.floats(part), *const d_bias = bias_parts.floats(part);
      const auto [mean, inverse] = Of(in);
      Floats sum{}, along{};
      for (int64_t c = 0; c < in.size; c += kLanes) {
        const Floats unit = (in.Load(c) - mean) * inverse, slope = upstream.Load(c);
        Write(d_scale + c, Read<Floats>(d_scale + c) + slope * unit);
        Write(d_bias + c, Read<Floats>(d_bias + c) + slope);
        sum += slope * gains.Load(c);
        along += slope * gains.Load(c) * unit;
      }
      const float share = 1.0f / in.size;
      const float shift = bias.rows ? SumOf(sum) * share : 0, turn = SumOf(along) * share;
      for (int64_t c = 0; c < in.size; c += kLanes) {
        const Floats unit = (in.Load(c) - mean) * inverse;
        out.Store(c, (upstream.Load(c) * gains.Load(c) - shift - unit * turn) * inverse);
      }
    });
    AddRows(scale_parts, gradients.scale[0]);
    if (bias.rows) AddRows(bias_parts, gradients.bias[0]);
  }
};

}  // namespace t2t
