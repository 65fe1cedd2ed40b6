// The LSTM on a GPU. A sequence takes one launch a frame, which multiplies by the recurrent kernel
// and computes the cells. No atomics, so results repeat exactly.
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

// A block takes a tile of kSequences sequences by kUnits units, and in the end a thread one of
// each.
constexpr int kSequences = 8, kUnits = 32, kThreads = kSequences * kUnits;

struct LstmTile {
  int64_t first_row, first_unit, row, unit;
  int warp, lane;
  bool is_inside;

  __host__ __device__ static int64_t Across(const LstmBatch& lstm) {
    return (lstm.units + kUnits - 1) / kUnits;
  }
  static int64_t Count(const LstmBatch& lstm) {
    return (lstm.batch + kSequences - 1) / kSequences * Across(lstm);
  }
  __device__ explicit LstmTile(const LstmBatch& lstm)
      : first_row(blockIdx.x / Across(lstm) * kSequences),
        first_unit(blockIdx.x % Across(lstm) * kUnits),
        row(first_row + threadIdx.x / kUnits),
        unit(first_unit + threadIdx.x % kUnits),
        warp(threadIdx.x / kUnits),
        lane(threadIdx.x % kUnits),
        is_inside(row < lstm.batch && unit < lstm.units) {}
};

// The place in [B, T] of a sequence's step, or -1 if it has none.
__device__ int64_t Frame(const LstmBatch& lstm, int64_t b, int64_t step) {
  const int64_t length = b < lstm.batch ? Min(lstm.lengths[b], lstm.time) : 0;
  if (step < 0 || step >= length) return -1;
  return b * lstm.time + (lstm.reverse ? length - 1 - step : step);
}

