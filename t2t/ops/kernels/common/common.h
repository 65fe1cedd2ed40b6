// What all kernels share. Nothing here knows of TensorFlow.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <vector>

// T2T_SHARED marks arithmetic that the CPU and the CUDA kernels both call. It has no branches that
// a compiler cannot turn into selects, so a loop over it becomes vector code on any processor.
#ifdef __CUDACC__
#define T2T_SHARED __host__ __device__ __forceinline__
#else
#define T2T_SHARED inline __attribute__((always_inline))
#endif

// T2T_INDEPENDENT promises that no turn of the next loop reads what another one writes.
#if defined(__CUDACC__)
#define T2T_INDEPENDENT
#elif defined(__clang__)
#define T2T_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define T2T_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace t2t {

using Stream = void*;  // A cudaStream_t.

// Defined in cuda_support.h. The source may be freed as soon as it returns.
void CopyToDevice(void* destination, const void* source, size_t bytes, Stream stream);

// The most cells in the table of one sequence. They take 8 GB.
constexpr int64_t kMostCells = int64_t{1} << 30;

template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Checks one length for each sequence, and narrows them.
inline std::vector<int> CheckedLengths(const char* name, const int64_t* lengths, int batch,
                                       int64_t most) {
  for (int b = 0; b < batch; ++b) {
    if (lengths[b] < 0) Refuse("Sequence ", b, ": ", name, " is negative: ", lengths[b], ".");
    if (lengths[b] > most) {
      Refuse("Sequence ", b, ": ", name, " is ", lengths[b], ", but there is room for ", most, ".");
    }
  }
  return std::vector<int>(lengths, lengths + batch);
}

inline void CheckCells(int sequence, int64_t frames, int64_t width) {
  if (frames * width > kMostCells) {
    Refuse("Sequence ", sequence, " is too large: a table of ", frames, " by ", width,
           " exceeds the limit of ", kMostCells, " cells.");
  }
}

template <typename T>
T2T_SHARED T Max(T a, T b) {
  return a > b ? a : b;  // Gives b where a is NaN.
}

template <typename T>
T2T_SHARED T Min(T a, T b) {
  return a < b ? a : b;
}

// log(exp(a) + exp(b))
inline double LogAdd(double a, double b) {
  if (a < b) std::swap(a, b);
  return b == -INFINITY ? a : a + std::log1p(std::exp(b - a));
}

}  // namespace t2t
