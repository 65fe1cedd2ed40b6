// One unit of an LSTM (Hochreiter and Schmidhuber, 1997; Gers et al., 2000), and its gradient.
#pragma once

#include "common/wide.h"

namespace t2t {

// Both keep NaN, which Exp would lose.
T2T_SHARED float Sigmoid(float x) {
  const float small = Exp(-fabsf(x));
  return Select(x == x, Select(x < 0, small, 1.0f), x) / (1 + small);
}

T2T_SHARED float Tanh(float x) {
  const float small = Exp(-2 * fabsf(x));
  return Select(x == x, copysignf(1 - small, x), x) / (1 + small);
}

// A row of gates holds all input gates, then the forget gates, the candidates and the output
// gates, before their activations. `gates` points at one unit's input gate.
struct LstmUnit {
  float input, forget, candidate, output, cell_before, cell, squashed;

  T2T_SHARED LstmUnit(const float* gates, int64_t units, float before)
      : input(Sigmoid(gates[0])),
        forget(Sigmoid(gates[units])),
        candidate(Tanh(gates[2 * units])),
        output(Sigmoid(gates[3 * units])),
        cell_before(before),
        cell(forget * before + input * candidate),
        squashed(Tanh(cell)) {}

  T2T_SHARED float Hidden() const { return output * squashed; }

  // Writes the gradients of the gates, and returns that of the cell before.
  T2T_SHARED float Backward(float d_hidden, float d_cell, float* d_gates, int64_t units) const {
    d_cell += d_hidden * output * (1 - squashed * squashed);
    d_gates[0] = d_cell * candidate * input * (1 - input);
    d_gates[units] = d_cell * cell_before * forget * (1 - forget);
    d_gates[2 * units] = d_cell * input * (1 - candidate * candidate);
    d_gates[3 * units] = d_hidden * squashed * output * (1 - output);
    return d_cell * forget;
  }
};

inline void LstmRow(int64_t units, const float* gates, const float* before, float* hidden,
                    float* cell) {
  T2T_INDEPENDENT
  for (int64_t h = 0; h < units; ++h) {
    const LstmUnit unit(gates + h, units, before[h]);
    hidden[h] = unit.Hidden();
    cell[h] = unit.cell;
  }
}

// `d_gates` may be `gates`, and `d_before` may be `d_cell`.
inline void LstmRowBackward(int64_t units, const float* gates, const float* before,
                            const float* d_hidden, const float* d_cell, float* d_gates,
                            float* d_before) {
  T2T_INDEPENDENT
  for (int64_t h = 0; h < units; ++h) {
    d_before[h] =
        LstmUnit(gates + h, units, before[h]).Backward(d_hidden[h], d_cell[h], d_gates + h, units);
  }
}

// The same for `rows` rows.
void LstmCellOnCuda(int64_t rows, int64_t units, const float* gates, const float* before,
                    float* hidden, float* cell, Stream stream);
void LstmCellBackwardOnCuda(int64_t rows, int64_t units, const float* gates, const float* before,
                            const float* d_hidden, const float* d_cell, float* d_gates,
                            float* d_before, Stream stream);

// Whole sequences. All of it lies on the GPU, the lengths too, so the host waits for nothing.
struct LstmBatch {
  int64_t batch, time, units;
  bool reverse;
  const int64_t* lengths;  // [B]
  const float* kernel;     // [H, 4H]
};

// They take what LstmSequences does. `hidden` and `cell` get the last state, and `d_hidden` and
// `d_cell` the gradient of the first.
struct LstmForward {
  const float *projected, *first_hidden, *first_cell;
  float *gates, *outputs, *cells, *hidden, *cell;
};
struct LstmBackward {
  const float *gates, *cells, *first_cell, *d_outputs, *d_last_hidden, *d_last_cell;
  float *d_gates, *d_hidden, *d_cell;
};
void LstmOnCuda(const LstmBatch& lstm, const LstmForward& io, Stream stream);
void LstmBackwardOnCuda(const LstmBatch& lstm, const LstmBackward& io, Stream stream);

}  // namespace t2t
