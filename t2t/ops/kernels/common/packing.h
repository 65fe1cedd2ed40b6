// The sides of a matrix product, rounded and laid out as the tiles read them.
#pragma once

#include "common/threads.h"
#include "common/tiles.h"

namespace t2t {

// One side of a product: vectors along the depth, which are the matrix's rows or its columns.
struct Factor {
  Matrix matrix;
  bool by_columns;

  int64_t count() const { return by_columns ? matrix.columns : matrix.rows; }
  int64_t depth() const { return by_columns ? matrix.rows : matrix.columns; }

  Factor Part(int64_t first, int64_t count) const {
    return {by_columns ? matrix.Columns(first, count) : matrix.Rows(first, count), by_columns};
  }
};

inline Factor RowsOf(const Matrix& matrix) { return {matrix, false}; }
inline Factor ColumnsOf(const Matrix& matrix) { return {matrix, true}; }
inline Precision PrecisionOf(const Matrix& x) { return Precision(x.is_half); }

inline bool HasPairs(Precision precision) {
  return precision == Precision::kBfloat16 || precision == Precision::kInt16;
}

// In int16, each chunk of a vector is scaled to this length. Its values then fit 16 bits, and its
// product with another fits 32. Of 512 values, a usual one is rounded by 0.02%.
constexpr float kInt16Length = 32000;

// For one chunk of a float32 factor: what each vector is multiplied by, and what undoes that.
inline void FindInt16Gains(const Factor x, float* gains, float* scales) {
  const Matrix m = x.matrix;
  const auto squares = [&](int64_t r, int64_t c) {
    const Floats value = Row{m[r].data, m.columns, false}.Load(c);
    return value * value;
  };
  if (x.by_columns) std::fill_n(gains, RoundUp(m.columns, kLanes), 0.0f);
  // Four rows at a time.
  for (int64_t r = 0; r < m.rows; r += 4) {
    int64_t rows[4];
    for (int i = 0; i < 4; ++i) rows[i] = std::min(r + i, m.rows - 1);
    if (x.by_columns) {
      for (int64_t c = 0; c < m.columns; c += kLanes) {
        Floats sum = Read<Floats>(gains + c);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) sum += r + i < m.rows ? squares(rows[i], c) : Floats{};
        Write(gains + c, sum);
      }
    } else {
      Floats sums[4] = {};
      for (int64_t c = 0; c < m.columns; c += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) sums[i] += squares(rows[i], c);
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) gains[rows[i]] = SumOf(sums[i]);
    }
  }
  for (int64_t i = 0, count = x.count(); i < count; ++i) {
    scales[i] = std::sqrt(gains[i] + 1e-34f) * (1 / kInt16Length);  // Tiny squares underflow.
    gains[i] = 1 / scales[i];
  }
}

// An int8 factor is quantised beforehand, and its words are then moved as if they were floats.
template <Precision kPrecision, bool kByColumns>
T2T_SHARED Words WordsAt(const Matrix m, int64_t line, int64_t first, const float* gains) {
  if constexpr (kPrecision == Precision::kFloat32) {
    return Words(m[line].Load(first));
  } else if constexpr (kPrecision == Precision::kInt16) {
    const auto rounded = [&](int64_t row, int64_t column) {
      const Floats gain = kByColumns ? Read<Floats>(gains + first) : Floats{} + gains[line];
      return Words(Row{m[row].data, m.columns, false}.Load(column) * gain + kRounder);
    };
    if constexpr (kByColumns) {
      const Words high = 2 * line + 1 < m.rows ? rounded(2 * line + 1, first) : Words{};
      return (rounded(2 * line, first) & 0xffff) | high << 16;
    } else {
      return LowHalves(rounded(line, 2 * first), rounded(line, 2 * first + kLanes));
    }
  } else if constexpr (kByColumns) {
    const auto halves = [&](int64_t row) {
      if (!m.is_half) return Spread(Narrow(m[row].Load(first)));
      return Spread(Read<Halves>(m[row].data + 2 * first, 2 * (m.columns - first)));
    };
    return halves(2 * line) | (2 * line + 1 < m.rows ? halves(2 * line + 1) << 16 : Words{});
  } else {
    if (m.is_half) return Read<Words>(m[line].data + 4 * first, 2 * m.columns - 4 * first);
    const Halves both[] = {Narrow(m[line].Load(2 * first)),
                           Narrow(m[line].Load(2 * first + kLanes))};
    return Read<Words>(both);
  }
}

// Writes a matrix as words, a line for each of its rows (or pairs of rows), or the transpose.
// Without the transpose, each panel of a line starts `panel_stride` after the one before.
template <Precision kPrecision = Precision::kFloat32, bool kByColumns = false>
void CopyWords(const Matrix m, bool transposes, uint32_t* out, int64_t stride,
               int64_t panel_stride = kPanel, const float* gains = nullptr) {
  constexpr bool kPairs = kPrecision != Precision::kFloat32;
  const int64_t lines = kPairs && kByColumns ? CeilDiv(m.rows, 2) : m.rows;
  const int64_t width = kPairs && !kByColumns ? CeilDiv(m.columns, 2) : m.columns;
  for (int64_t line = 0; !transposes && line < lines; ++line) {
    for (uint64_t first = 0; first < width; first += kLanes) {
      Write(out + first / kPanel * panel_stride + line * stride + first % kPanel,
            WordsAt<kPrecision, kByColumns>(m, line, first, gains));
    }
  }
  for (int64_t line = 0; transposes && line < lines; line += kLanes) {
    for (int64_t first = 0; first < width; first += kLanes) {
      Words square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] =
            line + i < lines ? WordsAt<kPrecision, kByColumns>(m, line + i, first, gains) : Words{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (first + i < width) Write(out + (first + i) * stride + line, square[i]);
      }
    }
  }
}

