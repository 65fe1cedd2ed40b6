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

// This is left to plain code, which moves each Wide in one piece.
inline Wide* Gather(const Wide* values, const std::vector<int>& places, Wide* out) {
  const int count = places.size(), *const at = places.data();
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) memcpy(out + i, values + at[i], sizeof(Wide));
  return out;
}

// A compiler makes vector code only where the parts are read by themselves.
T2T_SHARED Wide At(const Wide* x, int i) { return {x[i].mantissa, x[i].exponent}; }

// And only where they are written as one type.
T2T_SHARED void Put(Wide* x, int i, Wide value) {
  typedef int32_t __attribute__((may_alias)) Bits;
  ((Bits*)x)[2 * int64_t{i}] = BitCast<int32_t>(value.mantissa);
  ((Bits*)x)[2 * int64_t{i} + 1] = value.exponent;
}

// Layer k holds the k-th edge of each state that has so many. States are ranked by their number of
// edges, so those of a layer are the first ones, and no two of its edges add to the same sum.
class Layers {
 public:
  // `other` is the state at the far end from the one that `index` lists an edge under.
  Layers(const Automaton& automaton, const EdgeIndex& index, int Edge::* other)
      : ranks_(automaton.all.states), ranked_(ranks_.size()), sums_(ranks_.size()) {
    std::vector<int> states(ranks_.size());
    const auto count = [&](int state) {
      return automaton.Edges(index, state).last - automaton.Edges(index, state).first;
    };
    std::iota(states.begin(), states.end(), 0);
    std::stable_sort(states.begin(), states.end(),
                     [&](int a, int b) { return count(a) > count(b); });
    for (size_t rank = 0; rank < states.size(); ++rank) ranks_[states[rank]] = rank;
    for (int k = 0; k < count(states[0]); ++k) {
      int rank = 0;
      for (; rank < int(states.size()) && k < count(states[rank]); ++rank) {
        const Edge& edge = automaton.edges[automaton.Edges(index, states[rank]).first[k]];
        others_.push_back(edge.*other);
        factors_.Add(edge.factor);
      }
      sizes_.push_back(rank);
    }
    gathered_.resize(others_.size());
  }

  // Writes each state's sum of `factor * values[other]`. `out` may be `values`.
  void Multiply(const Wide* values, Wide* out) {
    const int count = ranks_.size();
    const Wide* const gathered = Gather(values, others_, gathered_.data());
    const WideRow factors = factors_.row(), sums = sums_.row();
    int first = sizes_.empty() ? 0 : sizes_[0];
    T2T_INDEPENDENT
    for (int rank = 0; rank < first; ++rank) sums.Set(rank, At(gathered, rank) * factors[rank]);
    for (int rank = first; rank < count; ++rank) sums.Set(rank, WideZero());
    for (size_t k = 1; k < sizes_.size(); first += sizes_[k++]) {
      const int size = sizes_[k];
      T2T_INDEPENDENT
      for (int rank = 0; rank < size; ++rank) {
        sums.Set(rank, sums[rank] + At(gathered, first + rank) * factors[first + rank]);
      }
    }
    Wide* const ranked = ranked_.data();
    T2T_INDEPENDENT
    for (int rank = 0; rank < count; ++rank) Put(ranked, rank, sums[rank]);
    Gather(ranked, ranks_, out);
  }

 private:
  std::vector<int> ranks_, sizes_, others_;
  std::vector<Wide> ranked_, gathered_;
  Wides factors_, sums_;
};

// In a chain, as in CTC and HMMs, each edge stays or goes one or two states on. Those that go
// equally far are a diagonal of the matrix, which needs nothing gathered.
class Diagonals {
 public:
  static constexpr int kCount = 3;

  static bool Suit(const Automaton& automaton) {
    for (int s = 0; s < automaton.all.states; ++s) {
      for (const int e : automaton.Edges(automaton.all.by_target, s)) {
        if (unsigned(s - automaton.edges[e].source) >= kCount) return false;
      }
    }
    return true;
  }

