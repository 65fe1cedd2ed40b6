// Weighted automata whose edges each consume one frame: their checks, and the steps of Baum-Welch
// and Viterbi. Each step gathers over the edges of one state or class, so none needs an atomic.
#pragma once

#include <numeric>

#include "common/wide.h"

namespace t2t {

struct Edge {
  int source, target, emission;
  float weight;
  Wide factor;  // exp(weight), relative to the automaton's largest.
};

struct AutomatonHeader {
  int frames, start;
  float weight_peak, final_peak;
};

// The edges of each automaton, ordered by one of their fields and then by their index.
struct EdgeOrder {
  std::vector<int> edges;   // [B, E]
  std::vector<int> bounds;  // [B, keys + 1]
};

struct EdgeIndex {
  const int *edges, *bounds;
  int keys;
};

struct Automata {
  int batch, states, most_edges, most_frames = 0;
  std::vector<AutomatonHeader> headers;  // [B]
  std::vector<Edge> edges;               // [B, E]
  std::vector<int> edge_counts;          // [B]
  std::vector<float> finals;             // [B, S]

  EdgeOrder OrderBy(int Edge::* field, int keys) const {
    EdgeOrder order{std::vector<int>(edges.size()), std::vector<int>(batch * (keys + size_t{1}))};
    for (int64_t b = 0; b < batch; ++b) {
      const Edge* own = edges.data() + b * most_edges;
      int* bounds = order.bounds.data() + b * (keys + 1);
      for (int e = 0; e < edge_counts[b]; ++e) ++bounds[own[e].*field];
      std::partial_sum(bounds, bounds + keys + 1, bounds);
      for (int e = edge_counts[b] - 1; e >= 0; --e) {
        order.edges[b * most_edges + --bounds[own[e].*field]] = e;
      }
    }
    return order;
  }
};

// The arrays of a Python Automaton, not yet checked.
struct RawAutomata {
  int batch, states, most_edges;
  const int64_t *sources, *targets, *emissions;
  const float* weights;
  std::vector<int> edge_counts;
  const int64_t* starts;
  const float* finals;
};

inline Automata CheckAutomata(const RawAutomata& raw, const std::vector<int>& frames, int classes) {
  Automata checked{raw.batch, raw.states, raw.most_edges};
  checked.edges.resize(int64_t{raw.batch} * raw.most_edges);
  checked.edge_counts = raw.edge_counts;
  checked.finals.assign(raw.finals, raw.finals + int64_t{raw.batch} * raw.states);
  for (int64_t b = 0; b < raw.batch; ++b) {
    const auto index = [b](const char* what, int e, int64_t value, int count, const char* of) {
      if (value < 0 || value >= count) {
        Refuse("Sequence ", b, ": ", what, e < 0 ? "" : " of edge " + std::to_string(e), " is ",
               value, ", out of range for ", count, of);
      }
      return static_cast<int>(value);
    };
    const int64_t first = b * raw.most_edges;
    const AutomatonHeader header{frames[b],
                                 index("the start", -1, raw.starts[b], raw.states, " states."),
                                 Peak(raw.weights + first, raw.edge_counts[b]),
                                 Peak(raw.finals + b * raw.states, raw.states)};
    if (std::isnan(header.weight_peak) || std::isnan(header.final_peak)) {
      Refuse("Sequence ", b, ": a weight of the automaton is NaN or +infinity.");
    }
    if (frames[b] > kMostFrames) Refuse("Sequence ", b, " has over ", kMostFrames, " frames.");
    CheckCells(b, frames[b], 2 * int64_t{raw.states} + classes);
    for (int e = 0; e < raw.edge_counts[b]; ++e) {
      checked.edges[first + e] = {
          index("the source", e, raw.sources[first + e], raw.states, " states."),
          index("the target", e, raw.targets[first + e], raw.states, " states."),
          index("the emission", e, raw.emissions[first + e], classes, " classes."),
          raw.weights[first + e], WideExp(raw.weights[first + e] - header.weight_peak)};
    }
    checked.headers.push_back(header);
    checked.most_frames = std::max(checked.most_frames, frames[b]);
  }
  return checked;
}

struct AutomataBatch {
  int batch, time, classes, states, most_edges, most_frames;
  const AutomatonHeader* headers;
  const Edge* edges;
  const float* finals;
  EdgeIndex by_target, by_source, by_emission;  // Viterbi needs only the first.
  const float* scores;                          // [B, T, C]
};

// One sequence of a batch, and the arithmetic on it.
struct Automaton {
  const AutomataBatch& all;
  const int64_t b;
  const AutomatonHeader header;
  const Edge* const edges;
  const float *const finals, *const scores;

