// CTC on a GPU. The softmax and the gradient take a block for each frame. The sweeps take a block
// for each sequence, and a thread for each label. No atomics, so results repeat exactly.
#include "common/cuda_support.h"
#include "ctc/ctc.h"

namespace t2t {
namespace {

struct FrameTotals {
  float peak;
  float rest;  // The total relative to the peak, less 1: a float keeps it even where it is tiny.
};

// One sequence's part of the scratch memory.
struct CtcTables {
  FrameTotals* totals;  // [most_frames]
  Wide* alpha;          // [most_frames, most_labels]; later each mantissa holds a posterior.
  Wide* blanks;         // [most_labels + 1]
  Wide* labels;         // [2, most_labels + 1]

  __host__ __device__ static int64_t Size(const CtcBatch& ctc) {
    return (int64_t{ctc.most_frames} + 3) * (ctc.most_labels + 1);
  }
  __device__ CtcTables(const CtcBatch& ctc, Wide* scratch, int b) {
    Wide* own = scratch + b * Size(ctc);
    totals = reinterpret_cast<FrameTotals*>(own);
    alpha = own + ctc.most_frames;
    blanks = alpha + int64_t{ctc.most_frames} * ctc.most_labels;
    labels = blanks + ctc.most_labels + 1;
  }
};

__global__ void CtcTotalsKernel(CtcBatch ctc, Wide* scratch) {
  const int b = blockIdx.x / ctc.time, t = blockIdx.x % ctc.time;
  if (t >= ctc.frames[b]) return;
  const float* logits = ctc.logits + int64_t{blockIdx.x} * ctc.classes;
  const float peak = BlockPeak(logits, ctc.classes);
  double total = 0;
  T2T_BLOCK_FOR(c, ctc.classes) total += Exp(logits[c] - peak);
  total = BlockSum(total);
  if (threadIdx.x == 0) {
    CtcTables(ctc, scratch, b).totals[t] = {peak, total > 0 ? static_cast<float>(total - 1) : NAN};
  }
}

// Calls visit(t, u, cell) for each frame and label, and returns the total over all alignments.
template <typename Visit>
__device__ Wide Sweep(const CtcBatch& ctc, const CtcTables& tables, bool reversed, Visit visit) {
  const int b = blockIdx.x, frames = ctc.frames[b], count = ctc.counts[b];
  const CtcOrder order{ctc.labels + int64_t{b} * ctc.most_labels, count, reversed, ctc.label_loop};
  Wide *before = tables.labels, *after = before + count + 1;
  T2T_BLOCK_FOR(u, count + 1) {
    tables.blanks[u] = Select(u == 0, WideOne(), WideZero());
    before[u] = WideZero();
  }
  __syncthreads();
  for (int step = 0; step < frames; ++step) {
    const int t = reversed ? frames - 1 - step : step;
    const float* logits = ctc.logits + (int64_t{b} * ctc.time + t) * ctc.classes;
    const float peak = tables.totals[t].peak;
    T2T_BLOCK_FOR(u, count + 1) {
      const CtcCell cell =
          CtcStep(tables.blanks[u], u ? before[u - 1] : WideZero(), before[u],
                  order.MaySkipBlank(u), ctc.label_loop, WideExp(logits[ctc.blank] - peak),
                  u < count ? WideExp(logits[order[u]] - peak) : WideZero());
      tables.blanks[u] = cell.blank;
      after[u] = cell.label;
      if (u < count) visit(t, reversed ? count - 1 - u : u, cell);
    }
    __syncthreads();
    Wide* spare = before;
    before = after, after = spare;
  }
  const Wide total = tables.blanks[count] + (count ? before[count - 1] : WideZero());
  __syncthreads();
  return total;
}

__global__ void CtcSweepsKernel(CtcBatch ctc, Wide* scratch) {
  const CtcTables tables(ctc, scratch, blockIdx.x);
  const int64_t stride = ctc.most_labels;
  const Wide total = Sweep(ctc, tables, false, [&](int t, int u, CtcCell cell) {
    tables.alpha[t * stride + u] = cell.label;
  });
  Sweep(ctc, tables, true, [&](int t, int u, CtcCell cell) {
    Wide& alpha = tables.alpha[t * stride + u];
    alpha.mantissa = Share(alpha * cell.entering, total);
  });
  double log_normalizer = 0;
  T2T_BLOCK_FOR(t, ctc.frames[blockIdx.x]) log_normalizer += log1p(double{tables.totals[t].rest});
  log_normalizer = BlockSum(log_normalizer);
  if (threadIdx.x == 0) ctc.loss[blockIdx.x] = CtcLoss(total, log_normalizer);
}

__global__ void CtcGradientKernel(CtcBatch ctc, Wide* scratch) {
  const int b = blockIdx.x / ctc.time, t = blockIdx.x % ctc.time;
  const float* logits = ctc.logits + int64_t{blockIdx.x} * ctc.classes;
  float* gradient = ctc.gradient + int64_t{blockIdx.x} * ctc.classes;
  if (t >= ctc.frames[b] || !(ctc.loss[b] < INFINITY)) {
    const float value = t < ctc.frames[b] ? CtcGradientOfNonFinite(ctc.loss[b]) : 0.0f;
    T2T_BLOCK_FOR(c, ctc.classes) gradient[c] = value;
    return;
  }
  const CtcTables tables(ctc, scratch, b);
  const FrameTotals totals = tables.totals[t];
  T2T_BLOCK_FOR(c, ctc.classes) gradient[c] = Exp(logits[c] - totals.peak) / (1 + totals.rest);
  // A thread changes only the classes that it has just written.
  const unsigned lanes = blockDim.x - 1;
  float own_labels = 0;
  for (int u = 0; u < ctc.counts[b]; ++u) {
    const int label = ctc.labels[int64_t{b} * ctc.most_labels + u];
    if ((label & lanes) != threadIdx.x) continue;
    const float posterior = tables.alpha[int64_t{t} * ctc.most_labels + u].mantissa;
    gradient[label] -= posterior;
    own_labels += posterior;
  }
  const float all_labels = BlockSum(own_labels);
  if ((ctc.blank & lanes) == threadIdx.x) gradient[ctc.blank] -= 1 - all_labels;
}

}  // namespace

int64_t CtcCudaScratch(const CtcBatch& ctc) { return ctc.batch * CtcTables::Size(ctc); }

void CtcOnCuda(const CtcBatch& ctc, Wide* scratch, Stream stream) {
  const int64_t frames = int64_t{ctc.batch} * ctc.time;
  Launch(CtcTotalsKernel, frames, ctc.classes / 4, stream, ctc, scratch);
  Launch(CtcSweepsKernel, ctc.batch, ctc.most_labels + 1, stream, ctc, scratch);
  Launch(CtcGradientKernel, frames, ctc.classes / 4, stream, ctc, scratch);
}

}  // namespace t2t