  Diagonals(const Automaton& automaton, const EdgeIndex& index, int Edge::* other)
      : count_(automaton.all.states),
        step_(other == &Edge::source ? -1 : 1),
        factors_(kCount * count_),
        values_(count_ + 2 * kCount) {
    const WideRow factors = factors_.row();
    for (int i = 0; i < kCount * count_; ++i) factors.Set(i, WideZero());
    for (int i = 0; i < count_ + 2 * kCount; ++i) values_.row().Set(i, WideZero());
    for (int s = 0; s < count_; ++s) {
      for (const int e : automaton.Edges(index, s)) {
        const int i = (automaton.edges[e].*other - s) * step_ * count_ + s;
        factors.Set(i, factors[i] + automaton.edges[e].factor);
      }
    }
  }

  // As in `Layers`.
  void Multiply(const Wide* values, Wide* out) {
    const int count = count_, step = step_;
    const WideRow factors = factors_.row(), padded = values_.row();
    T2T_INDEPENDENT
    for (int s = 0; s < count; ++s) padded.Set(kCount + s, At(values, s));
    T2T_INDEPENDENT
    for (int s = 0; s < count; ++s) {
      const auto term = [&](int k) {
        return padded[kCount + s + k * step] * factors[k * count + s];
      };
      Put(out, s, term(0) + term(1) + term(2));
    }
  }

 private:
  int count_, step_;
  Wides factors_, values_;
};

// `Edges` is `Layers` or `Diagonals`.
template <typename Edges>
class LayeredSteps {
 public:
  LayeredSteps(const Automaton& automaton, std::vector<int> emissions)
      : forward_(automaton, automaton.all.by_target, &Edge::source),
        backward_(automaton, automaton.all.by_source, &Edge::target),
        emissions_(std::move(emissions)),
        by_emission_(emissions_.size()),
        emitted_(emissions_.size()),
        shares_(emissions_.size()) {
    std::iota(by_emission_.begin(), by_emission_.end(), 0);
    std::stable_sort(by_emission_.begin(), by_emission_.end(),
                     [&](int a, int b) { return emissions_[a] < emissions_[b]; });
  }

  void Forward(Wide* alpha, const Wide* frame) {
    forward_.Multiply(alpha, alpha + emissions_.size());
    Emit(frame, alpha + emissions_.size());
  }

  // Writes the frame's posteriors, which start as zeros, and takes beta back before it.
  void Backward(const Wide* alpha, const Wide* frame, Wide total, Wide* beta, float* posteriors) {
    const int count = emissions_.size();
    float* const shares = shares_.data();
    T2T_INDEPENDENT
    for (int s = 0; s < count; ++s) {
      shares[s] = Share(At(alpha, count + s) * At(beta, s), total);
    }
    // Each emission's sum stays in a register. In CTC half of the states add to the blank's.
    const int *const order = by_emission_.data(), *const emissions = emissions_.data();
    for (int i = 0; i < count;) {
      const int emission = emissions[order[i]];
      float sum = 0;
      for (; i < count && emissions[order[i]] == emission; ++i) sum += shares[order[i]];
      posteriors[emission] = sum;
    }
    Emit(frame, beta);
    backward_.Multiply(beta, beta);
  }

 private:
  void Emit(const Wide* frame, Wide* x) {
    const int count = emissions_.size();
    const Wide* const emitted = Gather(frame, emissions_, emitted_.data());
    T2T_INDEPENDENT
    for (int s = 0; s < count; ++s) Put(x, s, At(x, s) * At(emitted, s));
  }

  Edges forward_, backward_;
  std::vector<int> emissions_, by_emission_;
  std::vector<Wide> emitted_;
  std::vector<float> shares_;
};

}  // namespace t2t
