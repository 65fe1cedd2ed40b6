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
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Reads a vector, of which only the first `bytes` exist. The rest is zeros.
template <typename V>
T2T_SHARED V Read(const void* from, int64_t bytes = sizeof(V)) {
  V vector{};
  if (bytes >= int64_t{sizeof(V)}) {
    memcpy(&vector, from, sizeof(V));
  } else if (bytes > 0) {
#ifdef T2T_AVX512
    const __m512i whole = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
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
  if (bytes >= int64_t{sizeof(V)}) {
    memcpy(to, &vector, sizeof(V));
  } else if (bytes > 0) {
    const V part = vector;
    memcpy(to, &part, bytes);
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

template <size_t... kLane>
constexpr Ints LaneNumbers(std::index_sequence<kLane...>) {
  return Ints{kLane...};
}
constexpr Ints kLaneNumbers = LaneNumbers(std::make_index_sequence<kLanes>());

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

template <typename V>
T2T_SHARED auto MaxOf(V x) {
  return Reduce(x, [](V a, V b) { return Max(a, b); });
}

template <int kFirst>
constexpr int Zipped(int lane) {
  return kFirst + lane / 2 + lane % 2 * kLanes;
}

T2T_SHARED void Transpose(Words (&square)[kLanes]) {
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
