// Weights that are packed once, in any precision. In int8, two kinds of matrix need more care.
//
// The largest channels that an output layer gets are nearly constant, and all its rows weigh those
// nearly alike. Rounding would then give each id a bias of its own. So each channel of such a table
// is rounded less its mean, and over its deviation, and the left side makes up for both.
//
// At a text's first position, a few inputs of a feed-forward's last matrix hold nearly all the
// energy, and they are those with the largest weights. Such outliers are multiplied in float32.
#pragma once

#include <numeric>

#include "layers/int8.h"

namespace t2t {

// For int8, two vectors follow the panels: the scale of each column, and what the left side's
// offset adds to its sums. Then come the outliers' weights and indices, or a table's moments.
struct Weights : Packed {
  Weights(Precision precision, int64_t count, int64_t depth, const void* data = nullptr,
          bool is_table = false, int outliers = 0)
      : Packed{precision, count,
               precision == Precision::kInt8 ? Int8WordsIn(depth) : WordsIn(depth, precision),
               (uint32_t*)data},
        channels(is_table && is_int8() ? depth : 0),
        outliers(outliers) {
    if (outliers < 0 || outliers > (is_int8() && !is_table ? depth : 0)) {
      Refuse("This matrix cannot have ", outliers, " outliers.");
    }
  }

  int64_t channels;  // Those with a mean and a deviation.
  int outliers;

  bool is_int8() const { return precision == Precision::kInt8; }
  int64_t whole_size() const {
    return size() + (2 * is_int8() + outliers) * panels() * kPanel + outliers + 2 * channels;
  }
  float* scales() const { return (float*)(data + size()); }
  int32_t* excess() const { return (int32_t*)(scales() + panels() * kPanel); }
  uint32_t* extras() const { return (uint32_t*)excess() + panels() * kPanel; }
  Packed exact() const { return {Precision::kFloat32, count, outliers, extras()}; }
  uint32_t* outlying() const { return extras() + exact().size(); }
  Matrix moments() const { return Matrix::Of(extras(), 2, channels); }

  // How many values of a row of the left side are not rounded.
  int aside() const { return channels ? 1 : outliers; }

  // Writes what is rounded in place of x, which `out` may be, and what is set aside: the outliers,
  // or what a table's means add to each result.
  Row Split(const Row x, const Row out, float* aside) const {
    if (channels) {
      const Row means = moments()[0], deviations = moments()[1];
      Floats sum{};
      for (int64_t c = 0; c < channels; c += kLanes) {
        sum += x.Load(c) * means.Load(c);
        out.Store(c, x.Load(c) * deviations.Load(c));
      }
      *aside = SumOf(sum);
      return out;
    }
    for (int64_t c = 0; c < x.size; c += kLanes) out.Store(c, x.Load(c));
    for (int i = 0; i < outliers; ++i) {
      aside[i] = std::exchange(((float*)out.data)[std::min<int64_t>(outlying()[i], x.size - 1)], 0);
    }
    return out;
  }

  void Fill(const Factor& x, const ThreadPool& pool) const {
    std::fill_n(data + size() - std::min(size(), words * kPanel),
                whole_size() - size() + std::min(size(), words * kPanel), 0);
    if (!is_int8()) return Packed::Fill(x, pool);
    if (channels) FindMoments(x.matrix, pool);
    if (outliers) FindOutliers(x.matrix, pool);
    pool.ForEach(panels(), 4.0 * size(), [&](int64_t panel) {
      const int64_t first = panel * kPanel;
      const Factor part = x.Part(first, std::min<int64_t>(kPanel, count - first));
      thread_local Workspace float_room, byte_room;
      Matrix rows = part.matrix;
      if (x.by_columns) {
        rows = float_room.Take(part.count(), part.depth());
        CopyWords(part.matrix, true, (uint32_t*)rows.data, rows.stride / 4);
      }
      const Matrix bytes = byte_room.Take(rows.rows, words);
      for (int64_t r = 0; r < rows.rows; ++r) {
        for (int i = 0; i < outliers; ++i) {
          Write(exact().at(first, i) + r, std::exchange(rows.floats(r)[outlying()[i]], 0));
        }
        const Row row = channels ? Standardized(rows[r], float_room) : rows[r];
        scales()[first + r] = Quantize(row, false, bytes[r].data);
        int32_t sum = 0;
        for (int64_t k = 0; k < rows.columns; ++k) sum += int8_t(bytes[r].data[k]);
        excess()[first + r] = Int8Words::kOffset * sum;
      }
      CopyWords(bytes, true, at(first, 0), kPanel);
    });
  }

  // Turns a vector of the sums of a row into floats.
  T2T_SHARED Floats Scaled(Floats sums, float row_scale, int64_t column) const {
    const Floats whole =
        __builtin_convertvector(Ints(sums) - Read<Ints>(excess() + column), Floats);
    return whole * (Read<Floats>(scales() + column) * row_scale);
  }

 private:
  // The rows with the largest single weights. Of two alike, the first wins.
  void FindOutliers(const Matrix kernel, const ThreadPool& pool) const {
    std::vector<int32_t> largest(kernel.rows), order(kernel.rows);
    pool.ForEachRow(kernel, [&](int64_t r, int64_t) {
      Ints bits{};
      ForEachVector(kernel.floats(r), kernel.columns, 0,
                    [&](int64_t, Floats x) { bits = Max(bits, Ints(Magnitude(x))); });
      largest[r] = MaxOf(bits);
    });
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort_copy(
        order.begin(), order.end(), outlying(), outlying() + outliers,
        [&](int a, int b) { return std::pair(largest[a], b) > std::pair(largest[b], a); });
  }

  void FindMoments(const Matrix table, const ThreadPool& pool) const {
    constexpr int64_t kWidth = 256;
    pool.ForEach(CeilDiv(channels, kWidth), double(count) * channels, [&](int64_t task) {
      const int64_t first = task * kWidth, width = std::min(kWidth, channels - first);
      double sums[kWidth] = {}, squares[kWidth] = {};
      for (int64_t r = 0; r < count; ++r) {
        const float* const row = table.floats(r) + first;
        for (int64_t c = 0; c < width; ++c)
          sums[c] += row[c], squares[c] += double(row[c]) * row[c];
      }
      for (int64_t c = 0; c < width; ++c) {
        const double mean = sums[c] / count, variance = squares[c] / count - mean * mean;
        moments().floats(0)[first + c] = mean;
        moments().floats(1)[first + c] = std::sqrt(variance + 1e-8 * mean * mean + 1e-30);
      }
    });
  }

  Row Standardized(const Row x, Workspace& room) const {
    const Row means = moments()[0], deviations = moments()[1],
              out{room.Take(1, x.size).data, x.size};
    for (int64_t c = 0; c < channels; c += kLanes) {
      out.Store(c, (x.Load(c) - means.Load(c)) / deviations.Load(c, 1));
    }
    return out;
  }
};

}  // namespace t2t
