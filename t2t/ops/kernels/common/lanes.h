// Vectors, and rows of float32 or bfloat16 that are read and written a vector at a time.
// The compiler maps the vectors to AVX-512, AVX, SSE or NEON, or to plain numbers.
#pragma once

#include <utility>

#include "common/common.h"
#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace t2t {

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define T2T_AVX512
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

template <size_t... kLane>
constexpr Ints LaneNumbers(std::index_sequence<kLane...>) {
  return Ints{kLane...};
}
constexpr Ints kLaneNumbers = LaneNumbers(std::make_index_sequence<kLanes>());

// Reads a vector, of which only the first `bytes` exist, an even number. The rest is zeros.
// Around a call of memcpy, a loop would keep its vectors in memory, so masks serve where they can.
template <typename V>
T2T_SHARED V Read(const void* from, int64_t bytes = sizeof(V)) {
  V vector{};
  if (__builtin_expect(bytes >= int64_t{sizeof(V)}, 1)) {
    memcpy(&vector, from, sizeof(V));
  } else if (bytes > 0) {
#if defined(T2T_AVX512)
    const __m512i whole = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
    memcpy(&vector, &whole, sizeof(V));
#elif defined(__AVX2__)
    const int32_t words = bytes / 4;
    Ints whole = Ints(_mm256_maskload_epi32((const int*)from, __m256i(kLaneNumbers < words)));
    if (uint16_t last; bytes & 2) {
      memcpy(&last, (const char*)from + bytes - 2, 2);
      whole |= (kLaneNumbers == words) & int32_t{last};
    }
    memcpy(&vector, &whole, sizeof(V));
#else
    V part{};
    memcpy(&part, from, bytes);
    vector = part;
#endif
  }
  return vector;
}

template <typename V>
T2T_SHARED void Write(void* to, V vector, int64_t bytes = sizeof(V)) {
  if (__builtin_expect(bytes >= int64_t{sizeof(V)}, 1)) {
    memcpy(to, &vector, sizeof(V));
  } else if (bytes > 0) {
    const V part = vector;
#if defined(__AVX2__) && !defined(T2T_AVX512)
    for (int64_t i = 0; i < bytes; i += 2) {
      memcpy((char*)to + i, (const char*)&part + i, 2);
      asm volatile("");  // Or the loop would become that call again.
    }
#else
    memcpy(to, &part, bytes);
#endif
  }
}

template <int (*kPick)(int), typename V, size_t... kLane>
T2T_SHARED V Shuffle(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
}

// Lane i of the result is lane kPick(i) of a followed by b.
template <int (*kPick)(int), typename V>
T2T_SHARED V Shuffle(V a, V b) {
  return Shuffle<kPick>(a, b, std::make_index_sequence<kLanes>());
}

template <int kDistance>
constexpr int Partner(int lane) {
  return lane ^ kDistance;
}

template <int kDistance = kLanes / 2, typename V, typename Join>
T2T_SHARED auto Reduce(V x, Join join) {
  x = join(x, Shuffle<Partner<kDistance>>(x, x));
  if constexpr (kDistance == 1) {
    return +x[0];
  } else {
    return Reduce<kDistance / 2>(x, join);
  }
}

template <typename V>
T2T_SHARED auto SumOf(V x) {
  return Reduce(x, [](V a, V b) { return a + b; });
}

// Lane i holds the sum of x[i % 4].
T2T_SHARED Floats SumsOfFour(const Floats (&x)[4]) {
  const auto joined = [](auto distance, Floats a, Floats b) {
    const Ints is_second = (kLaneNumbers & int(distance)) != 0;
    const Floats other = is_second ? a : b;
    return (is_second ? b : a) + Shuffle<Partner<distance>>(other, other);
  };
  constexpr std::integral_constant<int, 1> kOne;
  Floats sums =
      joined(std::integral_constant<int, 2>(), joined(kOne, x[0], x[1]), joined(kOne, x[2], x[3]));
  if constexpr (kLanes > 4) sums += Shuffle<Partner<4 % kLanes>>(sums, sums);
  if constexpr (kLanes > 8) sums += Shuffle<Partner<8 % kLanes>>(sums, sums);
  return sums;
}

