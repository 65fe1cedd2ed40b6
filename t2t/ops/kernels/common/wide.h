// Probabilities as a float times a power of two that has 32 bits of its own.
//
// Sums over paths usually run in log space. There a float loses digits as the sum grows, about
// 0.004 of a nat at 10,000 frames, and each addition costs an exp and a log. A Wide keeps seven
// digits at any magnitude, and adds and multiplies in a few plain instructions.
#pragma once

#include "common/common.h"

namespace t2t {

struct Wide {
  float mantissa;  // Always positive.
  int32_t exponent;
};

// Zero is a number so small that kMostFrames of growth cannot lift it above kZeroBelow, which is
// about exp(-5e8).
constexpr int32_t kZeroExponent = -1000000000, kZeroBelow = -720000000;
constexpr int kMostFrames = 1 << 22;

T2T_SHARED Wide WideZero() { return {1.0f, kZeroExponent}; }
T2T_SHARED Wide WideOne() { return {1.0f, 0}; }
T2T_SHARED bool IsZero(Wide x) { return x.exponent < kZeroBelow; }

template <typename To, typename From>
T2T_SHARED To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// 2 to a power of at most 127. It is 0 from -127 down.
T2T_SHARED float Pow2(int32_t power) { return BitCast<float>(Max(power + 127, 0) << 23); }

// These two work on bits, since a compiler may turn `?:` into a branch, and then not vectorise.
template <typename T>
T2T_SHARED T Select(bool condition, T a, T b) {
  const int32_t mask = -int32_t{condition};
  return BitCast<T>((BitCast<int32_t>(a) & mask) | (BitCast<int32_t>(b) & ~mask));
}

// Limits the size of x, and keeps its sign. NaN counts as too large.
T2T_SHARED float Limit(float x, float most) {
  return copysignf(BitCast<float>(Min(BitCast<int32_t>(fabsf(x)), BitCast<int32_t>(most))), x);
}

T2T_SHARED Wide Select(bool condition, Wide a, Wide b) {
  return {Select(condition, a.mantissa, b.mantissa), Select(condition, a.exponent, b.exponent)};
}

T2T_SHARED Wide operator+(Wide a, Wide b) {
  const int32_t top = Max(a.exponent, b.exponent);
  return {a.mantissa * Pow2(a.exponent - top) + b.mantissa * Pow2(b.exponent - top), top};
}

// Also brings the mantissa back into [1, 2), which a sum does not.
T2T_SHARED Wide operator*(Wide a, Wide b) {
  const int32_t bits = BitCast<int32_t>(a.mantissa * b.mantissa);
  return {BitCast<float>((bits & 0x007fffff) | 0x3f800000),
          Max(a.exponent + b.exponent + (bits >> 23) - 127, kZeroExponent)};
}

// part / whole, where the whole is not zero.
T2T_SHARED float Share(Wide part, Wide whole) {
  return part.mantissa * (1.0f / whole.mantissa) * Pow2(Min(part.exponent - whole.exponent, 127));
}

T2T_SHARED double Log(Wide x) {
  return IsZero(x) ? -INFINITY : log(double{x.mantissa}) + x.exponent * 0.6931471805599453;
}

// exp(x) for x <= 0, by a Taylor series around the nearest power of two. NaN counts as -infinity.
T2T_SHARED Wide WideExp(float x) {
  x = -Limit(fabsf(x), 6.9e8f);
  const int32_t n = static_cast<int32_t>(x * 1.44269504f - 0.5f);
  const float whole = static_cast<float>(n);
  // ln 2 in two parts, of which the first multiplies exactly.
  const float r = Limit(x - whole * 0.693359375f + whole * 2.12194440e-4f, 0.5f);
  float sum = 1.0f / 5040;
  sum = sum * r + 1.0f / 720;
  sum = sum * r + 1.0f / 120;
  sum = sum * r + 1.0f / 24;
  sum = sum * r + 1.0f / 6;
  sum = sum * r + 0.5f;
  sum = sum * r + 1.0f;
  return {sum * r + 1.0f, n};
}

// The same as a float.
T2T_SHARED float Exp(float x) {
  const Wide wide = WideExp(x);
  return wide.mantissa * Pow2(wide.exponent);
}

// Scores are shifted by their peak before WideExp. Taken from the largest of them, with each passed
// through Rank, the peak is NaN if one is NaN or +infinity, and 0 if all are -infinity.
T2T_SHARED float Rank(float score) { return score == score ? score : INFINITY; }
T2T_SHARED float PeakOf(float largest) {
  return largest == INFINITY ? NAN : largest == -INFINITY ? 0.0f : largest;
}

// Wides with their two parts apart, as vector loads need them.
struct WideRow {
  float* mantissas;
  int32_t* exponents;

  T2T_SHARED Wide operator[](int i) const { return {mantissas[i], exponents[i]}; }
  T2T_SHARED void Set(int i, Wide x) const { mantissas[i] = x.mantissa, exponents[i] = x.exponent; }
};

// The memory of such a row.
struct Wides {
  std::vector<float> mantissas;
  std::vector<int32_t> exponents;

  explicit Wides(size_t count = 0) : mantissas(count), exponents(count) {}
  void Add(Wide x) { mantissas.push_back(x.mantissa), exponents.push_back(x.exponent); }
  WideRow row() { return {mantissas.data(), exponents.data()}; }
};

inline float Peak(const float* scores, int count) {
  float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) largest = Max(Rank(scores[i]), largest);
  return PeakOf(largest);
}

}  // namespace t2t
