// Matrix products. The TensorFlow wheel exports no BLAS, and its own product can neither keep a
// matrix packed, nor take int8, nor finish a block of the result while that is in the cache.
//
// Each sum runs along the depth in order. So a row's result depends neither on the other rows nor
// on the number of threads.
#pragma once

#include "common/packing.h"

namespace t2t {

// Brings a block into the cache a little at a time. The processor cannot foresee its short rows.
class Fetcher {
 public:
  Fetcher(const Matrix& block, int64_t turns)
      : block_(block),
        bytes_(block.columns * (block.is_half ? 2 : 4)),
        each_(std::min<int64_t>(CeilDiv(block.rows * CeilDiv(bytes_, 64), turns), 32)) {}

  T2T_SHARED void Turn(int times = 1) {
    for (int i = 0; i < times * each_ && row_ < block_.rows; ++i) {
      __builtin_prefetch(block_[row_].data + byte_, 0, 2);
      if ((byte_ += 64) >= bytes_) byte_ = 0, ++row_;
    }
  }

 private:
  const Matrix block_;
  const int64_t bytes_, each_;
  int64_t row_ = 0, byte_ = 0;
};

// On this thread: sums = left * the columns of right from `first` on, which starts a panel. The
// left side may be the shallower. `sums` comes from a Workspace. `soon` is two blocks that the
// caller will need next.
inline void Multiply(const Factor& left, const Packed& right, int64_t first, const Matrix& sums,
                     bool continues = false, std::array<Matrix, 2> soon = {}) {
  thread_local Workspace room;
  const int64_t rows = left.count(), words = WordsIn(left.depth(), right.precision);
  const bool in_place = kReadsInPlace && IsWords(left, right.precision);
  uint32_t* const chunk = in_place ? nullptr : (uint32_t*)room.Take(rows, kLeftStride).data;
  const int64_t tiles = CeilDiv(rows, kTileRows);
  for (int64_t word = 0; word < std::max<int64_t>(words, 1); word += kChunk) {
    const Factor part = Deep(left, right.precision, word);
    if (!in_place) CopyChunk(part, right.precision, chunk);
    const bool is_last = word + kChunk >= words;
    const int64_t turns = std::max<int64_t>(tiles * CeilDiv(sums.columns, kPanel), 1);
    Fetcher one(is_last ? soon[0] : Deep(left, right.precision, word + kChunk).matrix, turns);
    Fetcher other(is_last ? soon[1] : Matrix{}, turns);
    const int depth = std::min<int64_t>(kChunk, words - word);
    const int at_once = kChunk / std::max(depth, 1);  // A shallow tile is over too soon for a call.
    for (int64_t column = 0; column < sums.columns; column += kPanel) {
      const int vectors = std::min<int64_t>(kTileVectors, CeilDiv(sums.columns - column, kLanes));
      const uint32_t* const panel = right.at(first + column, word);
      const bool wraps = column + kPanel >= sums.columns && !is_last;
      const uint32_t* const next =
          wraps ? right.at(first, word + kChunk) : right.at(first + column + kPanel, word);
      TileWork work{in_place ? (uint32_t*)part.matrix.data : chunk,
                    in_place ? part.matrix.stride / 4 : kLeftStride,
                    panel,
                    nullptr,
                    depth,
                    (char*)(sums.floats(0) + column),
                    sums.stride,
                    continues || word > 0,
                    right.scales_at(first + column, word)};
      for (int64_t tile = 0, row = 0; tile < tiles;) {
        int count = 1, height = kTileRows;
        if (tile >= kTileVectors && tile + 2 < tiles && vectors == kTileVectors) {
          count = std::min<int64_t>(at_once, tiles - 2 - tile);
          RunTiles(right.precision, count, work);
        } else {
          // The last two share their rows, since a tile of one or two cannot fill the pipeline.
          if (tile + 2 >= tiles) height = (rows - row) >> (tiles - tile - 1);
          work.ahead = tile < kTileVectors ? next + tile * depth * kLanes : panel;
          if (rows < kTileRows) work.ahead = nullptr;
          RunTile(right.precision, height, vectors, work);
        }
        tile += count, row += count * height;
        work.left += count * height * work.down(), work.sums += count * height * sums.stride;
        one.Turn(count);
        other.Turn(count);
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
  int64_t across = CeilDiv(right.count, kMostColumns << (panels > 64 || HasPairs(right.precision)));
  // One tile streams through the right side, which lies in order only within a chunk or a panel.
  if (tiles == 1) across = right.words > kChunk ? panels : CeilDiv(right.count, 64);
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