// For this thread's sequence and unit: sums[s] = the sum over k of left[k] * right(k, unit, s).
// `left` is null for zeros. Each warp takes a part of the depth, for all the sequences.
template <int kSums, bool kAlongDepth, typename Right>
__device__ void TileProduct(const LstmTile& tile, int64_t depth, const float* left, Right right,
                            float (&sums)[kSums]) {
  constexpr int kDeep = 64;
  __shared__ float lefts[kSequences][kDeep], rights[kAlongDepth ? kUnits : 1][kDeep + 1];
  __shared__ float parts[kSequences][kSequences][kSums][kUnits];
  float own[kSequences][kSums] = {};
  for (int64_t start = 0; start < depth; start += kDeep) {
    for (int k = tile.lane; k < kDeep; k += kUnits) {
      const bool exists = start + k < depth;
      lefts[tile.warp][k] = left && exists ? left[start + k] : 0.0f;
      // Neighbouring threads must read neighbouring weights.
      for (int u = tile.warp; kAlongDepth && u < kUnits; u += kSequences) {
        rights[u][k] = exists ? right(start + k, tile.first_unit + u, 0) : 0.0f;
      }
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < kDeep / kSequences; ++turn) {
      const int k = turn * kSequences + tile.warp;
#pragma unroll
      for (int s = 0; s < kSums; ++s) {
        const float weight = kAlongDepth         ? rights[kAlongDepth * tile.lane][k]
                             : start + k < depth ? right(start + k, tile.unit, s)
                                                 : 0.0f;
#pragma unroll
        for (int r = 0; r < kSequences; ++r) own[r][s] += lefts[r][k] * weight;
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kSequences * kSums; ++i) {
    parts[tile.warp][i / kSums][i % kSums][tile.lane] = own[i / kSums][i % kSums];
  }
  __syncthreads();
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
    sums[s] = 0;
    for (int warp = 0; warp < kSequences; ++warp) sums[s] += parts[warp][tile.warp][s][tile.lane];
  }
}

// A sequence that has ended zeroes a frame of its padding instead. Step -1 copies the first state.
__global__ void LstmStepKernel(LstmBatch lstm, LstmForward io, int64_t step) {
  const LstmTile tile(lstm);
  const int64_t units = lstm.units, state = tile.row * units + tile.unit;
  if (step < 0) {
    if (tile.is_inside)
      io.hidden[state] = io.first_hidden[state], io.cell[state] = io.first_cell[state];
    return;
  }
  const int64_t frame = Frame(lstm, tile.row, step), before = Frame(lstm, tile.row, step - 1);
  const float* hidden = frame < 0 ? nullptr
                        : step    ? io.outputs + before * units
                                  : io.first_hidden + tile.row * units;
  float gates[4];
  TileProduct<4, false>(
      tile, units, hidden,
      [&](int64_t k, int64_t unit, int gate) {
        return unit < units ? lstm.kernel[(4 * k + gate) * units + unit] : 0.0f;
      },
      gates);
  if (!tile.is_inside) return;
  const int64_t at = (frame < 0 ? tile.row * lstm.time + step : frame) * units;
#pragma unroll
  for (int gate = 0; gate < 4; ++gate) {
    const int64_t own = 4 * at + gate * units + tile.unit;
    io.gates[own] = gates[gate] = frame < 0 ? 0.0f : io.projected[own] + gates[gate];
  }
  const LstmUnit unit(gates, 1, io.cell[state]);
  io.outputs[at + tile.unit] = frame < 0 ? 0.0f : unit.Hidden();
  io.cells[at + tile.unit] = frame < 0 ? 0.0f : unit.cell;
  if (frame >= 0) io.hidden[state] = unit.Hidden(), io.cell[state] = unit.cell;
}

// It takes the gradient of the next step's gates back to this one's. Step -1 gives the first
// state's.
__global__ void LstmStepBackwardKernel(LstmBatch lstm, LstmBackward io, int64_t step) {
  const LstmTile tile(lstm);
  const int64_t units = lstm.units, state = tile.row * units + tile.unit;
  const int64_t frame = Frame(lstm, tile.row, step), next = Frame(lstm, tile.row, step + 1);
  float passed[1];
  TileProduct<1, true>(
      tile, 4 * units, next < 0 ? nullptr : io.d_gates + 4 * next * units,
      [&](int64_t k, int64_t unit, int) {
        return unit < units ? lstm.kernel[4 * unit * units + k] : 0.0f;
      },
      passed);
  if (!tile.is_inside) return;
  const float d_hidden = next < 0 ? io.d_last_hidden[state] : passed[0];
  const float d_cell = next < 0 ? io.d_last_cell[state] : io.d_cell[state];
  if (step < 0) {
    io.d_hidden[state] = d_hidden, io.d_cell[state] = d_cell;
  } else if (frame < 0) {
    float* const padding = io.d_gates + 4 * (tile.row * lstm.time + step) * units + tile.unit;
    for (int gate = 0; gate < 4; ++gate) padding[gate * units] = 0;
  } else {
    const int64_t gate = 4 * frame * units + tile.unit;
    const float before =
        step ? io.cells[Frame(lstm, tile.row, step - 1) * units + tile.unit] : io.first_cell[state];
    io.d_cell[state] = LstmUnit(io.gates + gate, units, before)
                           .Backward(d_hidden + io.d_outputs[frame * units + tile.unit], d_cell,
                                     io.d_gates + gate, units);
  }
}

}  // namespace

void LstmOnCuda(const LstmBatch& lstm, const LstmForward& io, Stream stream) {
  for (int64_t step = -1; step < lstm.time; ++step) {
    Launch(LstmStepKernel, LstmTile::Count(lstm), kThreads, stream, lstm, io, step);
  }
}

void LstmBackwardOnCuda(const LstmBatch& lstm, const LstmBackward& io, Stream stream) {
  for (int64_t step = lstm.time - 1; step >= -1; --step) {
    Launch(LstmStepBackwardKernel, LstmTile::Count(lstm), kThreads, stream, lstm, io, step);
  }
}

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
