// Products in int8. Each row of the left side and each column of the right has a scale of its own.
//
// In T5 and Llama a few channels dwarf the others, which would then round to nothing. So both sides
// are first turned by Hadamard's matrix, 64 channels at a time. That spreads a large value over its
// block, and leaves the product as it is (Ashkboos et al., 2024).
#pragma once

#include "common/product.h"

namespace t2t {

// The sums of a deeper product could overflow 32 bits.
constexpr int64_t kDeepestInt8 = 1 << 16;

constexpr int kMixed = 64;

template <int kDistance = kLanes / 2>
T2T_SHARED Floats MixedLanes(Floats x) {
  const Floats signs = (kLaneNumbers & kDistance) != 0 ? Floats{} - 1 : Floats{} + 1;
  x = x * signs + Shuffle<Partner<kDistance>>(x, x);
  if constexpr (kDistance > 1) x = MixedLanes<kDistance / 2>(x);
  return x;
}

// Writes x with each whole block turned, the rest as it is, and zeros up to a multiple of 16.
inline void Mix(const Row x, float* out) {
  constexpr int kVectors = kMixed / kLanes;
  int64_t c = 0;
  for (; c + kMixed <= x.size; c += kMixed) {
    const Row whole{x.data + c * (x.is_half ? 2 : 4), kMixed, x.is_half};
    Floats block[kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) block[i] = MixedLanes(whole.Load(i * kLanes) * 0.125f);
#pragma GCC unroll 4
    for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const Floats first = block[i], second = block[i + distance];
        block[i] = first + second, block[i + distance] = first - second;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) Write(out + c + i * kLanes, block[i]);
  }
  for (; c < RoundUp(x.size, 16); c += kLanes) Write(out + c, x.Load(c));
}

T2T_SHARED Floats Magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// What becomes 127 in a row of the left side. Compared as whole numbers, NaN is the largest.
inline float LargestValue(const float* x, int64_t size) {
  Ints bits{};
  for (int64_t c = 0; c < size; c += kLanes) bits = Max(bits, Ints(Magnitude(Read<Floats>(x + c))));
  return Floats(Ints{} + MaxOf(bits))[0];
}

// What becomes 126 in a column of the right side: the largest sum, in a four, of the values of one
// sign. Of each eight values, 0, 1, 4 and 5 are a four, and so are the rest. Rounding adds at most
// 2, and 128 * 255 fits 16 bits. So AVX2 can add four products before it widens them, which is half
// as fast again. Other processors round alike, and so give the same sums.
inline float LargestFour(const float* x, int64_t size) {
  const auto fours = [](const float* at, auto map) {
    Floats sums = map(Read<Floats>(at));
    if constexpr (kLanes == 4) sums += map(Read<Floats>(at + 4));
    if constexpr (kLanes > 4) sums += Shuffle<Partner<4>>(sums, sums);
    return Magnitude(sums + Shuffle<Partner<1>>(sums, sums));
  };
  Ints bits{};
  for (int64_t c = 0; c < size; c += std::max(kLanes, 8)) {
    bits = Max(bits, Ints(fours(x + c, Magnitude) + fours(x + c, [](Floats y) { return y; })));
  }
  return Floats(Ints{} + MaxOf(bits))[0] / 2;
}

inline int64_t Int8WordsIn(int64_t depth) { return RoundUp(depth, 8) / 4; }

// Writes a vector of either side as bytes, up to the end of a vector of words. Returns its scale,
// which is not finite if a value is not.
inline float Quantize(const Row x, bool is_left, char* out) {
  thread_local Workspace room;
  const int64_t size = RoundUp(x.size, 16);
  float* const mixed = room.Take(1, size + 4 * kLanes).floats(0);
  Mix(x, mixed);
  const float largest = is_left ? LargestValue(mixed, size) : LargestFour(mixed, size);
  const float most = is_left ? 127 : 126, factor = most / Max(1e-30f, largest);
  const float rounder = kRounder + is_left * Int8Words::kOffset;
  for (int64_t c = 0; c < size; c += 4 * kLanes) {
    const auto rounded = [&](int i) {
      return Words(Read<Floats>(mixed + c + i * kLanes) * factor + rounder);
    };
    Write(out + c, LowBytes(rounded(0), rounded(1), rounded(2), rounded(3)));
  }
  return largest / most;
}

struct QuantizedRows {
  Matrix words;
  float* scales;
};

// Of a matrix in the shape of x, whose rows `row_at` gives.
template <typename RowAt>
QuantizedRows QuantizeRows(const Matrix& x, Workspace& room, const ThreadPool& pool,
                           const RowAt& row_at) {
  if (x.columns > kDeepestInt8) {
    Refuse("int8 takes at most ", kDeepestInt8, " inputs to a layer, not ", x.columns, ".");
  }
  const int64_t words = Int8WordsIn(x.columns);
  const Matrix all = room.Take(x.rows + CeilDiv(x.rows, std::max<int64_t>(words, 1)), words + 1);
  const QuantizedRows rows{all.Rows(0, x.rows).Columns(0, words), all.floats(x.rows)};
  pool.ForEachRow(x, [&](int64_t r, int64_t) {
    rows.scales[r] = Quantize(row_at(r), true, rows.words[r].data);
  });
  return rows;
}

}  // namespace t2t
