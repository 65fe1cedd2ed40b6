// Baum-Welch in vector code, for an automaton where all edges into a state have one emission, as in
// CTC and HMMs. A frame is then a product by a sparse matrix, and one by each state's emission.
#pragma once

#include "automata/automata.h"

namespace t2t {

// Each state's emission, or nothing if one has several.
inline std::vector<int> EmissionsOfStates(const Automaton& automaton) {
  std::vector<int> emissions(automaton.all.states);
  for (int s = 0; s < automaton.all.states; ++s) {
    const Automaton::Range into = automaton.Edges(automaton.all.by_target, s);
    for (const int e : into) {
      emissions[s] = automaton.edges[*into.first].emission;
      if (automaton.edges[e].emission != emissions[s]) return {};
    }
  }
  return emissions;
}

// Layer k holds the k-th edge of each state that has so many. States are ranked by their number of
// edges, so those of a layer are the first ones, and no two of its edges add to the same sum.
class Layers {
 public:
  // `other` is the state at the far end from the one that `index` lists an edge under.
  Layers(const Automaton& automaton, const EdgeIndex& index, int Edge::* other)
      : states_(automaton.all.states), sums_(states_.size()) {
    const auto count = [&](int state) {
      return automaton.Edges(index, state).last - automaton.Edges(index, state).first;
    };
    std::iota(states_.begin(), states_.end(), 0);
    std::stable_sort(states_.begin(), states_.end(),
                     [&](int a, int b) { return count(a) > count(b); });
    for (int k = 0; k < count(states_[0]); ++k) {
      int rank = 0;
      for (; rank < int(states_.size()) && k < count(states_[rank]); ++rank) {
        const Edge& edge = automaton.edges[automaton.Edges(index, states_[rank]).first[k]];
        others_.push_back(edge.*other);
        factors_.Add(edge.factor);
      }
      sizes_.push_back(rank);
    }
    gathered_.resize(others_.size());
  }

  // Writes each state's sum of `factor * values[other]`. `out` may be `values`.
  void Multiply(const Wide* values, Wide* out) {
    const int count = states_.size(), *const states = states_.data();
    const Wide* const gathered = Gather(values, others_, gathered_.data());
    const WideRow factors = factors_.row(), sums = sums_.row();
    for (int rank = 0; rank < count; ++rank) sums.Set(rank, WideZero());
    int first = 0;
    for (const int size : sizes_) {
      T2T_INDEPENDENT
      for (int rank = 0; rank < size; ++rank) {
        sums.Set(rank, sums[rank] + At(gathered, first + rank) * factors[first + rank]);
      }
      first += size;
    }
    for (int rank = 0; rank < count; ++rank) out[states[rank]] = sums[rank];
  }

  // This is left to plain code, which moves each Wide in one piece.
  static Wide* Gather(const Wide* values, const std::vector<int>& places, Wide* out) {
    const int count = places.size(), *const at = places.data();
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) memcpy(out + i, values + at[i], sizeof(Wide));
    return out;
  }

  // A compiler makes vector code only where the parts are read by themselves.
  static T2T_SHARED Wide At(const Wide* x, int i) { return {x[i].mantissa, x[i].exponent}; }

 private:
  std::vector<int> states_, sizes_, others_;
  std::vector<Wide> gathered_;
  Wides factors_, sums_;
};

class LayeredSteps {
 public:
  LayeredSteps(const Automaton& automaton, std::vector<int> emissions)
      : forward_(automaton, automaton.all.by_target, &Edge::source),
        backward_(automaton, automaton.all.by_source, &Edge::target),
        emissions_(std::move(emissions)),
        emitted_(emissions_.size()),
        shares_(emissions_.size()) {}

  void Forward(Wide* alpha, const Wide* frame) {
    forward_.Multiply(alpha, alpha + emissions_.size());
    Emit(frame, alpha + emissions_.size());
  }

  // Adds to the frame's posteriors, and takes beta back before it.
  void Backward(const Wide* alpha, const Wide* frame, Wide total, Wide* beta, float* posteriors) {
    const int count = emissions_.size();
    float* const shares = shares_.data();
    T2T_INDEPENDENT
    for (int s = 0; s < count; ++s) {
      shares[s] = Share(Layers::At(alpha, count + s) * Layers::At(beta, s), total);
    }
    for (int s = 0; s < count; ++s) {
      if (shares[s] != 0) posteriors[emissions_[s]] += shares[s];
    }
    Emit(frame, beta);
    backward_.Multiply(beta, beta);
  }

 private:
  void Emit(const Wide* frame, Wide* x) {
    const int count = emissions_.size();
    const Wide* const emitted = Layers::Gather(frame, emissions_, emitted_.data());
    T2T_INDEPENDENT
    for (int s = 0; s < count; ++s) {
      const Wide product = Layers::At(x, s) * Layers::At(emitted, s);
      x[s].mantissa = product.mantissa, x[s].exponent = product.exponent;
    }
  }

  Layers forward_, backward_;
  std::vector<int> emissions_;
  std::vector<Wide> emitted_;
  std::vector<float> shares_;
};

}  // namespace t2t
