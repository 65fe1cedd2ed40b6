// Baum-Welch, its segmental form, and Viterbi, for one sequence.
#pragma once

#include "automata/layered_cpu.h"

namespace t2t {

// The steps of any automaton, edge by edge. Each frame's alpha follows the one before in memory.
class PlainSteps {
 public:
  explicit PlainSteps(const Automaton& automaton)
      : automaton_(automaton), after_(automaton.all.states) {}

  void Forward(Wide* alpha, const Wide* frame) {
    for (size_t s = 0; s < after_.size(); ++s)
      alpha[after_.size() + s] = automaton_.Forward(s, alpha, frame);
  }

  void Backward(const Wide* alpha, const Wide* frame, Wide total, Wide* beta, float* posteriors) {
    for (int c = 0; c < automaton_.all.classes; ++c) {
      posteriors[c] = Share(automaton_.Through(c, alpha, beta, frame), total);
    }
    std::copy_n(beta, after_.size(), after_.data());
    for (size_t s = 0; s < after_.size(); ++s)
      beta[s] = automaton_.Backward(s, after_.data(), frame);
  }

 private:
  const Automaton& automaton_;
  std::vector<Wide> after_;
};

template <typename Steps>
float BaumWelch(const Automaton& automaton, Steps steps, Wide* scratch, float* posteriors) {
  const int64_t states = automaton.all.states, classes = automaton.all.classes;
  const int64_t frames = automaton.header.frames;
  Wide *alphas = scratch, *beta = alphas + (frames + 1) * states, *emitted = beta + states;

  std::fill_n(alphas, states, WideZero());
  alphas[automaton.header.start] = WideOne();
  double peaks = 0;
  for (int64_t t = 0; t < frames; ++t) {
    const float *scores = automaton.scores + t * classes, peak = Peak(scores, classes);
    Wide *frame = emitted + t * classes, *alpha = alphas + t * states;
    peaks += peak;
    T2T_INDEPENDENT
    for (int c = 0; c < classes; ++c) frame[c] = WideExp(scores[c] - peak);
    steps.Forward(alpha, frame);
  }
  Wide total = WideZero();
  for (int s = 0; s < states; ++s) {
    beta[s] = automaton.Final(s);
    total = total + alphas[frames * states + s] * beta[s];
  }
  const float log_total = automaton.LogTotal(total, peaks);

  std::fill_n(posteriors, automaton.all.time * classes, 0.0f);
  if (IsZero(total) || std::isnan(log_total)) {
    std::fill_n(posteriors, frames * classes, Posterior(total, total, log_total));
    return log_total;
  }
  for (int64_t t = frames - 1; t >= 0; --t) {
    steps.Backward(alphas + t * states, emitted + t * classes, total, beta,
                   posteriors + t * classes);
  }
  return log_total;
}

inline float BaumWelchOnCpu(const Automaton& automaton, Wide* scratch, float* posteriors) {
  const std::vector<int> emissions = EmissionsOfStates(automaton);
  if (emissions.empty()) return BaumWelch(automaton, PlainSteps(automaton), scratch, posteriors);
  if (Diagonals::Suit(automaton)) {
    return BaumWelch(automaton, LayeredSteps<Diagonals>(automaton, emissions), scratch, posteriors);
  }
  return BaumWelch(automaton, LayeredSteps<Layers>(automaton, emissions), scratch, posteriors);
}

inline float ViterbiOnCpu(const Automaton& automaton, double* scratch, int64_t* emissions) {
  const int64_t states = automaton.all.states;
  double *best = scratch, *next = best + states;
  int* back = reinterpret_cast<int*>(next + states);
  std::fill_n(best, states, -INFINITY);
  best[automaton.header.start] = 0;
  for (int64_t t = 0; t < automaton.header.frames; ++t, std::swap(best, next)) {
    for (int s = 0; s < states; ++s) {
      const Automaton::Choice choice = automaton.BestInto(s, best, t);
      next[s] = choice.score;
      back[t * states + s] = choice.edge;
    }
  }
  return automaton.TraceBack(best, back, emissions);
}

// Scores and posteriors are [T, longest, C], by start, length less 1, and label. Paths differ in
// their number of edges, so no peak can be taken out of them all, and this runs in log space.
// The scratch has 2 * (frames + 1) * states doubles.
inline float SegmentalOnCpu(const Automata& all, int64_t b, int longest, int64_t classes,
                            const float* scores, double* scratch, float* posteriors) {
  const int64_t states = all.states, frames = all.headers[b].frames;
  const Edge* edges = all.edges.data() + b * all.most_edges;
  double *alpha = scratch, *beta = alpha + (frames + 1) * states;
  std::fill(alpha, beta + frames * states, -INFINITY);
  std::copy_n(all.finals.begin() + b * states, states, beta + frames * states);
  alpha[all.headers[b].start] = 0;

  // Calls visit(from, to, place, score) for each edge and length that starts at frame t.
  const auto each_segment = [&](int64_t t, auto visit) {
    for (int64_t length = 1; length <= longest && t + length <= frames; ++length) {
      for (const Edge* edge = edges; edge < edges + all.edge_counts[b]; ++edge) {
        const int64_t place = (t * longest + length - 1) * classes + edge->emission;
        visit(t * states + edge->source, (t + length) * states + edge->target, place,
              double{edge->weight} + scores[place]);
      }
    }
  };
  for (int64_t t = frames - 1; t >= 0; --t) {
    each_segment(t, [&](int64_t from, int64_t to, int64_t, double score) {
      beta[from] = LogAdd(beta[from], score + beta[to]);
    });
  }
  const double total = beta[all.headers[b].start];
  for (int64_t t = 0; t < frames && total != -INFINITY; ++t) {
    each_segment(t, [&](int64_t from, int64_t to, int64_t place, double score) {
      alpha[to] = LogAdd(alpha[to], alpha[from] + score);
      posteriors[place] += std::exp(alpha[from] + score + beta[to] - total);
    });
  }
  return total;
}

}  // namespace t2t