template <typename V>
T2T_SHARED auto MaxOf(V x) {
  return Reduce(x, [](V a, V b) { return Max(a, b); });
}

// A bit for each lane in which a comparison holds.
T2T_SHARED int LanesOf(Ints holds) {
#if defined(T2T_AVX512)
  return _mm512_test_epi32_mask(__m512i(holds), __m512i(holds));
#elif defined(__AVX__)
  return _mm256_movemask_ps(__m256(holds));
#else
  return SumOf(holds & (Ints{} + 1) << kLaneNumbers);
#endif
}

template <int kFirst>
constexpr int Zipped(int lane) {
  return kFirst + lane / 2 + lane % 2 * kLanes;
}

T2T_SHARED void Transpose(Words (&square)[kLanes]) {
#if defined(__AVX2__) && !defined(T2T_AVX512)
  // Here only the last round crosses between the halves of a vector, which is slow.
  __m256i twos[8], fours[8];
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    twos[i] = _mm256_unpacklo_epi32(__m256i(square[i]), __m256i(square[i + 1]));
    twos[i + 1] = _mm256_unpackhi_epi32(__m256i(square[i]), __m256i(square[i + 1]));
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int first = i / 2 * 4 + i % 2;
    fours[2 * i] = _mm256_unpacklo_epi64(twos[first], twos[first + 2]);
    fours[2 * i + 1] = _mm256_unpackhi_epi64(twos[first], twos[first + 2]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    square[i] = Words(_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20));
    square[i + 4] = Words(_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31));
  }
#else
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Words zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = Shuffle<Zipped<0>>(square[i], square[i + kLanes / 2]);
      zipped[2 * i + 1] = Shuffle<Zipped<kLanes / 2>>(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
#endif
}

