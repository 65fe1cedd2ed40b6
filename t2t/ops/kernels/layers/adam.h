// The gradient's norm and Adam's update, each in one pass over all the variables.
#pragma once

#include "common/threads.h"

namespace t2t {

// Tensors are cut into pieces of one size, so that threads share the work evenly.
struct Piece {
  static constexpr int64_t kSize = 1 << 14;
  int tensor;
  int64_t first, count;

  static std::vector<Piece> Cut(const std::vector<int64_t>& sizes) {
    std::vector<Piece> pieces;
    for (size_t i = 0; i < sizes.size(); ++i) {
      for (int64_t first = 0; first < sizes[i]; first += kSize) {
        pieces.push_back({int(i), first, std::min(kSize, sizes[i] - first)});
      }
    }
    return pieces;
  }
};

inline float SumOfSquares(const float* values, int64_t count) {
  Floats sums[4] = {};
  for (int64_t i = 0; i < count; i += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) {
      const Floats x = Read<Floats>(values + i + j * kLanes, 4 * (count - i - j * kLanes));
      sums[j] += x * x;
    }
  }
  return SumOf(sums[0] + sums[1] + sums[2] + sums[3]);
}

struct Adam {
  float scale;      // Of the gradient, from clipping.
  float penalty;    // Times the weight, it is added to the gradient.
  float shrinking;  // The share of the weight that is taken off first.
  float step_size;  // The rate, with the correction of both moments' bias.
  float beta1, beta2, epsilon;

  void Update(const float* gradient, float* weight, float* m, float* v, int64_t count) const {
    const Adam own = *this;
    T2T_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      const float g = gradient[i] * own.scale + own.penalty * weight[i];
      m[i] += (g - m[i]) * (1 - own.beta1);
      v[i] += (g * g - v[i]) * (1 - own.beta2);
      weight[i] -= own.shrinking * weight[i] + own.step_size * m[i] / (sqrtf(v[i]) + own.epsilon);
    }
  }
};

}  // namespace t2t
