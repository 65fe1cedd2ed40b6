// Prints the error of each precision's product against plain loops, and a checksum of int8's.
#include <cstdio>
#include <random>

#include "layers/dense.h"

using namespace t2t;

int main() {
  const ThreadPool pool(2);
  std::mt19937 random;
  Workspace rooms[5];
  const auto drawn = [&](Workspace& room, int rows, int columns) {
    const Matrix x = room.Take(rows, columns);
    for (int i = 0; i < rows * columns; ++i) {
      x.floats(i / columns)[i % columns] = (int(random() % 8191) - 4095) / 4096.0f;
    }
    return x;
  };
  for (const int rows : {1, 4, 5, 29}) {
    const int depth = 1099, columns = 75;
    const Matrix x = drawn(rooms[0], rows, depth), w = drawn(rooms[1], depth, columns);
    const Matrix y = rooms[2].Take(rows, columns);
    const auto report = [&](const char* name) {
      double error = 0, size = 0, checksum = 0;
      for (int i = 0; i < rows * columns; ++i) {
        double sum = 0;
        for (int k = 0; k < depth; ++k)
          sum += 1.0 * x.floats(i / columns)[k] * w.floats(k)[i % columns];
        const double found = y.floats(i / columns)[i % columns];
        error += (found - sum) * (found - sum), size += sum * sum, checksum += found * (i + 1);
      }
      printf("%s %g %.9g\n", name, std::sqrt(error / size), checksum);
    };
    Product(RowsOf(x), ColumnsOf(w), Precision::kFloat32, y, false, pool, rooms[3]);
    report("float32");
    Product(RowsOf(x), ColumnsOf(w), Precision::kInt16, y, false, pool, rooms[3]);
    report("int16");
    Weights weights(Precision::kInt8, columns, depth);
    weights.data = (uint32_t*)rooms[4].Take(1, weights.whole_size()).data;
    weights.Fill(ColumnsOf(w), pool);
    const QuantizedRows left = QuantizeRows(x, rooms[3], pool, [&](int r) { return x[r]; });
    Dense(left.words, left.scales, weights, {}, y, pool);
    report("int8");
  }
}