inline int64_t WordsIn(int64_t depth, Precision precision) {
  return HasPairs(precision) ? CeilDiv(depth, 2) : depth;
}

// The part of a factor that makes `count` words of depth, from `first` on.
inline Factor Deep(const Factor& x, Precision precision, int64_t first, int64_t count = kChunk) {
  const int each = HasPairs(precision) ? 2 : 1;
  const int64_t depth = std::clamp<int64_t>(x.depth() - first * each, 0, count * each);
  return {Factor{x.matrix, !x.by_columns}.Part(first * each, depth).matrix, x.by_columns};
}

inline auto WordCopier(const Factor& x, Precision precision) {
  constexpr Precision kHalf = Precision::kBfloat16, kWhole = Precision::kInt16;
  if (precision == kHalf) return x.by_columns ? CopyWords<kHalf, true> : CopyWords<kHalf, false>;
  if (precision == kWhole) return x.by_columns ? CopyWords<kWhole, true> : CopyWords<kWhole, false>;
  return CopyWords<>;
}

// Whether its rows are whole words of this precision as they are.
inline bool IsWords(const Factor& x, Precision precision) {
  if (x.by_columns || precision == Precision::kInt16) return false;
  if (precision != Precision::kBfloat16) return !x.matrix.is_half;
  return x.matrix.is_half && x.depth() % 2 == 0 && x.matrix.stride % 4 == 0;
}

// The left side of a product, as the tiles read it: [rows, kLeftStride].
inline void CopyChunk(const Factor& x, Precision precision, uint32_t* out) {
  thread_local Workspace room;
  const bool is_scaled = precision == Precision::kInt16;
  const Matrix both = is_scaled ? room.Take(2, x.count()) : Matrix{};
  if (is_scaled) FindInt16Gains(x, both.floats(0), both.floats(1));
  WordCopier(x, precision)(x.matrix, x.by_columns, out, kLeftStride, kPanel, both.floats(0));
  for (int64_t r = 0; r < both.columns; ++r)
    Write(out + r * kLeftStride + kChunk, both.floats(1)[r]);
}

// The right side of a product, as the tiles read it: [panels, words, kPanel]. For int16, the
// scales follow: [chunks, panels, kPanel].
struct Packed {
  Precision precision;
  int64_t count, words;
  uint32_t* data = nullptr;

  static Packed For(const Factor& x, Precision precision) {
    return {precision, x.count(), WordsIn(x.depth(), precision)};
  }

  int64_t panels() const { return CeilDiv(count, kPanel); }
  int64_t size() const { return panels() * words * kPanel; }
  uint32_t* at(int64_t column, int64_t word) const { return data + column * words + word * kPanel; }
  int64_t chunks() const { return std::max<int64_t>(CeilDiv(words, kChunk), 1); }
  float* scales_at(int64_t column, int64_t word) const {
    return (float*)data + size() + word / kChunk * panels() * kPanel + column;
  }

  void Fill(const Factor& x, const ThreadPool& pool) const {
    if (precision == Precision::kInt16) return FillInt16(x, pool);
    // A task takes whole rows of the matrix, which are neighbours in memory.
    constexpr int kLines = 32;
    const auto copy = WordCopier(x, precision);
    pool.ForEach(x.by_columns ? CeilDiv(words, kLines) : panels(), 0.5 * size(), [&](int64_t task) {
      if (x.by_columns) {
        const Matrix part = Deep(x, precision, task * kLines, kLines).matrix;
        copy(part, false, at(0, task * kLines), kPanel, words * kPanel, nullptr);
      } else {
        const Factor part = x.Part(task * kPanel, std::min<int64_t>(kPanel, count - task * kPanel));
        copy(part.matrix, true, at(task * kPanel, 0), kPanel, 0, nullptr);
      }
    });
  }

 private:
  // A task takes a block that stays in the cache, since it reads that twice.
  void FillInt16(const Factor& x, const ThreadPool& pool) const {
    constexpr int kWidest = 128;
    const int64_t width = x.by_columns ? kWidest : kPanel, across = CeilDiv(count, width);
    pool.ForEach(chunks() * across, size(), [&](int64_t task) {
      const int64_t first = task % across * width, word = task / across * kChunk;
      const Factor part = Deep(x.Part(first, std::min(width, count - first)), precision, word);
      float gains[kWidest];
      FindInt16Gains(part, gains, scales_at(first, word));
      WordCopier(x, precision)(part.matrix, !x.by_columns, at(first, word), kPanel, words * kPanel,
                               gains);
    });
  }
};

inline Packed Pack(const Factor& x, Precision precision, Workspace& room,
                   ThreadPool pool = ThreadPool(1)) {
  Packed packed = Packed::For(x, precision);
  packed.data =
      (uint32_t*)room.Take(1, packed.size() + packed.chunks() * packed.panels() * kPanel).data;
  packed.Fill(x, pool);
  return packed;
}

}  // namespace t2t
