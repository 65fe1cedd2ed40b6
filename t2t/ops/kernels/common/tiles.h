// The innermost loop of a matrix product: a few rows times a few vectors of columns, in registers.
//
// A word of 32 bits holds neighbours along the depth: one float32, two of 16 bits or four int8.
// Processors multiply and add whole words at once, so the precisions differ only in `Add`.
#pragma once

#include <array>

#include "common/lanes.h"
#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

namespace t2t {

enum class Precision { kFloat32, kBfloat16, kInt8, kInt16 };

// The sums, one row of the right side and a word of the left must fit the registers.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanel = kTileVectors * kLanes;
// The words of depth that a tile takes at once, and the distance between rows of its left side.
// A narrower panel can be deeper, and still stay in the first cache.
constexpr int kChunk = kLanes == 16 ? 128 : 256, kLeftStride = kChunk + 16;

struct Float32Words {
  using Sums = Floats;
  // Left to itself, GCC fuses these in some tiles and not in others when it tunes for Zen. A row
  // would then round differently alone than in a batch.
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
#if defined(T2T_AVX512)
    return _mm512_fmadd_ps(Floats(a), Floats(b), sums);
#elif defined(__FMA__)
    // With the intrinsic, GCC reads the right side again for every row.
    asm("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#else
    return sums + Floats(a) * Floats(b);
#endif
  }
};

struct Bfloat16Words {
  using Sums = Floats;
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
#if defined(T2T_AVX512) && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, __m512bh(b), __m512bh(a));
#else
    sums += Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
    return sums + Floats(a << 16) * Floats(b << 16);
#endif
  }
};

// Adds the products of each word's two halves to the sums.
T2T_SHARED Ints AddPairs(Ints sums, Words a, Words b) {
#ifdef __AVX2__
  // With intrinsics, GCC reorders the additions until it runs out of registers.
  Ints pairs;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=v"(pairs) : "v"(a), "v"(b));
  return sums;
#else
  return sums + (Ints(a) >> 16) * (Ints(b) >> 16) + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16);
#endif
}

// AVX2 multiplies twice as many of these as of floats. A tile scales its sums, and gives floats.
struct Int16Words {
  using Sums = Ints;
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) { return AddPairs(sums, a, b); }
};

// Values run from -127 to 127. On x86 the left ones must be unsigned, so they carry an offset.
struct Int8Words {
  using Sums = Ints;
#if defined(T2T_AVX512) && defined(__AVX512VNNI__)
  static constexpr int kOffset = 128;
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
    // With the intrinsic, GCC copies every sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
#elif !defined(T2T_AVX512) && defined(__AVXVNNI__)
  static constexpr int kOffset = 128;
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
    return Sums(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
  }
#elif defined(__AVX2__)
#define T2T_TWO_INT8_WORDS
  static constexpr int kOffset = 128;
  // The right side is rounded so that these sums of four products fit 16 bits. See int8.h.
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b, Words c, Words d) {
#ifdef T2T_AVX512
    const auto products = [](Words x, Words y) {
      return _mm512_maddubs_epi16(__m512i(x), __m512i(y));
    };
#else
    const auto products = [](Words x, Words y) {
      return _mm256_maddubs_epi16(__m256i(x), __m256i(y));
    };
#endif
    const Shorts fours = Shorts(products(a, b)) + Shorts(products(c, d));
    return AddPairs(sums, Words(fours), Words{} + 0x10001);
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  static constexpr int kOffset = 0;
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
    return Sums(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
  }
#else
  static constexpr int kOffset = 0;
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
    const Shorts x = Shorts(a), y = Shorts(b);
    const Words pairs = Words((x >> 8) * (y >> 8) + (Shorts(a << 8) >> 8) * (Shorts(b << 8) >> 8));
    return sums + (Ints(pairs) >> 16) + (Ints(pairs << 16) >> 16);
  }
#endif
};

// The words of depth that `Add` takes at once.
template <typename Format>
constexpr int kStep = 1;
#ifdef T2T_TWO_INT8_WORDS
template <>
constexpr int kStep<Int8Words> = 2;
#endif

// A tile that is the only one of its product does little but read the right side, once. With no
// `ahead`, it fetches all of that, this many words early.
constexpr int kStreamAhead = 2048;

// A non-temporal fetch leaves TensorFlow's code and the activations in the caches. For one sentence
// that gains up to a tenth on Zen 5, the first with both these extensions, and loses more on Zen 4.
#if defined(__SSE4A__) && defined(__AVX512VP2INTERSECT__)
constexpr int kStreamLocality = 0;
#else
constexpr int kStreamLocality = 2;
#endif

// Whether a left side that needs no rounding is read where it lies. With AVX2 the loop's own
// instructions count, so there the distance between rows stays a constant.
constexpr bool kReadsInPlace = kLanes == 16;

struct TileWork {
  const uint32_t* left;  // [rows, down()]
  int64_t left_stride;
  const uint32_t* right;  // [words, kPanel]
  const uint32_t* ahead;  // What to fetch meanwhile, a vector for each word. See kStreamAhead.
  int words;
  char* sums;
  int64_t stride;  // Between rows of the sums, in bytes.
  bool continues;  // Whether to add to the sums that are there.
  // For int16, [kPanel]. That of a row of the left side follows its kChunk words.
  const float* scales;

