// The recurrence of an LSTM over whole sequences. Each thread has its own sequences, so no thread
// waits for another between steps.
#pragma once

#include <numeric>

#include "lstm/gemm.h"
#include "lstm/lstm.h"

namespace t2t {

// Deals the sequences out, the longest first, so that the workers get like amounts.
inline std::vector<int> ShareOf(const std::vector<int>& lengths, int worker, int workers) {
  std::vector<int> order(lengths.size()), own;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return lengths[a] > lengths[b]; });
  for (size_t i = worker; i < order.size(); i += workers) own.push_back(order[i]);
  return own;
}

inline void Add(int64_t count, const float* a, const float* b, float* sum) {
  T2T_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) sum[i] = a[i] + b[i];
}

struct LstmSequences {
  int64_t time, units;
  bool reverse;
  std::vector<int> lengths;

  // The place in [B, T] of a sequence's step.
  int64_t Frame(int b, int step) const {
    return b * time + (reverse ? lengths[b] - 1 - step : step);
  }

  // How many of `own`, which has the longest first, reach this step.
  int Running(const std::vector<int>& own, int step) const {
    const auto reaches = [&](int b) { return lengths[b] > step; };
    return std::partition_point(own.begin(), own.end(), reaches) - own.begin();
  }

  void ZeroPadding(int b, float* values, int64_t width) const {
    std::fill(values + (b * time + lengths[b]) * width, values + (b + 1) * time * width, 0.0f);
  }

  // `gates`, which may be `projected`, get the recurrent term added. `hidden` and `cell`, of [B,
  // H], hold the first state and then the last.
  void Forward(const std::vector<int>& own, const PackedMatrix& recurrent, const float* projected,
               float* gates, float* outputs, float* cells, float* hidden, float* cell) const {
    std::vector<float> products(own.size() * recurrent.stride());
    std::vector<const float*> rows;
    for (const int b : own) {
      rows.push_back(hidden + b * units);
      ZeroPadding(b, gates, 4 * units), ZeroPadding(b, outputs, units),
          ZeroPadding(b, cells, units);
    }
    for (int step = 0, running; (running = Running(own, step)) > 0; ++step) {
      recurrent.Multiply(rows.data(), running, products.data());
      for (int r = 0; r < running; ++r) {
        const int64_t at = Frame(own[r], step) * units, state = own[r] * units;
        Add(4 * units, projected + 4 * at, &products[r * recurrent.stride()], gates + 4 * at);
        LstmRow(units, gates + 4 * at, cell + state, hidden + state, cells + at);
        std::copy_n(hidden + state, units, outputs + at);
        std::copy_n(cells + at, units, cell + state);
      }
    }
  }

  // `d_gates` may be `gates`. `d_hidden` and `d_cell` hold the gradient of the last state and then
  // that of the first.
  void Backward(const std::vector<int>& own, const PackedMatrix& transposed, const float* gates,
                const float* cells, const float* first_cell, const float* d_outputs, float* d_gates,
                float* d_hidden, float* d_cell) const {
    std::vector<float> products(own.size() * transposed.stride());
    std::vector<const float*> rows(own.size());
    for (const int b : own) ZeroPadding(b, d_gates, 4 * units);
    for (int step = lengths[own[0]] - 1; step >= 0; --step) {
      const int running = Running(own, step);
      for (int r = 0; r < running; ++r) {
        const int64_t at = Frame(own[r], step) * units, state = own[r] * units;
        const float* before = step ? cells + Frame(own[r], step - 1) * units : first_cell + state;
        Add(units, d_hidden + state, d_outputs + at, d_hidden + state);
        LstmRowBackward(units, gates + 4 * at, before, d_hidden + state, d_cell + state,
                        d_gates + 4 * at, d_cell + state);
        rows[r] = d_gates + 4 * at;
      }
      transposed.Multiply(rows.data(), running, products.data());
      for (int r = 0; r < running; ++r) {
        std::copy_n(&products[r * transposed.stride()], units, d_hidden + own[r] * units);
      }
    }
  }
};

}  // namespace t2t
