// Between the logits of a transducer's cells and the two steps that leave each.
#pragma once

#include "common/wide.h"

namespace t2t {

struct Cells {
  int64_t count;  // B * time * width
  int time, width, classes;
  const float* logits;       // [B, time, width, classes]
  const int32_t* following;  // [B, width], the label that leaves each column.

  T2T_SHARED const float* Row(int64_t cell) const { return logits + cell * classes; }
  T2T_SHARED int Label(int64_t cell) const {
    return Max(Min(following[cell / width / time * width + cell % width], classes - 1), 0);
  }

  // The log-probabilities of the blank and of the label, and then what normalises the row.
  T2T_SHARED void Write(int64_t cell, float partition, float* steps, float* partitions) const {
    steps[2 * cell] = Row(cell)[0] - partition;
    steps[2 * cell + 1] = Row(cell)[Label(cell)] - partition;
    partitions[cell] = partition;
  }
};

// A logit's gradient is its softmax times the share of paths in the cell, less the share that
// leaves by it. A cell that no path crosses may be padding, and hold NaN.
T2T_SHARED float Slope(float logit, float partition, float blank, float label, int k, int own) {
  const float spread = Select(blank + label != 0, -(blank + label) * Exp(logit - partition), 0.0f);
  return spread + Select(k == 0, blank, 0.0f) + Select(k == own, label, 0.0f);
}

inline void StepsOnCpu(const Cells& cells, int64_t cell, float* steps, float* partitions) {
  const float *row = cells.Row(cell), peak = Peak(row, cells.classes);
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int k = 0; k < cells.classes; ++k) sum += Exp(row[k] - peak);
  cells.Write(cell, peak + logf(sum), steps, partitions);
}

// The gradient may be written over the logits.
inline void SlopesOnCpu(const Cells& cells, int64_t cell, const float* partitions,
                        const float* of_steps, float* gradient) {
  const float *row = cells.Row(cell), partition = partitions[cell];
  const float blank = of_steps[2 * cell], label = of_steps[2 * cell + 1];
  const int own = cells.Label(cell), classes = cells.classes;
  float* out = gradient + cell * classes;
  T2T_INDEPENDENT
  for (int k = 0; k < classes; ++k) out[k] = Slope(row[k], partition, blank, label, k, own);
}

void StepsOnCuda(const Cells& cells, float* steps, float* partitions, Stream stream);
void SlopesOnCuda(const Cells& cells, const float* partitions, const float* of_steps,
                  float* gradient, Stream stream);

}  // namespace t2t
