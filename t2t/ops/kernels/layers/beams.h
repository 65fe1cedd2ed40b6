// What a beam search does between two steps of its model, for one example. search/beam.py says it
// in plain ops, of which it takes seventy: for a small model, as long as a layer.
#pragma once

#include <numeric>

#include "common/common.h"

namespace t2t {

// Of one example.
struct Hypotheses {
  int32_t *ids, *lengths;  // [beam, time] and [beam]
  float* scores;           // [beam]
};

// The indices of the `count` highest, in order. Of equals the first comes first, and NaN before
// all.
inline std::vector<int> Highest(const std::vector<float>& scores, int count) {
  const auto rank = [&](int i) { return scores[i] == scores[i] ? scores[i] : INFINITY; };
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int a, int b) {
    return rank(a) > rank(b) || (rank(a) == rank(b) && a < b);
  });
  order.resize(count);
  return order;
}

struct BeamStep {
  int beam, time, position;
  int width, each;  // The candidates are [width, each]. At the first step one row stands for all.
  int ranked;       // So many of them are looked at.
  const std::vector<int>& ends;
  bool is_strict;  // Transformers' rules: only the best `beam` may end, and all do at the limit.

  struct Example {
    const float* log_probs;
    const int32_t* ids;
    bool is_running;
    int generated, limit;
    float penalty;
    Hypotheses alive, ended;
  };

  // Writes hypotheses that are one longer, the last id of each live one, and the row it came from.
  void Run(const Example& x, Hypotheses alive, Hypotheses ended, int32_t* last,
           int32_t* parents) const {
    std::vector<float> totals(int64_t{beam} * each);
    for (int64_t k = 0; k < beam; ++k) {
      for (int64_t i = 0; i < each; ++i)
        totals[k * each + i] = x.alive.scores[k] + x.log_probs[k % width * each + i];
    }
    const std::vector<int> best = Highest(totals, ranked);
    const auto parent = [&](int i) { return best[i] / each % width; };
    const auto id = [&](int i) { return x.ids[parent(i) * each + best[i] % each]; };
    std::vector<float> going_on(ranked), ending(x.ended.scores, x.ended.scores + beam);
    for (int i = 0; i < ranked; ++i) {
      const bool is_end = (x.generated > 0 && std::count(ends.begin(), ends.end(), id(i))) ||
                          (is_strict && x.generated >= x.limit);
      const bool is_accepted = is_end && x.is_running && !(is_strict && i >= beam);
      ending.push_back(is_accepted ? totals[best[i]] / x.penalty : -INFINITY);
      going_on[i] = is_end ? -INFINITY : totals[best[i]];
    }
    const std::vector<int> done = Highest(ending, beam), kept = Highest(going_on, beam);
    for (int k = 0; k < beam; ++k) {
      if (const int i = done[k] - beam; i < 0) {
        Keep(x.ended, done[k], ended, k);
      } else {
        Extend(x.alive, parent(i), id(i), ending[done[k]], ended, k);
      }
      last[k] = id(kept[k]), parents[k] = parent(kept[k]);
      if (x.is_running) {
        Extend(x.alive, parents[k], last[k], going_on[kept[k]], alive, k);
      } else {
        Keep(x.alive, k, alive, k);
      }
    }
  }

 private:
  void Extend(Hypotheses from, int64_t row, int32_t id, float score, Hypotheses to,
              int64_t k) const {
    *std::copy_n(from.ids + row * time, time, to.ids + k * (time + 1)) = id;
    to.lengths[k] = position, to.scores[k] = score;
  }

  void Keep(Hypotheses from, int64_t row, Hypotheses to, int64_t k) const {
    Extend(from, row, 0, from.scores[row], to, k);
    to.lengths[k] = from.lengths[row];
  }
};

}  // namespace t2t
