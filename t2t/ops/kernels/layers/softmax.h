// What is computed from a row of logits: the smoothed loss, its gradient, and the likeliest ids.
// None of them makes a copy of the logits.
#pragma once

#include "common/lanes.h"

namespace t2t {

inline float Largest(const Row x) {
  Floats largest[2] = {Floats{} - INFINITY, Floats{} - INFINITY};
  for (int64_t c = 0; c < x.size; c += 2 * kLanes) {
    largest[0] = Max(x.Load(c, -INFINITY), largest[0]);
    largest[1] = Max(x.Load(c + kLanes, -INFINITY), largest[1]);
  }
  return MaxOf(Max(largest[0], largest[1]));
}

inline float ValueAt(const Row x, int64_t index) { return x.Load(index)[0]; }

struct RowSums {
  float log_partition, logits;
};

inline RowSums SumsOf(const Row x, float largest) {
  Floats exps{}, logits{};
  for (int64_t c = 0; c < x.size; c += kLanes) {
    const Floats value = x.Load(c);
    exps += x.Within(c, Exp(value - largest));
    logits += value;
  }
  return {largest + std::log(SumOf(exps)), SumOf(logits)};
}

// The gradient of three functions of the logits, each times its weight: the log-partition, the
// label's logit, and the sum of all. `out` may be x.
inline void SumsGradient(const Row x, float log_partition, int64_t label, float of_partition,
                         float of_label, float of_sum, const Row out) {
  for (int64_t c = 0; c < x.size; c += kLanes) {
    Floats slope = Exp(x.Load(c) - log_partition) * of_partition + of_sum;
    if (uint64_t(label - c) < kLanes) {
      slope += kLaneNumbers == int32_t(label - c) ? Floats{} + of_label : Floats{};
    }
    out.Store(c, slope);
  }
}

// Writes the `count` highest log-probabilities in order, and their ids. Of equals, the lower id
// comes first. Where too few are above -infinity, the rest has id 0.
inline void Likeliest(const Row x, int count, float* log_probs, int32_t* ids) {
  constexpr int kGroup = 8 * kLanes;
  std::fill_n(log_probs, count, -INFINITY);
  std::fill_n(ids, count, 0);
  const float* const logits = (const float*)x.data;
  for (int64_t first = 0; first < x.size; first += kGroup) {
    // Few groups hold anything that beats the last of the best so far.
    const Row group{(char*)(logits + first), std::min<int64_t>(kGroup, x.size - first), false};
    if (!(Largest(group) > log_probs[count - 1])) continue;
    for (int64_t id = first; id < first + group.size; ++id) {
      if (!(logits[id] > log_probs[count - 1])) continue;
      int place = count - 1;
      for (; place && log_probs[place - 1] < logits[id]; --place) {
        log_probs[place] = log_probs[place - 1];
        ids[place] = ids[place - 1];
      }
      log_probs[place] = logits[id];
      ids[place] = id;
    }
  }
  const float log_partition = SumsOf(x, log_probs[0]).log_partition;
  for (int i = 0; i < count; ++i) log_probs[i] -= log_partition;
}

}  // namespace t2t
