// Runs CUDA kernels on one CPU thread, for tests. Include it before anything else.
//
// Each CUDA thread is a coroutine that runs until its next barrier. Threads and blocks take turns
// in rising order, or in falling order with T2T_STAND_IN_ORDER=falling, so a missing barrier
// changes the result of one of the two. A barrier that only some of a block's threads reach is an
// error.
#pragma once

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#define T2T_CUDA_STAND_IN
#define __global__
#define __device__
#define __host__
#define __shared__ static

struct StandInIndex {
  unsigned x;
};
inline StandInIndex threadIdx, blockIdx, blockDim;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = memset(malloc(bytes), 0xff, bytes);  // NaN, wherever a kernel fails to write.
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  return memcpy(to, from, bytes), cudaSuccess;
}

namespace stand_in {

constexpr size_t kStackBytes = 1 << 16;

struct Thread {
  ucontext_t context;
  bool has_ended;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

inline ucontext_t scheduler;
inline std::vector<Thread> threads;
inline const std::function<void()>* kernel;

inline void Start() {
  (*kernel)();
  threads[threadIdx.x].has_ended = true;
}

}  // namespace stand_in

inline void __syncthreads() {
  swapcontext(&stand_in::threads[threadIdx.x].context, &stand_in::scheduler);
}

inline void RunOnStandIn(unsigned blocks, unsigned count, const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  const char* order = getenv("T2T_STAND_IN_ORDER");
  const bool falling = order && !strcmp(order, "falling");
  if (stand_in::threads.size() < count) stand_in::threads.resize(count);
  stand_in::kernel = &kernel;
  blockDim.x = count;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = falling ? blocks - 1 - block : block;
    for (unsigned i = 0; i < count; ++i) {
      stand_in::Thread& thread = stand_in::threads[i];
      getcontext(&thread.context);
      thread.context.uc_stack.ss_sp = thread.stack.get();
      thread.context.uc_stack.ss_size = stand_in::kStackBytes;
      thread.context.uc_link = &stand_in::scheduler;
      thread.has_ended = false;
      makecontext(&thread.context, stand_in::Start, 0);
    }
    for (unsigned ended = 0; ended == 0;) {
      for (unsigned i = 0; i < count; ++i) {
        threadIdx.x = falling ? count - 1 - i : i;
        swapcontext(&stand_in::scheduler, &stand_in::threads[threadIdx.x].context);
        ended += stand_in::threads[threadIdx.x].has_ended;
      }
      if (ended && ended < count) throw std::logic_error("Only some threads reached a barrier.");
    }
  }
}
