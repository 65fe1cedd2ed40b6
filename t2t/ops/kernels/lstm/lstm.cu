// One step of an LSTM on a GPU, with a thread for each unit of each row. The products with the
// weights stay with TensorFlow, and so with cuBLAS.
#include "common/cuda_support.h"
#include "lstm/lstm.h"

namespace t2t {
namespace {

constexpr int64_t kUnitsInBlock = 256;

__global__ void LstmCellKernel(int64_t count, int64_t units, const float* gates,
                               const float* before, float* hidden, float* cell) {
  const int64_t i = blockIdx.x * kUnitsInBlock + threadIdx.x;
  if (i >= count) return;
  const LstmUnit unit(gates + i + 3 * (i - i % units), units, before[i]);
  hidden[i] = unit.Hidden();
  cell[i] = unit.cell;
}

__global__ void LstmCellBackwardKernel(int64_t count, int64_t units, const float* gates,
                                       const float* before, const float* d_hidden,
                                       const float* d_cell, float* d_gates, float* d_before) {
  const int64_t i = blockIdx.x * kUnitsInBlock + threadIdx.x, gate = i + 3 * (i - i % units);
  if (i >= count) return;
  d_before[i] = LstmUnit(gates + gate, units, before[i])
                    .Backward(d_hidden[i], d_cell[i], d_gates + gate, units);
}

int64_t Blocks(int64_t count) { return (count + kUnitsInBlock - 1) / kUnitsInBlock; }

}  // namespace

void LstmCellOnCuda(int64_t rows, int64_t units, const float* gates, const float* before,
                    float* hidden, float* cell, Stream stream) {
  Launch(LstmCellKernel, Blocks(rows * units), kUnitsInBlock, stream, rows * units, units, gates,
         before, hidden, cell);
}

void LstmCellBackwardOnCuda(int64_t rows, int64_t units, const float* gates, const float* before,
                            const float* d_hidden, const float* d_cell, float* d_gates,
                            float* d_before, Stream stream) {
  Launch(LstmCellBackwardKernel, Blocks(rows * units), kUnitsInBlock, stream, rows * units, units,
         gates, before, d_hidden, d_cell, d_gates, d_before);
}

}  // namespace t2t
