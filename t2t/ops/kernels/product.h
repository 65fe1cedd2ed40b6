// Matrix products. The TensorFlow wheel exports no BLAS, and its own product can neither keep a
// matrix packed, nor take int8, nor finish a block of the result while that is in the cache.
//
// Each sum runs along the depth in order. So a row's result depends neither on the other rows nor
// on the number of threads.
#pragma once

#include "crew.h"
#include "tiles.h"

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

// An int8 factor is quantised beforehand, and its words are then moved as if they were floats.
template <bool kPairs, bool kByColumns>
T2T_SHARED Words WordsAt(const Matrix m, int64_t line, int64_t first) {
  if constexpr (!kPairs) {
    return Words(m[line].Load(first));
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
template <bool kPairs, bool kByColumns>
void CopyWords(const Matrix m, bool transposes, uint32_t* out, int64_t stride) {
  const int64_t lines = kPairs && kByColumns ? CeilDiv(m.rows, 2) : m.rows;
  const int64_t width = kPairs && !kByColumns ? CeilDiv(m.columns, 2) : m.columns;
  for (int64_t line = 0; line < lines; line += transposes ? kLanes : 1) {
    for (int64_t first = 0; first < width; first += kLanes) {
      if (!transposes) {
        Write(out + line * stride + first, WordsAt<kPairs, kByColumns>(m, line, first));
        continue;
      }
      Words square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = line + i < lines ? WordsAt<kPairs, kByColumns>(m, line + i, first) : Words{};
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
  return precision == Precision::kBfloat16 ? CeilDiv(depth, 2) : depth;
}

// Writes a chunk of a factor's depth: as [count, kLeftStride], or as [words, kPanel].
inline void CopyChunk(Factor x, Precision precision, int64_t word, bool is_left, uint32_t* out) {
  const int each = precision == Precision::kBfloat16 ? 2 : 1;
  const int64_t depth = std::min<int64_t>(kChunk * each, x.depth() - word * each);
  const Matrix m = Factor{x.matrix, !x.by_columns}.Part(word * each, depth).matrix;
  const auto copy = each == 1      ? CopyWords<false, false>
                    : x.by_columns ? CopyWords<true, true>
                                   : CopyWords<true, false>;
  copy(m, is_left == x.by_columns, out, is_left ? kLeftStride : kPanel);
}

// The right side of a product, as the tiles read it: [panels, words, kPanel].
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

  void Fill(const Factor& x, const Crew& crew) const {
    const int64_t chunks = CeilDiv(words, kChunk);
    crew.ForEach(panels() * chunks, 0.5 * size(), [&](int64_t task) {
      // Neighbouring tasks read neighbouring memory.
      const int64_t column = (x.by_columns ? task % panels() : task / chunks) * kPanel;
      const int64_t word = (x.by_columns ? task / panels() : task % chunks) * kChunk;
      const Factor part = x.Part(column, std::min<int64_t>(kPanel, count - column));
      CopyChunk(part, precision, word, false, at(column, word));
    });
  }
};

inline Packed Pack(const Factor& x, Precision precision, Workspace& room, Crew crew = Crew(1)) {
  Packed packed = Packed::For(x, precision);
  packed.data = (uint32_t*)room.Take(1, packed.size()).data;
  packed.Fill(x, crew);
  return packed;
}

// On this thread: sums = left * the columns of right from `first` on, which starts a panel. The
// left side may be the shallower. `sums` comes from a Workspace.
inline void Multiply(const Factor& left, const Packed& right, int64_t first, const Matrix& sums,
                     bool continues = false) {
  thread_local Workspace room;
  const int64_t rows = left.count(), words = WordsIn(left.depth(), right.precision);
  uint32_t* const chunk = (uint32_t*)room.Take(rows, kLeftStride).data;
  const int64_t tiles = CeilDiv(rows, kTileRows);
  for (int64_t word = 0; word < std::max<int64_t>(words, 1); word += kChunk) {
    CopyChunk(left, right.precision, word, true, chunk);
    const int depth = std::min<int64_t>(kChunk, words - word);
    for (int64_t column = 0; column < sums.columns; column += kPanel) {
      const int vectors = std::min<int64_t>(kTileVectors, CeilDiv(sums.columns - column, kLanes));
      const uint32_t* const panel = right.at(first + column, word);
      const bool wraps = column + kPanel >= sums.columns && word + kChunk < words;
      const uint32_t* const next =
          wraps ? right.at(first, word + kChunk) : right.at(first + column + kPanel, word);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        // The last two share their rows, since a tile of one or two cannot fill the pipeline.
        const int height = tile + 2 < tiles ? kTileRows : (rows - row) / (tiles - tile);
        const bool fetches = tile < kTileVectors && tiles > 1;
        RunTile(right.precision, height, vectors,
                {chunk + row * kLeftStride, panel, fetches ? next + tile * depth * kLanes : panel,
                 depth, (char*)(sums.floats(row) + column), sums.stride, continues || word > 0});
        row += height;
      }
    }
  }
}

// Calls finish(sums, first row, first column) for blocks that together make left * right.
template <typename Finish>
void Multiply(const Factor& left, const Packed& right, const Crew& crew, const Finish& finish) {
  constexpr int kMostRows = 24 * kTileRows, kMostColumns = 256;
  const int64_t rows = left.count(), tiles = CeilDiv(rows, kTileRows), panels = right.panels();
  if (!rows || !panels) return;
  // For a few rows, the time goes to reading the right side.
  const double cycles = double(std::max<int64_t>(rows, 12)) * right.size() / (2 * kLanes);
  const int threads = crew.Size(cycles);
  int64_t down = CeilDiv(rows, kMostRows);
  int64_t across = tiles == 1 ? panels : CeilDiv(right.count, kMostColumns);
  while (down * across < 8 * threads && (down * across) % threads) {
    const bool is_wide = right.count * down > rows * across || down == tiles;
    if (is_wide && across < panels) {
      ++across;
    } else if (down < tiles) {
      ++down;
    } else {
      break;
    }
  }
  // The larger side is read once, and the smaller again and again.
  const bool by_rows = rows >= right.count;
  crew.ForEach(down * across, cycles, [&](int64_t task) {
    const int64_t i = by_rows ? task / across : task % down;
    const int64_t j = by_rows ? task % across : task / down;
    const auto top = [&](int64_t i) { return std::min(rows, tiles * i / down * kTileRows); };
    const auto side = [&](int64_t j) { return std::min(right.count, panels * j / across * kPanel); };
    thread_local Workspace room;
    const Matrix sums = room.Take(top(i + 1) - top(i), side(j + 1) - side(j));
    Multiply(left.Part(top(i), sums.rows), right, side(j), sums);
    finish(sums, top(i), side(j));
  });
}

// to = from, or to += from.
inline void Copy(const Matrix from, const Matrix to, bool adds = false) {
  for (int64_t r = 0; r < from.rows; ++r) {
    const Row in = from[r], out = to[r];
    for (int64_t c = 0; c < in.size; c += kLanes) {
      out.Store(c, adds ? in.Load(c) + out.Load(c) : in.Load(c));
    }
  }
}

}  // namespace t2t
