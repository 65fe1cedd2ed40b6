// Dropout from a counter-based generator: a draw is a hash of the seed, the row and the column. So
// the backward pass draws the mask again, and neither threads nor the width of a vector change it.
#pragma once

#include "common/threads.h"

namespace t2t {

struct Dropout {
  static constexpr int kLevels = 1 << 16;

  uint64_t key = 0;
  int dropped = 0;  // Of kLevels.

  // The finaliser of SplitMix64 (Steele et al., 2014).
  static uint64_t Mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  static Dropout Seeded(const int32_t* seed, int dropped) {
    return {Mix(uint64_t(uint32_t(seed[0])) << 32 | uint32_t(seed[1])), dropped};
  }

  float gain() const { return float(kLevels) / (kLevels - dropped); }

  struct OfRow {
    uint32_t start, twist, threshold;
    float gain;

    // Gives 0 where a value is dropped, and else the gain.
    T2T_SHARED Floats Factors(int64_t column) const {
      Words x = Words(kLaneNumbers) + uint32_t(start + column);
      x = (x ^ x >> 16) * 0x85ebca6b;  // The finaliser of MurmurHash3, with more of the key in it.
      x = (x ^ x >> 13 ^ twist) * 0xc2b2ae35;
      x = (x ^ x >> 16) * 0x9e3779b1;
      return x >= threshold ? Floats{} + gain : Floats{};
    }
  };

  T2T_SHARED OfRow operator[](int64_t row) const {
    const uint64_t own = Mix(key + (row + 1) * 0x9e3779b97f4a7c15);
    return {uint32_t(own), uint32_t(own >> 32), uint32_t(dropped) << 16, gain()};
  }
};

// out = residual + dropout(x). The residual may be absent, and `out` may be either.
inline void AddDropped(const Matrix& x, const Matrix& residual, const Dropout& dropout,
                       const Matrix& out, const ThreadPool& pool) {
  pool.ForEachRow(x, [=](int64_t r, int64_t) {
    const Row in = x[r], skip = residual[r], to = out[r];
    const auto mask = dropout[r];
    for (int64_t c = 0; c < in.size; c += kLanes) {
      const Floats kept = mask.threshold ? in.Load(c) * mask.Factors(c) : in.Load(c);
      to.Store(c, skip.size ? skip.Load(c) + kept : kept);
    }
  });
}

}  // namespace t2t
