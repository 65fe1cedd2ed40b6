// Code for another GPU, or for a newer driver, loads well and fails only when it is launched.
#include "common/cuda_support.h"

namespace {

__global__ void TrialKernel(int* answer) { *answer = 1; }

}  // namespace

// Returns why the kernel could not run on that device, or nothing.
extern "C" const char* T2tTrialLaunch(int device) try {
  int *there, answer = 0, before;
  t2t::CheckCuda(cudaGetDevice(&before));
  t2t::CheckCuda(cudaSetDevice(device));
  t2t::CheckCuda(cudaMalloc((void**)&there, sizeof(int)));
  t2t::Launch(TrialKernel, 1, 1, nullptr, there);
  t2t::CheckCuda(cudaMemcpyAsync(&answer, there, sizeof(int), cudaMemcpyDeviceToHost, nullptr));
  t2t::CheckCuda(cudaDeviceSynchronize());
  t2t::CheckCuda(cudaFree(there));
  t2t::CheckCuda(cudaSetDevice(before));
  return answer ? "" : "the kernel wrote nothing";
} catch (const std::exception& error) {
  static std::string cause;
  return (cause = error.what()).c_str();
}
