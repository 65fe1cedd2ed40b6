// The transducer on a GPU. The lattice has a block for each sequence, whose threads share each
// diagonal. The logits have one for each cell.
#include "common/cuda_support.h"
#include "transducer/cells.h"
#include "transducer/transducer.h"

namespace t2t {
namespace {

__global__ void TransducerKernel(TransducerBatch all, Wide* scratch) {
  const int64_t start = blockIdx.x * TransducerScratch(all);
  const Lattice lattice(all, blockIdx.x, scratch + start);
  for (int diagonal = 0; diagonal < lattice.frames + lattice.labels; ++diagonal) {
    T2T_BLOCK_FOR(u, Min(diagonal, lattice.labels) + 1) {
      if (diagonal - u < lattice.frames) lattice.Fill(diagonal - u, u);
    }
    __syncthreads();
  }
  float sum = 0;
  T2T_BLOCK_FOR(i, TransducerScratch(all)) {
    sum += all.gradient[start + i] = lattice.Gradient(i / 2 / all.width, i / 2 % all.width, i % 2);
  }
  sum = BlockSum(sum);
  if (threadIdx.x == 0) all.loss[blockIdx.x] = sum == sum ? lattice.Loss() : sum;
}

__global__ void StepsKernel(Cells cells, float* steps, float* partitions) {
  const float *row = cells.Row(blockIdx.x), peak = BlockPeak(row, cells.classes);
  float sum = 0;
  T2T_BLOCK_FOR(k, cells.classes) sum += Exp(row[k] - peak);
  sum = BlockSum(sum);
  if (threadIdx.x == 0) cells.Write(blockIdx.x, peak + logf(sum), steps, partitions);
}

__global__ void SlopesKernel(Cells cells, const float* partitions, const float* of_steps,
                             float* gradient) {
  const int64_t cell = blockIdx.x;
  T2T_BLOCK_FOR(k, cells.classes) {
    gradient[cell * cells.classes + k] = Slope(cells.Row(cell)[k], partitions[cell],
                                               of_steps[2 * cell], of_steps[2 * cell + 1], k,
                                               cells.Label(cell));
  }
}

}  // namespace

void StepsOnCuda(const Cells& cells, float* steps, float* partitions, Stream stream) {
  Launch(StepsKernel, cells.count, cells.classes / 4, stream, cells, steps, partitions);
}

void SlopesOnCuda(const Cells& cells, const float* partitions, const float* of_steps,
                  float* gradient, Stream stream) {
  Launch(SlopesKernel, cells.count, cells.classes / 4, stream, cells, partitions, of_steps,
         gradient);
}

void TransducerOnCuda(const TransducerBatch& all, Wide* scratch, Stream stream) {
  Launch(TransducerKernel, all.batch, 4 * all.width, stream, all, scratch);
}

}  // namespace t2t
