// The middle of a feed-forward layer, in one pass: y = dropout(f(x) * gate).
#pragma once

#include "layers/dropout.h"

namespace t2t {

struct Activated {
  Floats value, slope;
};

// x * sigmoid(inner), where `inner` rises with x at `slope`.
T2T_SHARED Activated Swish(Floats x, Floats inner, Floats slope) {
  const Floats small = Exp(inner < 0 ? inner : -inner), share = 1 / (1 + small);
  const Floats sigmoid = inner < 0 ? small * share : share;
  return {x * sigmoid, sigmoid + x * (small * share * share) * slope};
}

struct Silu {
  T2T_SHARED Activated operator()(Floats x) const { return Swish(x, x, Floats{} + 1); }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u).
struct TanhGelu {
  T2T_SHARED Activated operator()(Floats x) const {
    constexpr float kFirst = 1.5957691216f, kThird = kFirst * 0.044715f;
    return Swish(x, x * (kFirst + kThird * x * x), kFirst + 3 * kThird * x * x);
  }
};

// The normal distribution's tail is within 1e-7 (Abramowitz and Stegun, 1964, formula 26.2.17).
struct Gelu {
  T2T_SHARED Activated operator()(Floats x) const {
    const Floats t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
    const Floats density = 0.3989422804f * Exp(-0.5f * x * x);
    const Floats higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const Floats tail = density * t * (0.319381530f + t * (-0.356563782f + t * higher));
    const Floats below = x < 0 ? tail : 1 - tail;
    return {x * below, below + x * density};
  }
};

// The gate may be absent. Any output may be any input.
struct Activation {
  Matrix x, gate;
  Dropout dropout;

  template <typename Function>
  void Forward(Function function, const Matrix y, const ThreadPool& pool) const {
    pool.ForEachRow(x, [=, *this](int64_t r, int64_t) {
      const auto mask = dropout[r];
      for (int64_t c = 0; c < x.columns; c += kLanes) {
        Floats value = function(x[r].Load(c)).value;
        if (gate.columns) value *= gate[r].Load(c);
        y[r].Store(c, mask.threshold ? value * mask.Factors(c) : value);
      }
    });
  }

  template <typename Function>
  void Backward(Function function, const Matrix dy, const Matrix dx, const Matrix d_gate,
                const ThreadPool& pool) const {
    pool.ForEachRow(x, [=, *this](int64_t r, int64_t) {
      const auto mask = dropout[r];
      for (int64_t c = 0; c < x.columns; c += kLanes) {
        const Floats upstream = mask.threshold ? dy[r].Load(c) * mask.Factors(c) : dy[r].Load(c);
        auto [value, slope] = function(x[r].Load(c));
        if (gate.columns) {
          slope *= gate[r].Load(c);
          d_gate[r].Store(c, upstream * value);
        }
        dx[r].Store(c, upstream * slope);
      }
    });
  }
};

}  // namespace t2t
