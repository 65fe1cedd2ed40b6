// Connectionist temporal classification (Graves et al., 2006): its checks and its recurrence.
//
// Position u of a sweep has two states: the blank before label u, and label u. Sweeping the
// reversed labels over the reversed frames gives the backward variables. The blank's posterior is
// what the labels leave of 1, so only their forward variables are kept.
#pragma once

#include "common/wide.h"

namespace t2t {

// Checked labels. A skipped sequence has no frames and no labels, so its loss and gradient are 0.
struct CtcLabels {
  int blank, most_labels = 0, most_frames = 0;
  std::vector<int> frames, counts, skipped;  // [B]
  std::vector<int> labels;                   // [B, most_labels]
};

struct CtcBatch {
  int batch, time, classes, most_labels, most_frames, blank;
  bool label_loop;
  const int *frames, *counts, *labels;
  const float* logits;  // [B, T, C]
  float* loss;          // [B]
  float* gradient;      // [B, T, C]
};

inline int CheckedBlank(int64_t blank, int classes) {
  if (blank < -classes || blank >= classes) {
    Refuse("The blank is ", blank, ", but there are ", classes, " classes.");
  }
  return blank < 0 ? blank + classes : blank;
}

// `stride` is the distance between sequences in `labels`, or negative if they lie end to end.
inline CtcLabels CheckCtcLabels(const int64_t* labels, int64_t stride, std::vector<int> frames,
                                std::vector<int> counts, int classes, int64_t blank,
                                bool label_loop, bool skip_infeasible) {
  CtcLabels checked{CheckedBlank(blank, classes)};
  const int batch = frames.size();
  std::vector<const int64_t*> starts;
  for (int b = 0; b < batch; ++b) {
    starts.push_back(labels);
    int needed = counts[b];
    for (int u = 0; u < counts[b]; ++u) {
      if (labels[u] < 0 || labels[u] >= classes) {
        Refuse("Sequence ", b, ": label ", u, " is ", labels[u], ", out of range for ", classes,
               " classes.");
      }
      if (labels[u] == checked.blank) {
        Refuse("Sequence ", b, ": label ", u, " is ", labels[u], ", which is the blank.");
      }
      needed += label_loop && u > 0 && labels[u] == labels[u - 1];
    }
    labels += stride < 0 ? counts[b] : stride;
    if (needed > frames[b] && !skip_infeasible) {
      Refuse("Sequence ", b, " has no alignment: its ", counts[b], " labels need ", needed,
             " frames, but it has ", frames[b], ". infeasible=\"skip\" gives it a loss of 0.");
    }
    checked.skipped.push_back(needed > frames[b]);
    if (needed > frames[b]) frames[b] = counts[b] = 0;
    if (frames[b] > kMostFrames) Refuse("Sequence ", b, " has over ", kMostFrames, " frames.");
    checked.most_labels = std::max(checked.most_labels, counts[b]);
    checked.most_frames = std::max(checked.most_frames, frames[b]);
    CheckCells(b, checked.most_frames, checked.most_labels);
  }
  checked.labels.resize(int64_t{batch} * checked.most_labels);
  for (int b = 0; b < batch; ++b) {
    std::copy_n(starts[b], counts[b], checked.labels.begin() + int64_t{b} * checked.most_labels);
  }
  checked.frames = std::move(frames);
  checked.counts = std::move(counts);
  return checked;
}

// The labels of one sequence, in the order of a sweep.
struct CtcOrder {
  const int* labels;
  int count;
  bool reversed, label_loop;

  T2T_SHARED int operator[](int u) const { return labels[reversed ? count - 1 - u : u]; }
  // Whether label u may directly follow label u - 1.
  T2T_SHARED bool MaySkipBlank(int u) const {
    return !label_loop || (u > 0 && u < count && (*this)[u] != (*this)[u - 1]);
  }
};

struct CtcCell {
  Wide blank, label;
  Wide entering;  // The label's state before this frame's emission.
};

// Moves position u on by one frame. The emissions are those of the blank and of label u.
T2T_SHARED CtcCell CtcStep(Wide blank, Wide label_before, Wide label, bool may_skip_blank,
                           bool label_loop, Wide blank_emission, Wide label_emission) {
  const Wide into_blank = blank + label_before;
  const Wide entering =
      Select(may_skip_blank, into_blank, blank) + Select(label_loop, label, WideZero());
  return {into_blank * blank_emission, entering * label_emission, entering};
}

// Emissions are relative to each frame's peak. `log_normalizer` is the sum of their log-totals.
T2T_SHARED float CtcLoss(Wide total, double log_normalizer) {
  const double loss = log_normalizer - Log(total);
  return loss < 0 ? 0.0f : static_cast<float>(loss);
}

// Where the loss is infinite the gradient is 0, and where it is NaN so is the gradient.
T2T_SHARED float CtcGradientOfNonFinite(float loss) { return loss == loss ? 0.0f : loss; }

int64_t CtcCudaScratch(const CtcBatch& ctc);  // In Wides.
void CtcOnCuda(const CtcBatch& ctc, Wide* scratch, Stream stream);

}  // namespace t2t
