// The CTC loss and gradient of one sequence, vectorised across its labels.
#pragma once

#include "ctc/ctc.h"

namespace t2t {

class CtcSweep {
 public:
  // Whole vectors. The positions past the last label emit nothing.
  static int Width(int labels) { return (labels + 8) / 8 * 8; }

  explicit CtcSweep(CtcOrder order)
      : width_(Width(order.count)),
        label_loop_(order.label_loop),
        may_skip_(width_),
        shifted_(width_, -INFINITY),
        mantissas_(4 * (width_ + 1), 1.0f),
        exponents_(4 * (width_ + 1), kZeroExponent) {
    for (int u = 0; u < order.count; ++u) labels_.push_back(order[u]);
    for (int u = 0; u < width_; ++u) may_skip_[u] = order.MaySkipBlank(u);
    blanks().Set(0, WideOne());
  }

  void Advance(const float* logits, float peak, int blank) {
    const int count = labels_.size(), width = width_, *may_skip = may_skip_.data();
    float* shifted = shifted_.data();
    for (int u = 0; u < count; ++u) shifted[u] = logits[labels_[u]] - peak;
    const Wide blank_emission = WideExp(logits[blank] - peak);
    const WideRow blank_row = blanks(), before = labels(), into = entering();
    turn_ ^= 1;
    const WideRow after = labels();
    const bool label_loop = label_loop_;
    T2T_INDEPENDENT
    for (int u = 0; u < width; ++u) {
      const CtcCell cell = CtcStep(blank_row[u], before[u - 1], before[u], may_skip[u], label_loop,
                                   blank_emission, WideExp(shifted[u]));
      blank_row.Set(u, cell.blank);
      after.Set(u, cell.label);
      into.Set(u, cell.entering);
    }
  }

  Wide Total() { return blanks()[labels_.size()] + labels()[int(labels_.size()) - 1]; }
  WideRow labels() { return Row(turn_); }
  WideRow entering() { return Row(2); }

 private:
  WideRow blanks() { return Row(3); }
  // Index -1 of a row is a zero.
  WideRow Row(int row) {
    const int start = row * (width_ + 1) + 1;
    return {&mantissas_[start], &exponents_[start]};
  }

  int width_, turn_ = 0;
  bool label_loop_;
  std::vector<int> labels_, may_skip_;
  std::vector<float> shifted_, mantissas_;
  std::vector<int32_t> exponents_;
};

// Writes the softmax, and returns the log of the total relative to the peak.
inline double Softmax(const float* logits, int classes, float peak, float* softmax) {
  T2T_INDEPENDENT
  for (int c = 0; c < classes; ++c) softmax[c] = Exp(logits[c] - peak);
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int c = 0; c < classes; ++c) total += softmax[c];
  const float scale = 1 / total;
  for (int c = 0; c < classes; ++c) softmax[c] *= scale;
  return peak == peak && total > 0 ? std::log(total) : NAN;
}

inline int64_t CtcCpuScratch(const CtcBatch& ctc) {  // In Wides.
  return int64_t{ctc.most_frames} * ctc.most_labels;
}

inline void CtcOnCpu(const CtcBatch& ctc, int b, Wide* scratch) {
  const int64_t classes = ctc.classes, frames = ctc.frames[b];
  const int count = ctc.counts[b], *labels = ctc.labels + int64_t{b} * ctc.most_labels;
  const float* logits = ctc.logits + b * classes * ctc.time;
  float* gradient = ctc.gradient + b * classes * ctc.time;
  const auto alpha = [&](int64_t t) {
    Wide* row = scratch + t * count;
    return WideRow{reinterpret_cast<float*>(row), reinterpret_cast<int32_t*>(row) + count};
  };

  std::vector<float> peaks(frames), posteriors(count);
  CtcSweep forward({labels, count, false, ctc.label_loop});
  double log_normalizer = 0;
  for (int64_t t = 0; t < frames; ++t) {
    peaks[t] = Peak(logits + t * classes, classes);
    log_normalizer += Softmax(logits + t * classes, classes, peaks[t], gradient + t * classes);
    forward.Advance(logits + t * classes, peaks[t], ctc.blank);
    std::copy_n(forward.labels().mantissas, count, alpha(t).mantissas);
    std::copy_n(forward.labels().exponents, count, alpha(t).exponents);
  }
  const Wide total = forward.Total();
  ctc.loss[b] = CtcLoss(total, log_normalizer);
  std::fill(gradient + frames * classes, gradient + ctc.time * classes, 0.0f);
  if (!std::isfinite(ctc.loss[b])) {
    std::fill_n(gradient, frames * classes, CtcGradientOfNonFinite(ctc.loss[b]));
    return;
  }

  CtcSweep backward({labels, count, true, ctc.label_loop});
  for (int64_t t = frames - 1; t >= 0; --t) {
    backward.Advance(logits + t * classes, peaks[t], ctc.blank);
    const WideRow before = alpha(t), after = backward.entering();
    float *shares = posteriors.data(), *frame = gradient + t * classes, all_labels = 0;
    T2T_INDEPENDENT
    for (int u = 0; u < count; ++u) shares[u] = Share(before[u] * after[count - 1 - u], total);
#pragma omp simd reduction(+ : all_labels)
    for (int u = 0; u < count; ++u) all_labels += shares[u];
    for (int u = 0; u < count; ++u) frame[labels[u]] -= shares[u];
    frame[ctc.blank] -= 1 - all_labels;
  }
}

}  // namespace t2t
