// The edit distance of one pair, and single rows of its table.
#pragma once

#include "edit_distance/edit_distance.h"

namespace t2t {

// Keeps its tables from pair to pair.
class EditDistance {
 public:
  int operator()(const int64_t* a, int rows, const int64_t* b, int columns) {
    if (rows == 0 || columns == 0) return rows + columns;
    Number(a, rows, b, columns);
    carries_.assign(rows, {1, 0});
    int distance = rows;
    for (int first = 0; first < columns; first += 64 * kStrips) {
      const int width = std::min(columns - first, 64 * kStrips);
      const int* ids = b_ids_.data() + first;
      for (int j = 0; j < width; ++j) matches_[ids[j] * kStrips + j / 64] |= uint64_t{1} << j % 64;
      distance += width <= 64 ? Sweep<1>(width) : width <= 128 ? Sweep<2>(width) : Sweep<4>(width);
      for (int j = 0; j < width; ++j) matches_[ids[j] * kStrips + j / 64] = 0;
    }
    return distance;
  }

 private:
  // A strip's rows form one chain of dependent instructions, so several strips go side by side.
  static constexpr int kStrips = 4;
  static constexpr uint64_t kDirectRange = 1 << 12;

  // Gives the symbols of b small numbers from 1. Those that only a has may get 0.
  void Number(const int64_t* a, int rows, const int64_t* b, int columns) {
    a_ids_.resize(rows);
    b_ids_.resize(columns);
    uint64_t all_bits = 0;
    for (int j = 0; j < columns; ++j) all_bits |= b[j];
    size_t count = 1;
    if (all_bits < kDirectRange) {
      for (int j = 0; j < columns; ++j) b_ids_[j] = b[j] + 1;
      for (int i = 0; i < rows; ++i) a_ids_[i] = uint64_t(a[i]) <= all_bits ? a[i] + 1 : 0;
      count = all_bits + 2;
    } else {
      int bits = 2;
      while ((1 << bits) < 4 * columns) ++bits;
      slots_.assign(size_t{1} << bits, {0, 0});
      const auto slot = [&](int64_t symbol) -> auto& {
        size_t at = uint64_t(symbol) * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (slots_[at].second && slots_[at].first != symbol) at = (at + 1) & (slots_.size() - 1);
        return slots_[at];
      };
      for (int j = 0; j < columns; ++j) {
        auto& found = slot(b[j]);
        if (!found.second) found = {b[j], count++};
        b_ids_[j] = found.second;
      }
      for (int i = 0; i < rows; ++i) a_ids_[i] = slot(a[i]).second;
    }
    if (matches_.size() < count * kStrips) matches_.resize(count * kStrips);
  }

  // Runs N strips down all rows, and returns how much the last row rises over `width` columns.
  template <int N>
  int Sweep(int width) {
    Strip strips[N];
    const uint64_t* matches = matches_.data();
    Carry* carry = carries_.data();
    for (const int id : a_ids_) {
      uint64_t plus = carry->plus, minus = carry->minus;
      for (int n = 0; n < N; ++n) strips[n].Advance(matches[id * kStrips + n], plus, minus);
      *carry++ = {uint8_t(plus), uint8_t(minus)};
    }
    int rise = 0;
    for (int n = 0; n < N; ++n) rise += strips[n].Rise(width - 64 * n);
    return rise;
  }

  std::vector<int> a_ids_, b_ids_;
  std::vector<std::pair<int64_t, int>> slots_;
  std::vector<uint64_t> matches_;  // By number and strip. All zero between sweeps.
  std::vector<Carry> carries_;
};

// The row after one more symbol. A row has columns + 1 entries, and `next` may be `row` itself.
inline void NextRow(const int32_t* row, int64_t symbol, const int64_t* b, int columns,
                    int32_t* next) {
  int64_t diagonal = row[0];
  next[0] = Min<int64_t>(diagonal + 1, INT32_MAX);
  for (int j = 1; j <= columns; ++j) {
    const int64_t above = row[j], gap = Min<int64_t>(above, next[j - 1]) + 1;
    next[j] = Min(gap, Min<int64_t>(diagonal + (symbol != b[j - 1]), INT32_MAX));
    diagonal = above;
  }
}

}  // namespace t2t