// Each half in the low bits of a word.
T2T_SHARED Words Spread(Halves halves) {
#if defined(T2T_AVX512)
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// The low half of each word of a, and then of b.
T2T_SHARED Words LowHalves(Words a, Words b) {
#if defined(__AVX2__) && !defined(T2T_AVX512)
  const __m256i mixed = _mm256_packus_epi32(__m256i(a & 0xffff), __m256i(b & 0xffff));
  return Words(_mm256_permute4x64_epi64(mixed, 0xd8));
#else
  const Halves both[] = {__builtin_convertvector(a, Halves), __builtin_convertvector(b, Halves)};
  return Read<Words>(both);
#endif
}

// The low byte of each word of the four, in their order.
T2T_SHARED Words LowBytes(Words a, Words b, Words c, Words d) {
#if defined(T2T_AVX512)
  const auto halves = [](Words x, Words y) {
    return _mm512_packus_epi32(__m512i(x & 255), __m512i(y & 255));
  };
  const Ints mixed = Ints(_mm512_packus_epi16(halves(a, b), halves(c, d)));
  return Words(
      _mm512_permutexvar_epi32(__m512i(kLaneNumbers % 4 * 4 + kLaneNumbers / 4), __m512i(mixed)));
#elif defined(__AVX2__)
  const auto halves = [](Words x, Words y) {
    return _mm256_packus_epi32(__m256i(x & 255), __m256i(y & 255));
  };
  const __m256i mixed = _mm256_packus_epi16(halves(a, b), halves(c, d));
  return Words(_mm256_permutevar8x32_epi32(mixed, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const auto low = [](Words x) { return __builtin_convertvector(x, Bytes); };
  const Bytes all[] = {low(a), low(b), low(c), low(d)};
  return Read<Words>(all);
#endif
}

// The nearest bfloat16, and of two the even one.
T2T_SHARED Halves Narrow(Floats x) {
#if defined(T2T_AVX512) && defined(__AVX512BF16__)
  return Halves(_mm512_cvtneps_pbh(x));
#else
  const Words bits = Words(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
#endif
}

// Added to a float below 2^22, this leaves the nearest whole number in its low bits.
constexpr float kRounder = 12582912.0f;

// exp(x) for x up to 88, within 2e-7 of the result. It is 0 below -87, and keeps NaN.
T2T_SHARED Floats Exp(Floats x) {
  const Floats shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats sum = r * (1.0f / 720) + 1.0f / 120;
  sum = ((((sum * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  return x < -87.0f ? Floats{} : sum * Floats((Words(shifted) + 127) << 23);
}

// exp(x) for a term of a softmax, where x is at most 0. It takes fewer steps, and is within 2e-7 of
// 1 and 1e-5 of the result. It is 0 below -88, and keeps NaN.
T2T_SHARED Floats ExpOfTerm(Floats x) {
  const Floats power = Max(Floats{} - 127, x * 1.44269504f), shifted = power + (kRounder + 127);
  const Floats r = power - (shifted - (kRounder + 127));
  Floats sum = r * 0.00132647269f + 0.00967151266f;
  sum = (((sum * r + 0.0555073374f) * r + 0.240222421f) * r + 0.693146978f) * r + 1.0f;
  return sum * Floats(Words(shifted) << 23);
}

struct Row {
  char* data;
  int64_t size;
  bool is_half;

  // The values from `first` on, with zeros past the end.
  T2T_SHARED Floats Load(int64_t first) const {
    if (!is_half) return Read<Floats>(data + 4 * first, 4 * (size - first));
    return Floats(Spread(Read<Halves>(data + 2 * first, 2 * (size - first))) << 16);
  }

  T2T_SHARED Floats Load(int64_t first, float past_the_end) const {
    return Within(first, Load(first), past_the_end);
  }

  T2T_SHARED Floats Within(int64_t first, Floats x, float past_the_end = 0) const {
    if (first + kLanes <= size) return x;
    return kLaneNumbers < int32_t(size - first) ? x : Floats{} + past_the_end;
  }

  T2T_SHARED void Store(int64_t first, Floats x) const {
    if (!is_half) return Write(data + 4 * first, x, 4 * (size - first));
    Write(data + 2 * first, Narrow(x), 2 * (size - first));
  }
};

// Calls work(first, x) for each vector of a float32 row. Only the last can need care, and is filled
// up with `past_the_end`.
template <typename Work>
T2T_SHARED void ForEachVector(const float* row, int64_t size, float past_the_end,
                              const Work& work) {
  int64_t c = 0;
#pragma GCC unroll 2
  for (; c + kLanes <= size; c += kLanes) work(c, Read<Floats>(row + c));
  if (c < size) work(c, Row{(char*)row, size, false}.Load(c, past_the_end));
}

// A view. It owns nothing, and a kernel's signature says in words what it writes.
struct Matrix {
  char* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;  // The stride is in bytes.
  bool is_half = false;

  static Matrix Of(const void* data, int64_t rows, int64_t columns, bool is_half = false) {
    return {(char*)data, rows, columns, columns * (is_half ? 2 : 4), is_half};
  }

  T2T_SHARED Row operator[](int64_t row) const { return {data + row * stride, columns, is_half}; }
  T2T_SHARED float* floats(int64_t row) const { return (float*)(data + row * stride); }

  Matrix Rows(int64_t first, int64_t count) const {
    return {data + first * stride, count, columns, stride, is_half};
  }

  Matrix Columns(int64_t first, int64_t count) const {
    return {data + first * (is_half ? 2 : 4), rows, count, stride, is_half};
  }
};

// Room for floats that only grows. Rows start on a vector, and can be written to the end of one.
class Workspace {
 public:
  Matrix Take(int64_t rows, int64_t columns) {
    const int64_t vectors = CeilDiv(columns, kLanes);
    if (int64_t(room_.size()) < rows * vectors) room_ = std::vector<Aligned>(rows * vectors);
    return {(char*)room_.data(), rows, columns, vectors * int64_t{sizeof(Floats)}, false};
  }

  Matrix Zeros(int64_t rows, int64_t columns) {
    const Matrix matrix = Take(rows, columns);
    std::fill_n(matrix.data, rows * matrix.stride, 0);
    return matrix;
  }

 private:
  struct alignas(sizeof(Floats)) Aligned {
    float values[kLanes];
  };
  std::vector<Aligned> room_;
};

}  // namespace t2t
