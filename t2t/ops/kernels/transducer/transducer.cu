// The transducer's lattice on a GPU: a block for each sequence, whose threads share each diagonal.
#include "common/cuda_support.h"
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

}  // namespace

void TransducerOnCuda(const TransducerBatch& all, Wide* scratch, Stream stream) {
  Launch(TransducerKernel, all.batch, 4 * all.width, stream, all, scratch);
}

}  // namespace t2t
