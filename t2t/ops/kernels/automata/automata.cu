// Baum-Welch and Viterbi on a GPU. A sweep takes a block, with a thread for each state, and the
// forward and the backward one run side by side. All else takes a block for each frame.
#include "automata/automata.h"
#include "common/cuda_support.h"

namespace t2t {
namespace {

// One sequence's part of the scratch memory.
struct BaumWelchTables {
  Wide *alphas, *betas;  // [most_frames + 1, S]
  Wide* emitted;         // [most_frames, C]
  Wide* total;
  float* peaks;  // [most_frames]

  __device__ BaumWelchTables(const AutomataBatch& all, Wide* scratch, int b) {
    const int64_t frames = all.most_frames;
    alphas = scratch + b * BaumWelchScratch(all);
    betas = alphas + (frames + 1) * all.states;
    emitted = betas + (frames + 1) * all.states;
    total = emitted + frames * all.classes;
    peaks = reinterpret_cast<float*>(total + 1);
  }
};

__global__ void EmissionsKernel(AutomataBatch all, Wide* scratch) {
  const int64_t b = blockIdx.x / all.time, t = blockIdx.x % all.time;
  if (t >= all.headers[b].frames) return;
  const BaumWelchTables tables(all, scratch, b);
  const float* scores = all.scores + int64_t{blockIdx.x} * all.classes;
  const float peak = BlockPeak(scores, all.classes);
  T2T_BLOCK_FOR(c, all.classes) tables.emitted[t * all.classes + c] = WideExp(scores[c] - peak);
  if (threadIdx.x == 0) tables.peaks[t] = peak;
}

__global__ void BaumWelchSweepKernel(AutomataBatch all, Wide* scratch, float* log_totals) {
  const Automaton automaton(all, blockIdx.x / 2);
  const BaumWelchTables tables(all, scratch, automaton.b);
  const int64_t states = all.states, frames = automaton.header.frames;
  if (blockIdx.x % 2) {
    T2T_BLOCK_FOR(s, states) tables.betas[frames * states + s] = automaton.Final(s);
    for (int64_t t = frames - 1; t >= 0; --t) {
      __syncthreads();
      Wide *beta = tables.betas + t * states, *emitted = tables.emitted + t * all.classes;
      T2T_BLOCK_FOR(s, states) beta[s] = automaton.Backward(s, beta + states, emitted);
    }
    return;
  }
  T2T_BLOCK_FOR(s, states)
  tables.alphas[s] = Select(s == automaton.header.start, WideOne(), WideZero());
  for (int64_t t = 0; t < frames; ++t) {
    __syncthreads();
    Wide *alpha = tables.alphas + t * states, *emitted = tables.emitted + t * all.classes;
    T2T_BLOCK_FOR(s, states) alpha[states + s] = automaton.Forward(s, alpha, emitted);
  }
  Wide total = WideZero();
  double peaks = 0;
  T2T_BLOCK_FOR(s, states) total = total + tables.alphas[frames * states + s] * automaton.Final(s);
  T2T_BLOCK_FOR(t, frames) peaks += tables.peaks[t];
  total = BlockSum(total);
  peaks = BlockSum(peaks);
  if (threadIdx.x == 0) {
    *tables.total = total;
    log_totals[automaton.b] = automaton.LogTotal(total, peaks);
  }
}

__global__ void PosteriorsKernel(AutomataBatch all, Wide* scratch, float* log_totals,
                                 float* posteriors) {
  const Automaton automaton(all, blockIdx.x / all.time);
  const BaumWelchTables tables(all, scratch, automaton.b);
  const int64_t t = blockIdx.x % all.time;
  T2T_BLOCK_FOR(c, all.classes) {
    float posterior = 0;
    if (t < automaton.header.frames) {
      const Wide through =
          automaton.Through(c, tables.alphas + t * all.states, tables.betas + (t + 1) * all.states,
                            tables.emitted + t * all.classes);
      posterior = Posterior(through, *tables.total, log_totals[automaton.b]);
    }
    posteriors[int64_t{blockIdx.x} * all.classes + c] = posterior;
  }
}

__global__ void ViterbiKernel(AutomataBatch all, double* scratch, float* best_scores,
                              int64_t* emissions) {
  const Automaton automaton(all, blockIdx.x);
  double *best = scratch + automaton.b * ViterbiScratch(all), *next = best + all.states;
  int* back = reinterpret_cast<int*>(next + all.states);
  T2T_BLOCK_FOR(s, all.states) best[s] = s == automaton.header.start ? 0.0 : -INFINITY;
  __syncthreads();
  for (int64_t t = 0; t < automaton.header.frames; ++t) {
    T2T_BLOCK_FOR(s, all.states) {
      const Automaton::Choice choice = automaton.BestInto(s, best, t);
      next[s] = choice.score;
      back[t * all.states + s] = choice.edge;
    }
    __syncthreads();
    double* spare = best;
    best = next, next = spare;
  }
  if (threadIdx.x == 0) {
    best_scores[automaton.b] = automaton.TraceBack(best, back, emissions + automaton.b * all.time);
  }
}

}  // namespace

void BaumWelchOnCuda(const AutomataBatch& all, Wide* scratch, float* log_totals, float* posteriors,
                     Stream stream) {
  const int64_t frames = int64_t{all.batch} * all.time;
  Launch(EmissionsKernel, frames, all.classes / 4, stream, all, scratch);
  Launch(BaumWelchSweepKernel, 2 * all.batch, all.states, stream, all, scratch, log_totals);
  Launch(PosteriorsKernel, frames, all.classes, stream, all, scratch, log_totals, posteriors);
}

void ViterbiOnCuda(const AutomataBatch& all, double* scratch, float* best_scores,
                   int64_t* emissions, Stream stream) {
  Launch(ViterbiKernel, all.batch, all.states, stream, all, scratch, best_scores, emissions);
}

}  // namespace t2t
