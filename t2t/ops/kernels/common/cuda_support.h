// Launches and block-wide sums. With T2T_CUDA_STAND_IN, the including program supplies CUDA's
// names, and the same kernels run on a CPU.
#pragma once

#include "common/wide.h"

#ifndef T2T_CUDA_STAND_IN
#include <cuda_runtime.h>
#endif

namespace t2t {

constexpr int kMostThreads = 512;

inline void CheckCuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void CopyToDevice(void* destination, const void* source, size_t bytes, Stream stream) {
  CheckCuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice,
                            static_cast<cudaStream_t>(stream)));
}

// Each block gets a power of two of threads: enough for `items`, if the limit allows.
template <typename... Arguments>
void Launch(void (*kernel)(Arguments...), int64_t blocks, int64_t items, Stream stream,
            Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) Refuse("The batch has too many frames for one launch: ", blocks, ".");
  int threads = 32;
  while (threads < items && threads < kMostThreads) threads *= 2;
#ifdef T2T_CUDA_STAND_IN
  RunOnStandIn(blocks, threads, [&] { kernel(arguments...); });
#else
  // clang-format off
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  // clang-format on
  CheckCuda(cudaGetLastError());
#endif
}

// Shares the turns of a loop among the threads of a block.
#define T2T_BLOCK_FOR(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

// Every thread of the block must call this, and each gets the result. The order is fixed.
template <typename T, typename Combine>
__device__ T BlockReduce(T value, Combine combine) {
  __shared__ T values[kMostThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) {
      values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    }
    __syncthreads();
  }
  const T result = values[0];
  __syncthreads();
  return result;
}

template <typename T>
__device__ T BlockSum(T value) {
  return BlockReduce(value, [](T a, T b) { return a + b; });
}

__device__ inline float BlockPeak(const float* scores, int count) {
  float largest = -INFINITY;
  T2T_BLOCK_FOR(i, count) largest = Max(Rank(scores[i]), largest);
  return PeakOf(BlockReduce(largest, [](float a, float b) { return Max(a, b); }));
}

}  // namespace t2t