  T2T_SHARED int64_t down() const { return kReadsInPlace ? left_stride : kLeftStride; }
};

template <typename Format, int kRows, int kVectors, bool kFetches>
T2T_SHARED void InlineTile(const TileWork& work) {
  using Sums = typename Format::Sums;
  constexpr bool kIsScaled = std::is_same_v<Format, Int16Words>;
  const uint32_t *const left = work.left, *const right = work.right, *const ahead = work.ahead;
  const int64_t words = work.words, stride = work.stride, down = work.down();
  char* const out = work.sums;
  const bool continues = work.continues;
  const float* const scales = work.scales;
  Sums sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    sums[r][v] = continues && !kIsScaled ? Read<Sums>(out + r * stride + v * sizeof(Sums)) : Sums{};
  }
  const auto add = [&](int64_t k) __attribute__((always_inline)) {
    if (kFetches && (kRows == kTileRows || ahead)) {
      __builtin_prefetch(ahead + k * kLanes, 0, 2);
    } else if (kFetches) {
#pragma GCC unroll 8
      for (int v = 0; v < kStep<Format> * kPanel; v += 16)
        __builtin_prefetch(right + kStreamAhead + k * kPanel + v, 0, kStreamLocality);
    }
    Words b[kStep<Format>][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kStep<Format> * kVectors; ++i) {
      const int word = i / kVectors, v = i % kVectors;
      b[word][v] = Read<Words>(right + (k + word) * kPanel + v * kLanes);
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const auto a = [&](int word) { return Words{} + Read<uint32_t>(left + r * down + k + word); };
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kStep<Format> == 2) {
          sums[r][v] = Format::Add(sums[r][v], a(0), b[0][v], a(1), b[1][v]);
        } else {
          sums[r][v] = Format::Add(sums[r][v], a(0), b[0][v]);
        }
      }
    }
  };
  // Beside so few products, the loop's own instructions count.
  constexpr int kUnrolled = kLanes == 16 ? 1 : 4;
  int64_t k = 0;
#pragma GCC unroll 1
  for (; k + kUnrolled * kStep<Format> <= words; k += kUnrolled * kStep<Format>) {
#pragma GCC unroll 4
    for (int i = 0; i < kUnrolled; ++i) add(k + i * kStep<Format>);
  }
#pragma GCC unroll 1
  for (; kUnrolled > 1 && k < words; k += kStep<Format>) add(k);
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    char* const to = out + r * stride + v * sizeof(Sums);
    if constexpr (kIsScaled) {
      const Floats scaled =
          __builtin_convertvector(sums[r][v], Floats) * Read<Floats>(scales + v * kLanes);
      const Floats before = continues ? Read<Floats>(to) : Floats{};
      Write(to, Float32Words::Add(before, Words{} + left[r * kLeftStride + kChunk], Words(scaled)));
    } else {
      Write(to, sums[r][v]);
    }
  }
}

template <typename Format, int kRows, int kVectors>
void Tile(const TileWork& work) {
  if constexpr (kStep<Format> == 2 && kRows > 4) {  // The registers hold fewer rows.
    TileWork rest = work;
    rest.left += 3 * work.down(), rest.sums += 3 * work.stride, rest.ahead = work.right;
    Tile<Format, 3, kVectors>(work);
    Tile<Format, kRows - 3, kVectors>(rest);
  } else {
    InlineTile<Format, kRows, kVectors, true>(work);
  }
}

// So many whole tiles, one below the other, on a right side that is in the cache.
template <typename Format>
void Tiles(const TileWork& first, int count) {
  constexpr int kRows = kTileRows / kStep<Format>;
  TileWork work = first;
#pragma GCC unroll 1
  for (int i = 0; i < count * kStep<Format>; ++i) {
    InlineTile<Format, kRows, kTileVectors, false>(work);
    work.left += kRows * work.down(), work.sums += kRows * work.stride;
  }
}

inline void RunTiles(Precision precision, int count, const TileWork& work) {
  static constexpr std::array kTiles{Tiles<Float32Words>, Tiles<Bfloat16Words>, Tiles<Int8Words>,
                                     Tiles<Int16Words>};
  kTiles[int(precision)](work, count);
}

template <typename Format, size_t... kIndex>
constexpr auto AllTiles(std::index_sequence<kIndex...>) {
  return std::array{&Tile<Format, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

inline void RunTile(Precision precision, int rows, int vectors, const TileWork& work) {
  constexpr auto kSizes = std::make_index_sequence<kTileRows * kTileVectors>();
  static constexpr std::array kTiles{AllTiles<Float32Words>(kSizes),
                                     AllTiles<Bfloat16Words>(kSizes), AllTiles<Int8Words>(kSizes),
                                     AllTiles<Int16Words>(kSizes)};
  kTiles[int(precision)][(rows - 1) * kTileVectors + vectors - 1](work);
}

}  // namespace t2t