  T2T_SHARED Automaton(const AutomataBatch& batch, int64_t sequence)
      : all(batch),
        b(sequence),
        header(batch.headers[sequence]),
        edges(batch.edges + sequence * batch.most_edges),
        finals(batch.finals + sequence * batch.states),
        scores(batch.scores + sequence * batch.time * batch.classes) {}

  struct Range {
    const int *first, *last;
    T2T_SHARED const int* begin() const { return first; }
    T2T_SHARED const int* end() const { return last; }
  };

  T2T_SHARED Range Edges(const EdgeIndex& index, int key) const {
    const int *own = index.edges + b * all.most_edges,
              *bounds = index.bounds + b * (index.keys + 1);
    return {own + bounds[key], own + bounds[key + 1]};
  }

  T2T_SHARED Wide Final(int state) const { return WideExp(finals[state] - header.final_peak); }

  // `emitted` holds one frame's probabilities, `alpha` the states before it, and `beta` after it.
  T2T_SHARED Wide Forward(int state, const Wide* alpha, const Wide* emitted) const {
    Wide sum = WideZero();
    for (int e : Edges(all.by_target, state))
      sum = sum + alpha[edges[e].source] * Factor(e, emitted);
    return sum;
  }

  T2T_SHARED Wide Backward(int state, const Wide* beta, const Wide* emitted) const {
    Wide sum = WideZero();
    for (int e : Edges(all.by_source, state))
      sum = sum + beta[edges[e].target] * Factor(e, emitted);
    return sum;
  }

  T2T_SHARED Wide Through(int emission, const Wide* alpha, const Wide* beta,
                          const Wide* emitted) const {
    Wide sum = WideZero();
    for (int e : Edges(all.by_emission, emission)) {
      sum = sum + alpha[edges[e].source] * edges[e].factor * beta[edges[e].target];
    }
    return sum * emitted[emission];
  }

  T2T_SHARED Wide Factor(int e, const Wide* emitted) const {
    return edges[e].factor * emitted[edges[e].emission];
  }

  // Puts back the peaks that were taken out. `frame_peaks` is the sum of the frames'.
  T2T_SHARED float LogTotal(Wide total, double frame_peaks) const {
    return Log(total) + frame_peaks + double{header.weight_peak} * header.frames +
           header.final_peak;
  }

  struct Choice {
    double score;
    int edge;  // The last of the path.

    // NaN wins, so that it reaches the result.
    T2T_SHARED bool Beats(const Choice& other) const {
      return score != score || score > other.score || (score == other.score && edge < other.edge);
    }
  };

  T2T_SHARED Choice BestInto(int state, const double* best, int64_t t) const {
    Choice choice{-INFINITY, -1};
    for (int e : Edges(all.by_target, state)) {
      const Edge& edge = edges[e];
      const Choice other{best[edge.source] + edge.weight + scores[t * all.classes + edge.emission],
                         e};
      if (other.Beats(choice)) choice = other;
    }
    return choice;
  }

  // `back` holds the edge that BestInto chose for each frame and state. Writes all T emissions.
  T2T_SHARED float TraceBack(const double* best, const int* back, int64_t* emissions) const {
    const int64_t last = header.frames - 1;
    Choice choice{-INFINITY, -1};
    int state = 0;
    for (int s = 0; s < all.states; ++s) {
      const Choice other{best[s] + finals[s], last < 0 ? 0 : back[last * all.states + s]};
      if (other.Beats(choice)) choice = other, state = s;
    }
    for (int t = 0; t < all.time; ++t) emissions[t] = 0;
    for (int64_t t = last; t >= 0 && choice.score > -INFINITY; --t) {
      const Edge& edge = edges[back[t * all.states + state]];
      emissions[t] = edge.emission;
      state = edge.source;
    }
    return choice.score;
  }
};

// A posterior is 0 where there is no path, and NaN where the total is.
T2T_SHARED float Posterior(Wide through, Wide total, float log_total) {
  return log_total != log_total ? NAN : IsZero(total) ? 0.0f : Share(through, total);
}

// Scratch for one sequence: in Wides for Baum-Welch, and in doubles for Viterbi.
T2T_SHARED int64_t BaumWelchScratch(const AutomataBatch& all) {
  return (all.most_frames + int64_t{1}) * (2 * int64_t{all.states} + all.classes + 1);
}
T2T_SHARED int64_t ViterbiScratch(const AutomataBatch& all) {
  return (all.most_frames / 2 + int64_t{3}) * all.states;
}

void BaumWelchOnCuda(const AutomataBatch& all, Wide* scratch, float* log_totals, float* posteriors,
                     Stream stream);
void ViterbiOnCuda(const AutomataBatch& all, double* scratch, float* best_scores,
                   int64_t* emissions, Stream stream);

}  // namespace t2t
