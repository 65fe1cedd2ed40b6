// What is computed from a row of logits: the smoothed loss, its gradient, and the likeliest ids.
// None of them makes a copy of the logits.
#pragma once

#include <functional>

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
  // Each lane of each part has a best. At least `count` logits reach the lowest of the best few,
  // and only those few lanes need a second look.
  const float* const logits = (const float*)x.data;
  const int parts = 4 * CeilDiv(count, kLanes);
  const int64_t size = RoundUp(CeilDiv(x.size, parts), kLanes);
  thread_local std::vector<float> room;
  room.resize(2 * parts * kLanes);
  float *const bests = room.data(), *const ranked = bests + parts * kLanes;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = std::min(part * size, x.size);
    Floats best = Floats{} - INFINITY;
    ForEachVector(logits + first, std::min(size, x.size - first), -INFINITY,
                  [&](int64_t, Floats y) { best = Max(y, best); });
    Write(bests + part * kLanes, best), Write(ranked + part * kLanes, best);
  }
  std::nth_element(ranked, ranked + count - 1, ranked + parts * kLanes, std::greater<>());
  const float enough = ranked[count - 1];
  std::fill_n(log_probs, count, -INFINITY);
  std::fill_n(ids, count, 0);
  for (int64_t lane = 0; lane < parts * kLanes; ++lane) {
    const int64_t first = lane / kLanes * size, end = std::min(first + size, x.size);
    for (int64_t id = first + lane % kLanes; bests[lane] >= enough && id < end; id += kLanes) {
      const float logit = logits[id];
      if (!(logit >= enough)) continue;
      const auto beats = [&](int i) {
        return logit > log_probs[i] || (logit == log_probs[i] && id < ids[i]);
      };
      if (!beats(count - 1)) continue;
      int place = count - 1;
      for (; place && beats(place - 1); --place) {
        log_probs[place] = log_probs[place - 1];
        ids[place] = ids[place - 1];
      }
      log_probs[place] = logit;
      ids[place] = id;
    }
  }
  Floats exps{};
  const float largest = log_probs[0];
  ForEachVector(logits, x.size, -INFINITY, [&](int64_t, Floats y) { exps += Exp(y - largest); });
  const float log_partition = largest + std::log(SumOf(exps));
  for (int i = 0; i < count; ++i) log_probs[i] -= log_partition;
}

}  // namespace t2t
