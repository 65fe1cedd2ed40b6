// The sum over a transducer's paths (Graves, 2012), and the share of them that takes each step.
//
// Cell (t, u) has the log-probabilities of the blank, which leads to (t + 1, u), and of the next
// label, which leads to (t, u + 1). The last step is the blank of the last cell.
#pragma once

#include "common/wide.h"

namespace t2t {

struct TransducerBatch {
  int batch, time, width;      // The width is one more than the most labels.
  const int *frames, *counts;  // [B]
  const float* steps;          // [B, time, width, 2]
  float *loss, *gradient;      // [B], and like the steps.
};

// One sequence. `before` holds the sum over the paths to each cell, and `after` over those from it.
struct Lattice {
  int frames, labels, width;
  const float* steps;
  Wide *before, *after;

  T2T_SHARED Lattice(const TransducerBatch& all, int b, Wide* scratch)
      : frames(all.frames[b]),
        labels(all.counts[b]),
        width(all.width),
        steps(all.steps + int64_t{b} * all.time * all.width * 2),
        before(scratch),
        after(scratch + int64_t{all.time} * all.width) {}

  T2T_SHARED int64_t At(int t, int u) const { return int64_t{t} * width + u; }
  T2T_SHARED Wide Step(int t, int u, int kind) const { return WideExp(steps[2 * At(t, u) + kind]); }

  // The sum over the paths that leave a cell by the blank (0) or by the label (1).
  T2T_SHARED Wide Onward(int t, int u, int kind) const {
    if (kind == 1) return u < labels ? Step(t, u, 1) * after[At(t, u + 1)] : WideZero();
    if (t + 1 < frames) return Step(t, u, 0) * after[At(t + 1, u)];
    return u == labels ? Step(t, u, 0) : WideZero();
  }

  // Fills a cell of `before`, and its mirror image in `after`. It needs those above and left of it.
  T2T_SHARED void Fill(int t, int u) const {
    Wide sum = t + u == 0 ? WideOne() : WideZero();
    if (t > 0) sum = sum + before[At(t - 1, u)] * Step(t - 1, u, 0);
    if (u > 0) sum = sum + before[At(t, u - 1)] * Step(t, u - 1, 1);
    before[At(t, u)] = sum;
    t = frames - 1 - t, u = labels - u;
    after[At(t, u)] = Onward(t, u, 0) + Onward(t, u, 1);
  }

  T2T_SHARED bool HasPath() const { return frames > 0 && !IsZero(after[0]); }
  T2T_SHARED float Loss() const {
    return HasPath() ? -Log(after[0]) : labels + frames ? INFINITY : 0;
  }

  // It is 0 in the padding. A step that is NaN gives NaN.
  T2T_SHARED float Gradient(int t, int u, int kind) const {
    if (t >= frames || u + kind > labels) return 0;
    if (const float step = steps[2 * At(t, u) + kind]; step != step) return step;
    return HasPath() ? -Share(before[At(t, u)] * Onward(t, u, kind), after[0]) : 0;
  }
};

T2T_SHARED int64_t TransducerScratch(const TransducerBatch& all) {
  return int64_t{2} * all.time * all.width;
}

inline void TransducerOnCpu(const TransducerBatch& all, int b, Wide* scratch) {
  const Lattice lattice(all, b, scratch);
  for (int t = 0; t < lattice.frames; ++t) {
    for (int u = 0; u <= lattice.labels; ++u) lattice.Fill(t, u);
  }
  float *gradient = all.gradient + b * TransducerScratch(all), sum = 0;
  for (int t = 0; t < all.time; ++t) {
    for (int i = 0; i < 2 * all.width; ++i) sum += * gradient++ = lattice.Gradient(t, i / 2, i % 2);
  }
  all.loss[b] = sum == sum ? lattice.Loss() : sum;
}

// The scratch has `TransducerScratch` cells for each sequence.
void TransducerOnCuda(const TransducerBatch& all, Wide* scratch, Stream stream);

}  // namespace t2t
