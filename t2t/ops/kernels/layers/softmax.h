// What is computed from a row of logits: the smoothed loss, its gradient, and the likeliest ids.
// None of them makes a copy of the logits.
#pragma once

#include <tuple>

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
    exps += x.Within(c, ExpOfTerm(value - largest));
    logits += value;
  }
  return {largest + std::log(SumOf(exps)), SumOf(logits)};
}

// The gradient of three functions of the logits, each times its weight: the log-partition, the
// label's logit, and the sum of all. `out` may be x.
inline void SumsGradient(const Row x, float log_partition, int64_t label, float of_partition,
                         float of_label, float of_sum, const Row out) {
  for (int64_t c = 0; c < x.size; c += kLanes) {
    Floats slope = ExpOfTerm(x.Load(c) - log_partition) * of_partition + of_sum;
    if (uint64_t(label - c) < kLanes) {
      slope += kLaneNumbers == int32_t(label - c) ? Floats{} + of_label : Floats{};
    }
    out.Store(c, slope);
  }
}

// A value that at least `count` logits reach, and few more. Also gives the largest.
inline std::pair<float, float> EnoughAndLargest(const Row x, int count) {
  // Each lane of each part has a best, and of those it is the lowest of the best few.
  const int parts = 2 * CeilDiv(count, kLanes);
  const int64_t size = RoundUp(CeilDiv(x.size, parts), kLanes);
  thread_local Workspace room;
  float* const bests = room.Take(1, parts * kLanes).floats(0);
  Floats largest = Floats{} - INFINITY, enough = largest;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = std::min(part * size, x.size);
    Floats best = Floats{} - INFINITY;
    ForEachVector((const float*)x.data + first, std::min(size, x.size - first), -INFINITY,
                  [&](int64_t, Floats y) { best = Max(y, best); });
    Write(bests + part * kLanes, best);
    largest = Max(best, largest);
  }
  for (int64_t part = 0; part < parts; ++part) {
    const Floats own = Read<Floats>(bests + part * kLanes);
    Ints reaching{};
    for (int i = 0; i < parts * kLanes; ++i) reaching -= Floats{} + bests[i] >= own;
    enough = reaching >= count ? Max(own, enough) : enough;
  }
  return {MaxOf(enough), MaxOf(largest)};
}

// Writes the `count` highest log-probabilities in order, and their ids. Of equals, the lower id
// comes first. Where too few are above -infinity, the rest has id 0.
inline void Likeliest(const Row x, int count, float* log_probs, int32_t* ids) {
  const float* const logits = (const float*)x.data;
  float enough, largest;
  std::tie(enough, largest) = EnoughAndLargest(x, count);
  thread_local Workspace room;
  int32_t *const looks = (int32_t*)room.Take(1, x.size / kLanes + 2).data, *end = looks;
  Floats exps{};
  ForEachVector(logits, x.size, -INFINITY, [&](int64_t first, Floats y) {
    exps += ExpOfTerm(y - largest);
    *end = first;
    end += LanesOf(y >= enough) != 0;
  });
  std::fill_n(log_probs, count, -INFINITY);
  std::fill_n(ids, count, 0);
  for (const int32_t* look = looks; look < end; ++look) {
    for (int lanes = LanesOf(x.Load(*look, NAN) >= enough); lanes; lanes &= lanes - 1) {
      const int32_t id = *look + __builtin_ctz(lanes);
      int place = count - 1;
      if (!(logits[id] > log_probs[place])) continue;
      for (; place && logits[id] > log_probs[place - 1]; --place) {
        log_probs[place] = log_probs[place - 1];
        ids[place] = ids[place - 1];
      }
      log_probs[place] = logits[id];
      ids[place] = id;
    }
  }
  const float log_partition = largest + std::log(SumOf(exps));
  for (int i = 0; i < count; ++i) log_probs[i] -= log_partition;
}

}  // namespace t2t
