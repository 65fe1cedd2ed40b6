// Products in int8. Each row of the left side and each column of the right has a scale of its own,
// which takes its largest magnitude to 127.
#pragma once

#include "common/product.h"

namespace t2t {

// The sums of a deeper product could overflow 32 bits.
constexpr int64_t kDeepestInt8 = 1 << 16;

// Writes round(x / scale) + offset as bytes, up to the end of a vector. Returns the scale, which is
// not finite if a value is not.
inline float Quantize(const Row x, int offset, char* out) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  Ints bits{};
  for (int64_t c = 0; c < x.size; c += kLanes) bits = Max(bits, Ints(x.Load(c)) & 0x7fffffff);
  const float largest = Floats(Ints{} + MaxOf(bits))[0], factor = 127 / Max(1e-30f, largest);
  for (int64_t c = 0; c < x.size; c += kLanes) {
    const Words rounded = Words(x.Load(c) * factor + kRounder) + offset;
    Write(out + c, __builtin_convertvector(rounded, Bytes));
  }
  return largest / 127;
}

struct QuantizedRows {
  Matrix words;
  float* scales;
};

inline QuantizedRows QuantizeRows(const Matrix& x, Workspace& room, const ThreadPool& pool) {
  if (x.columns > kDeepestInt8) {
    Refuse("int8 takes at most ", kDeepestInt8, " inputs to a layer, not ", x.columns, ".");
  }
  const int64_t words = CeilDiv(x.columns, 4);
  const Matrix all = room.Take(x.rows + CeilDiv(x.rows, std::max<int64_t>(words, 1)), words + 1);
  const QuantizedRows rows{all.Rows(0, x.rows).Columns(0, words), all.floats(x.rows)};
  pool.ForEachRow(x, [&](int64_t r, int64_t) {
    rows.scales[r] = Quantize(x[r], Int8Words::kOffset, rows.words[r].data);
  });
  return rows;
}

// Weights that are packed once, in any precision. For int8, two vectors follow the panels: the
// scale of each column, and what the left side's offset adds to its sums.
struct Weights : Packed {
  Weights(Precision precision, int64_t count, int64_t depth, const void* data = nullptr)
      : Packed{precision, count,
               precision == Precision::kInt8 ? CeilDiv(depth, 4) : WordsIn(depth, precision),
               (uint32_t*)data} {}

  bool is_int8() const { return precision == Precision::kInt8; }
  int64_t whole_size() const { return size() + 2 * is_int8() * panels() * kPanel; }
  float* scales() const { return (float*)(data + size()); }
  int32_t* excess() const { return (int32_t*)(scales() + panels() * kPanel); }

  void Fill(const Factor& x, const ThreadPool& pool) const {
    std::fill_n(data + size() - std::min(size(), words * kPanel),
                whole_size() - size() + std::min(size(), words * kPanel), 0);
    if (!is_int8()) return Packed::Fill(x, pool);
    pool.ForEach(panels(), 4.0 * size(), [&](int64_t panel) {
      const int64_t first = panel * kPanel;
      const Factor part = x.Part(first, std::min<int64_t>(kPanel, count - first));
      thread_local Workspace float_room, byte_room;
      Matrix rows = part.matrix;
      if (x.by_columns) {
        rows = float_room.Take(part.count(), part.depth());
        CopyWords<false, false>(part.matrix, true, (uint32_t*)rows.data, rows.stride / 4);
      }
      const Matrix bytes = byte_room.Take(rows.rows, words);
      for (int64_t r = 0; r < rows.rows; ++r) {
        scales()[first + r] = Quantize(rows[r], 0, bytes[r].data);
        int32_t sum = 0;
        for (int64_t k = 0; k < rows.columns; ++k) sum += int8_t(bytes[r].data[k]);
        excess()[first + r] = Int8Words::kOffset * sum;
      }
      CopyWords<false, false>(bytes, true, at(first, 0), kPanel);
    });
  }

  // Turns a vector of the sums of a row into floats.
  T2T_SHARED Floats Scaled(Floats sums, float row_scale, int64_t column) const {
    const Floats whole =
        __builtin_convertvector(Ints(sums) - Read<Ints>(excess() + column), Floats);
    return whole * (Read<Floats>(scales() + column) * row_scale);
  }
};

}  // namespace t2t
