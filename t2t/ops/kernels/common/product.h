// Matrix products. The TensorFlow wheel exports no BLAS, and its own product can neither keep a
// matrix packed, nor take int8, nor finish a block of the result while that is in the cache.
//
// Each sum runs along the depth in order. So a row's result depends neither on the other rows nor
// on the number of threads.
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
// Without the transpose, each panel of a line starts `panel_stride` after the one before.
template <bool kPairs, bool kByColumns>
void CopyWords(const Matrix m, bool transposes, uint32_t* out, int64_t stride,
               int64_t panel_stride = kPanel) {
  const int64_t lines = kPairs && kByColumns ? CeilDiv(m.rows, 2) : m.rows;
  const int64_t width = kPairs && !kByColumns ? CeilDiv(m.columns, 2) : m.columns;
  for (int64_t line = 0; !transposes && line < lines; ++line) {
    for (uint64_t first = 0; first < width; first += kLanes) {
      Write(out + first / kPanel * panel_stride + line * stride + first % kPanel,
            WordsAt<kPairs, kByColumns>(m, line, first));
    }
  }
  for (int64_t line = 0; transposes && line < lines; line += kLanes) {
    for (int64_t first = 0; first < width; first += kLanes) {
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

// The part of a factor that makes `count` words of depth, from `first` on.
inline Factor Deep(const Factor& x, Precision precision, int64_t first, int64_t count = kChunk) {
  const int each = precision == Precision::kBfloat16 ? 2 : 1;
  const int64_t depth = std::clamp<int64_t>(x.depth() - first * each, 0, count * each);
  return {Factor{x.matrix, !x.by_columns}.Part(first * each, depth).matrix, x.by_columns};
}

inline auto WordCopier(const Factor& x, Precision precision) {
  if (precision != Precision::kBfloat16) return CopyWords<false, false>;
  return x.by_columns ? CopyWords<true, true> : CopyWords<true, false>;
}

// Brings a block into the cache a little at a time. The processor cannot foresee its short rows.
class Fetcher {
 public:
  Fetcher(const Matrix& block, int64_t turns)
      : block_(block),
        bytes_(block.columns * (block.is_half ? 2 : 4)),
        each_(std::min<int64_t>(CeilDiv(block.rows * CeilDiv(bytes_, 64), turns), 32)) {}

  T2T_SHARED void Turn() {
    for (int i = 0; i < each_ && row_ < block_.rows; ++i) {
      __builtin_prefetch(block_[row_].data + byte_, 0, 2);
      if ((byte_ += 64) >= bytes_) byte_ = 0, ++row_;
    }
  }

 private:
  const Matrix block_;
  const int64_t bytes_, each_;
  int64_t row_ = 0, byte_ = 0;
};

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

  void Fill(const Factor& x, const ThreadPool& pool) const {
    // A task takes whole rows of the matrix, which are neighbours in memory.
    constexpr int kLines = 32;
    const auto copy = WordCopier(x, precision);
    pool.ForEach(x.by_columns ? CeilDiv(words, kLines) : panels(), 0.5 * size(), [&](int64_t task) {
      if (x.by_columns) {
        const Matrix part = Deep(x, precision, task * kLines, kLines).matrix;
        copy(part, false, at(0, task * kLines), kPanel, words * kPanel);
      } else {
        const Factor part = x.Part(task * kPanel, std::min<int64_t>(kPanel, count - task * kPanel));
        copy(part.matrix, true, at(task * kPanel, 0), kPanel, 0);
      }
    });
  }
};

inline Packed Pack(const Factor& x, Precision precision, Workspace& room,
                   ThreadPool pool = ThreadPool(1)) {
  Packed packed = Packed::For(x, precision);
  packed.data = (uint32_t*)room.Take(1, packed.size()).data;
  packed.Fill(x, pool);
  return packed;
}

// On this thread: sums = left * the columns of right from `first` on, which starts a panel. The
// left side may be the shallower. `sums` comes from a Workspace. `soon` is two blocks that the
// caller will need next.
inline void Multiply(const Factor& left, const Packed& right, int64_t first, const Matrix& sums,
                     bool continues = false, std::array<Matrix, 2> soon = {}) {
  thread_local Workspace room;
  const int64_t rows = left.count(), words = WordsIn(left.depth(), right.precision);
  uint32_t* const chunk = (uint32_t*)room.Take(rows, kLeftStride).data;
  const int64_t tiles = CeilDiv(rows, kTileRows);
  for (int64_t word = 0; word < std::max<int64_t>(words, 1); word += kChunk) {
    const Matrix part = Deep(left, right.precision, word).matrix;
    WordCopier(left, right.precision)(part, left.by_columns, chunk, kLeftStride, kPanel);
    const bool is_last = word + kChunk >= words;
    const int64_t turns = std::max<int64_t>(tiles * CeilDiv(sums.columns, kPanel), 1);
    Fetcher one(is_last ? soon[0] : Deep(left, right.precision, word + kChunk).matrix, turns);
    Fetcher other(is_last ? soon[1] : Matrix{}, turns);
    const int depth = std::min<int64_t>(kChunk, words - word);
    for (int64_t column = 0; column < sums.columns; column += kPanel) {
      const int vectors = std::min<int64_t>(kTileVectors, CeilDiv(sums.columns - column, kLanes));
      const uint32_t* const panel = right.at(first + column, word);
      const bool wraps = column + kPanel >= sums.columns && !is_last;
      const uint32_t* const next =
          wraps ? right.at(first, word + kChunk) : right.at(first + column + kPanel, word);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        // The last two share their rows, since a tile of one or two cannot fill the pipeline.
        const int height = tile + 2 < tiles ? kTileRows : (rows - row) / (tiles - tile);
        const uint32_t* ahead = tile < kTileVectors ? next + tile * depth * kLanes : panel;
        if (rows < kTileRows) ahead = nullptr;
        RunTile(right.precision, height, vectors,
                {chunk + row * kLeftStride, panel, ahead, depth, (char*)(sums.floats(row) + column),
                 sums.stride, continues || word > 0});
        row += height;
        one.Turn();
        other.Turn();
      }
    }
  }
}

// Calls finish(sums, block of out, its first row, its first column) for each block of left * right.
// `by_column` is what the finish will read.
template <typename Finish>
void Multiply(const Factor& left, const Packed& right, const Matrix& out, const ThreadPool& pool,
              const Finish& finish, std::array<Matrix, 2> by_column = {}) {
  constexpr int kMostRows = 24 * kTileRows * 128 / kChunk, kMostColumns = 2 * kChunk;
  const int64_t rows = left.count(), tiles = CeilDiv(rows, kTileRows), panels = right.panels();
  if (!rows || !panels) return;
  // For a few rows, the time goes to reading the right side.
  const double cycles = double(std::max<int64_t>(rows, 12)) * right.size() / (2 * kLanes);
  const int threads = pool.Size(cycles);
  int64_t down = CeilDiv(rows, kMostRows);
  int64_t across = tiles == 1 ? panels : CeilDiv(right.count, kMostColumns << (panels > 64));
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
  const auto top = [&](int64_t task, int later) {
    const int64_t i = (by_rows ? task / across : task % down) + later;
    return std::min(rows, tiles * i / down * kTileRows);
  };
  const auto side = [&](int64_t task, int later) {
    const int64_t j = (by_rows ? task % across : task / down) + later;
    return std::min(right.count, panels * j / across * kPanel);
  };
  const auto left_of = [&](int64_t task) {
    return left.Part(top(task, 0), top(task, 1) - top(task, 0));
  };
  pool.ForEach(down * across, cycles, [&](int64_t task) {
    thread_local Workspace room;
    const int64_t row = top(task, 0), column = side(task, 0);
    const Matrix block = out.Rows(row, top(task, 1) - row).Columns(column, side(task, 1) - column);
    const Matrix sums = room.Take(block.rows, block.columns);
    const bool moves_on = top(task + 1, 0) != row;
    const Matrix next = moves_on ? Deep(left_of(task + 1), right.precision, 0).matrix : Matrix{};
    for (const Matrix& x : by_column) Fetcher(x.Columns(column, block.columns), 1).Turn();
    Multiply(left_of(task), right, column, sums, false, {next, block});
    finish(sums, block, row, column);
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
