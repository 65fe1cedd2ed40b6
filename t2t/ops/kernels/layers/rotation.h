// Rotary positions: channels i and i + half of each head turn by position * frequencies[i].
#pragma once

#include "common/threads.h"

namespace t2t {

// x is [batch * time, heads * 2 * half], and its first position is `start`. `out` may be x.
inline void Rotate(const Matrix x, int64_t time, int64_t start, const Matrix frequencies,
                   const Matrix out, const ThreadPool& pool) {
  const int64_t half = frequencies.columns;
  pool.ForEach(time, 0.5 * x.rows * x.columns + 40.0 * time * half, [=](int64_t t) {
    thread_local Workspace room;
    const Matrix turns = room.Zeros(2, half);
    for (int64_t i = 0; i < half; ++i) {
      const float angle = float(start + t) * frequencies.floats(0)[i];
      turns.floats(0)[i] = std::cos(angle);
      turns.floats(1)[i] = std::sin(angle);
    }
    for (int64_t r = t; r < x.rows; r += time) {
      for (int64_t head = 0; head < x.columns; head += 2 * half) {
        const auto part = [&](const Matrix& m, int i) {
          return m.Columns(head + i * half, half)[r];
        };
        for (int64_t c = 0; c < half; c += kLanes) {
          const Floats cos = Read<Floats>(turns.floats(0) + c), first = part(x, 0).Load(c);
          const Floats sin = Read<Floats>(turns.floats(1) + c), second = part(x, 1).Load(c);
          part(out, 0).Store(c, first * cos - second * sin);
          part(out, 1).Store(c, second * cos + first * sin);
        }
      }
    }
  });
}

}  // namespace t2t
