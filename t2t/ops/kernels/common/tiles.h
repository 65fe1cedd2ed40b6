// The innermost loop of a matrix product: a few rows times a few vectors of columns, in registers.
//
// A word of 32 bits holds neighbours along the depth: one float32, two bfloat16 or four int8.
// Processors multiply and add whole words at once, so the three precisions differ only in `Add`.
#pragma once

#include <array>

#include "common/lanes.h"

namespace t2t {

enum class Precision { kFloat32, kBfloat16, kInt8 };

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
    return _mm256_fmadd_ps(Floats(a), Floats(b), sums);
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

// Values run from -127 to 127. VNNI wants the left ones unsigned, so they carry an offset there.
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
#else
  static constexpr int kOffset = 0;
  // With a's sign moved to b, a pair of products stays within 16 bits.
  static T2T_SHARED Sums Add(Sums sums, Words a, Words b) {
#if defined(T2T_AVX512)
    const __m512i x = __m512i(a), y = __m512i(b);
    const __m512i signs = _mm512_mask_sub_epi8(y, _mm512_movepi8_mask(x), __m512i{}, y);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(x), signs);
    return sums + Sums(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    const __m256i x = __m256i(a), y = __m256i(b);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(y, x));
    return sums + Sums(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
    typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
    const Shorts x = Shorts(a), y = Shorts(b);
    const Words pairs = Words((x >> 8) * (y >> 8) + (Shorts(a << 8) >> 8) * (Shorts(b << 8) >> 8));
    return sums + (Ints(pairs) >> 16) + (Ints(pairs << 16) >> 16);
#endif
  }
#endif
};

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

struct TileWork {
  const uint32_t* left;   // [rows, kLeftStride]
  const uint32_t* right;  // [words, kPanel]
  const uint32_t* ahead;  // What to fetch meanwhile, a vector for each word. See kStreamAhead.
  int words;
  char* sums;
  int64_t stride;  // Between rows of the sums, in bytes.
  bool continues;  // Whether to add to the sums that are there.
};

template <typename Format, int kRows, int kVectors>
void Tile(const TileWork& work) {
  using Sums = typename Format::Sums;
  const auto [left, right, ahead, words, out, stride, continues] = work;
  Sums sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    sums[r][v] = continues ? Read<Sums>(out + r * stride + v * sizeof(Sums)) : Sums{};
  }
#ifndef T2T_AVX512
#pragma GCC unroll 4  // Beside so few products, the loop's own instructions count.
#endif
  for (int64_t k = 0; k < words; ++k) {
    if (kRows == kTileRows || ahead) {
      __builtin_prefetch(ahead + k * kLanes, 0, 2);
    } else {
#pragma GCC unroll 4
      for (int v = 0; v < kPanel; v += 16)
        __builtin_prefetch(right + kStreamAhead + k * kPanel + v, 0, kStreamLocality);
    }
    Words b[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b[v] = Read<Words>(right + k * kPanel + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Words a = Words{} + left[r * kLeftStride + k];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Format::Add(sums[r][v], a, b[v]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    Write(out + r * stride + v * sizeof(Sums), sums[r][v]);
  }
}

template <typename Format, size_t... kIndex>
constexpr auto AllTiles(std::index_sequence<kIndex...>) {
  return std::array{&Tile<Format, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

inline void RunTile(Precision precision, int rows, int vectors, const TileWork& work) {
  constexpr auto kSizes = std::make_index_sequence<kTileRows * kTileVectors>();
  static constexpr std::array kTiles{AllTiles<Float32Words>(kSizes),
                                     AllTiles<Bfloat16Words>(kSizes), AllTiles<Int8Words>(kSizes)};
  kTiles[int(precision)][(rows - 1) * kTileVectors + vectors - 1](work);
}

}  // namespace t2t
