// Edit distance on a GPU: a block for each pair, and a thread for each strip. Each thread runs one
// row behind the one on its left, and takes the carry that it left there.
#include "common/cuda_support.h"
#include "edit_distance/edit_distance.h"

namespace t2t {
namespace {

__global__ void EditDistanceKernel(PairBatch pairs, Carry* scratch, int32_t* distances) {
  const int64_t pair = blockIdx.x;
  const int rows = pairs.a_lengths[pair], columns = pairs.b_lengths[pair];
  const int64_t *a = pairs.a + pair * pairs.a_size, *b = pairs.b + pair * pairs.b_size;
  Carry* carries = scratch + pair * pairs.a_size;
  T2T_BLOCK_FOR(i, rows) carries[i] = {1, 0};
  int rise = 0;
  const int thread = threadIdx.x, threads = blockDim.x;
  for (int first = 0; first < columns; first += 64 * threads) {
    const int strips = Min((columns - first + 63) / 64, threads), own = first + 64 * thread;
    const int width = Min(columns - own, 64);
    Strip strip;
    for (int step = 0; step < rows + strips - 1; ++step) {
      __syncthreads();
      const int i = step - thread;
      if (width <= 0 || i < 0 || i >= rows) continue;
      uint64_t matches = 0, plus = carries[i].plus, minus = carries[i].minus;
      for (int j = 0; j < width; ++j) matches |= uint64_t{a[i] == b[own + j]} << j;
      strip.Advance(matches, plus, minus);
      carries[i] = {uint8_t(plus), uint8_t(minus)};
    }
    rise += strip.Rise(width);
  }
  rise = BlockSum(rise);
  if (thread == 0) distances[pair] = rows + rise;
}

}  // namespace

void EditDistanceOnCuda(const PairBatch& pairs, Carry* scratch, int32_t* distances, Stream stream) {
  Launch(EditDistanceKernel, pairs.batch, (pairs.b_size + 63) / 64, stream, pairs, scratch,
         distances);
}

}  // namespace t2t
