// Checks each CUDA kernel against its CPU kernel, and times both. It needs only nvcc and a GPU:
//
//   nvcc -O3 -std=c++17 -arch=native -It2t/ops/kernels -o cuda_check benchmarks/cuda_check.cu
//   ./cuda_check
//
// With the argument "small" it leaves out the large cases, which the tests' stand-in for a GPU
// would take minutes over. CPU times are for one thread, and as nvcc compiles that code.
#include <chrono>
#include <cstdio>
#include <memory>
#include <numeric>
#include <random>
#include <string>

#include "automata/automata.cu"
#include "automata/automata_cpu.h"
#include "ctc/ctc.cu"
#include "ctc/ctc_cpu.h"
#include "edit_distance/edit_distance.cu"
#include "edit_distance/edit_distance_cpu.h"
#include "lstm/lstm.cu"
#include "transducer/transducer.cu"

using namespace t2t;
using std::vector;

std::mt19937 generator(0);
int failures = 0, repeats = 1;

template <typename T>
vector<T> Uniform(size_t count, int low, int high) {
  vector<T> values(count);
  for (T& value : values) value = std::uniform_int_distribution<int>(low, high)(generator);
  return values;
}

vector<float> Normal(size_t count, float deviation) {
  vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

// The first is whole, and the second empty.
vector<int> Lengths(int batch, int most) {
  vector<int> lengths = Uniform<int>(batch, most / 2, most);
  lengths[0] = most, lengths[1] = 0;
  return lengths;
}

// Device memory that lasts as long as this does.
class Device {
 public:
  template <typename T>
  T* Empty(size_t count) {
    void* memory;
    CheckCuda(cudaMalloc(&memory, std::max<size_t>(count * sizeof(T), 1)));
    held_.emplace_back(memory, cudaFree);
    return static_cast<T*>(memory);
  }
  template <typename T>
  const T* Copy(const vector<T>& values) {
    T* copy = Empty<T>(values.size());
    if (!values.empty()) CopyToDevice(copy, values.data(), values.size() * sizeof(T), nullptr);
    return copy;
  }

 private:
  vector<std::shared_ptr<void>> held_;
};

// The largest difference, relative where the value is above 1.
template <typename T>
double Error(const vector<T>& expected, const T* on_device) {
  vector<T> found(expected.size());
  CheckCuda(cudaMemcpyAsync(found.data(), on_device, found.size() * sizeof(T),
                            cudaMemcpyDeviceToHost, nullptr));
  CheckCuda(cudaDeviceSynchronize());
  double worst = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == expected[i]) continue;
    const double error =
        std::abs(double(found[i]) - expected[i]) / std::max(1.0, std::abs(double(expected[i])));
    worst = error == error ? std::max(worst, error) : INFINITY;
  }
  return worst;
}

template <typename Work>
double Milliseconds(Work work) {
  double best = INFINITY;
  for (int i = 0; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    work();
    CheckCuda(cudaDeviceSynchronize());
    best = std::min(
        best, std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
                  .count());
  }
  return best;
}

void Report(const char* name, vector<int> sizes, double error, double tolerance, double cpu,
            double cuda) {
  std::string shape;
  for (int size : sizes) shape += (shape.empty() ? "" : " x ") + std::to_string(size);
  failures += error > tolerance;
  printf("%-4s %-14s %-24s error %.1e  CPU %9.3f ms  CUDA %9.3f ms\n",
         error > tolerance ? "FAIL" : "ok", name, shape.c_str(), error, cpu, cuda);
}

void CheckCtc(int batch, int time, int classes, int labels, bool label_loop) {
  const vector<float> logits = Normal(size_t(batch) * time * classes, 3);
  const vector<int64_t> ids = Uniform<int64_t>(batch * labels, 0, classes - 2);
  const CtcLabels checked = CheckCtcLabels(ids.data(), labels, Lengths(batch, time),
                                           Lengths(batch, labels), classes, -1, label_loop, true);
  vector<float> loss(batch), gradient(logits.size());
  const CtcBatch host{batch,
                      time,
                      classes,
                      checked.most_labels,
                      checked.most_frames,
                      checked.blank,
                      label_loop,
                      checked.frames.data(),
                      checked.counts.data(),
                      checked.labels.data(),
                      logits.data(),
                      loss.data(),
                      gradient.data()};
  vector<Wide> scratch(CtcCpuScratch(host));
  const double cpu = Milliseconds([&] {
    for (int b = 0; b < batch; ++b) CtcOnCpu(host, b, scratch.data());
  });
  Device device;
  CtcBatch there = host;
  there.frames = device.Copy(checked.frames), there.counts = device.Copy(checked.counts);
  there.labels = device.Copy(checked.labels), there.logits = device.Copy(logits);
  there.loss = device.Empty<float>(batch), there.gradient = device.Empty<float>(logits.size());
  Wide* memory = device.Empty<Wide>(CtcCudaScratch(there));
  const double cuda = Milliseconds([&] { CtcOnCuda(there, memory, nullptr); });
  Report("CTC", {batch, time, classes, labels},
         Error(loss, there.loss) + Error(gradient, there.gradient), 2e-4, cpu, cuda);
}

void CheckAutomaton(int batch, int time, int classes, int states) {
  const int edges = 4 * states;
  const vector<float> scores = Normal(size_t(batch) * time * classes, 3);
  const vector<float> weights = Normal(batch * edges, 1), finals = Normal(batch * states, 1);
  const auto sources = Uniform<int64_t>(batch * edges, 0, states - 1);
  const auto targets = Uniform<int64_t>(batch * edges, 0, states - 1);
  const auto emissions = Uniform<int64_t>(batch * edges, 0, classes - 1),
             starts = Uniform<int64_t>(batch, 0, states - 1);
  vector<int> frames = Lengths(batch, time);
  std::swap(frames[1], frames[2]);  // So one sequence has no frames, and another no edges.
  const Automata automata =
      CheckAutomata({batch, states, edges, sources.data(), targets.data(), emissions.data(),
                     weights.data(), Lengths(batch, edges), starts.data(), finals.data()},
                    frames, classes);
  const EdgeOrder orders[] = {automata.OrderBy(&Edge::target, states),
                              automata.OrderBy(&Edge::source, states),
                              automata.OrderBy(&Edge::emission, classes)};
  const auto placed = [&](auto place) {
    const auto index = [&](int i, int keys) {
      return EdgeIndex{place(orders[i].edges), place(orders[i].bounds), keys};
    };
    return AutomataBatch{batch,
                         time,
                         classes,
                         states,
                         edges,
                         automata.most_frames,
                         place(automata.headers),
                         place(automata.edges),
                         place(automata.finals),
                         index(0, states),
                         index(1, states),
                         index(2, classes),
                         place(scores)};
  };
  Device device;
  const AutomataBatch host = placed([](const auto& values) { return values.data(); });
  const AutomataBatch there = placed([&](const auto& values) { return device.Copy(values); });

  vector<float> totals(batch), posteriors(scores.size());
  vector<Wide> wides(BaumWelchScratch(host));
  double cpu = Milliseconds([&] {
    for (int64_t b = 0; b < batch; ++b)
      totals[b] = BaumWelchOnCpu({host, b}, wides.data(), &posteriors[b * time * classes]);
  });
  float *their_totals = device.Empty<float>(batch),
        *their_posteriors = device.Empty<float>(scores.size());
  Wide* their_wides = device.Empty<Wide>(batch * wides.size());
  double cuda = Milliseconds(
      [&] { BaumWelchOnCuda(there, their_wides, their_totals, their_posteriors, nullptr); });
  Report("Baum-Welch", {batch, time, classes, states},
         Error(totals, their_totals) + Error(posteriors, their_posteriors), 2e-4, cpu, cuda);

  vector<int64_t> paths(batch * time);
  vector<double> doubles(ViterbiScratch(host));
  cpu = Milliseconds([&] {
    for (int64_t b = 0; b < batch; ++b)
      totals[b] = ViterbiOnCpu({host, b}, doubles.data(), &paths[b * time]);
  });
  int64_t* their_paths = device.Empty<int64_t>(paths.size());
  double* their_doubles = device.Empty<double>(batch * doubles.size());
  cuda = Milliseconds(
      [&] { ViterbiOnCuda(there, their_doubles, their_totals, their_paths, nullptr); });
  Report("Viterbi", {batch, time, classes, states},
         Error(totals, their_totals) + Error(paths, their_paths), 0, cpu, cuda);
}

void CheckEditDistance(int batch, int m, int n) {
  const auto a = Uniform<int64_t>(batch * m, 0, 3), b = Uniform<int64_t>(batch * n, 0, 3);
  vector<int> rows = Lengths(batch, m), columns = Lengths(batch, n);
  std::swap(rows[1], rows[2]);
  vector<int32_t> distances(batch);
  EditDistance distance;
  const double cpu = Milliseconds([&] {
    for (int i = 0; i < batch; ++i)
      distances[i] = distance(&a[i * m], rows[i], &b[i * n], columns[i]);
  });
  Device device;
  const PairBatch pairs{
      batch, m, n, device.Copy(a), device.Copy(b), device.Copy(rows), device.Copy(columns)};
  Carry* carries = device.Empty<Carry>(a.size());
  int32_t* found = device.Empty<int32_t>(batch);
  const double cuda = Milliseconds([&] { EditDistanceOnCuda(pairs, carries, found, nullptr); });
  Report("edit distance", {batch, m, n}, Error(distances, found), 0, cpu, cuda);
}

void CheckTransducer(int batch, int time, int labels) {
  vector<float> steps = Normal(size_t(batch) * time * (labels + 1) * 2, 2);
  for (float& each : steps) each = -std::abs(each);
  vector<int> frames = Lengths(batch, time), counts = Lengths(batch, labels);
  std::swap(counts[1], counts[2]);
  vector<float> loss(batch), gradient(steps.size());
  const TransducerBatch host{batch,         time,         labels + 1,  frames.data(),
                             counts.data(), steps.data(), loss.data(), gradient.data()};
  vector<Wide> scratch(TransducerScratch(host));
  const double cpu = Milliseconds([&] {
    for (int b = 0; b < batch; ++b) TransducerOnCpu(host, b, scratch.data());
  });
  Device device;
  const TransducerBatch all{batch,
                            time,
                            labels + 1,
                            device.Copy(frames),
                            device.Copy(counts),
                            device.Copy(steps),
                            device.Empty<float>(batch),
                            device.Empty<float>(steps.size())};
  Wide* cells = device.Empty<Wide>(batch * scratch.size());
  const double cuda = Milliseconds([&] { TransducerOnCuda(all, cells, nullptr); });
  const double error = std::max(Error(loss, all.loss), Error(gradient, all.gradient));
  Report("transducer", {batch, time, labels}, error, 1e-4, cpu, cuda);
}

void CheckTransducerCells(int batch, int time, int width, int classes) {
  const int64_t count = int64_t{batch} * time * width;
  const vector<float> logits = Normal(count * classes, 3), of_steps = Normal(2 * count, 1);
  const auto following = Uniform<int32_t>(batch * width, 0, classes - 1);
  vector<float> steps(2 * count), partitions(count), gradient(logits.size());
  const Cells host{count, time, width, classes, logits.data(), following.data()};
  const double cpu = Milliseconds([&] {
    for (int64_t cell = 0; cell < count; ++cell) {
      StepsOnCpu(host, cell, steps.data(), partitions.data());
      SlopesOnCpu(host, cell, partitions.data(), of_steps.data(), gradient.data());
    }
  });
  Device device;
  const Cells cells{count, time, width, classes, device.Copy(logits), device.Copy(following)};
  float *pairs = device.Empty<float>(2 * count), *sums = device.Empty<float>(count);
  float* slopes = device.Empty<float>(logits.size());
  const float* upstream = device.Copy(of_steps);
  const double cuda = Milliseconds([&] {
    StepsOnCuda(cells, pairs, sums, nullptr);
    SlopesOnCuda(cells, sums, upstream, slopes, nullptr);
  });
  const double error = std::max(Error(steps, pairs), Error(gradient, slopes));
  Report("its logits", {batch, time, width, classes}, error, 1e-4, cpu, cuda);
}

void CheckLstmCell(int rows, int units) {
  const int count = rows * units;
  const vector<float> gates = Normal(4 * count, 3), before = Normal(count, 1),
                      d_hidden = Normal(count, 1), d_cell = Normal(count, 1);
  vector<float> out(
      7 * count);  // The hidden state, the cell, and the gradients of the cell and the gates.
  const double cpu = Milliseconds([&] {
    for (int at = 0; at < count; at += units) {
      LstmRow(units, &gates[4 * at], &before[at], &out[at], &out[count + at]);
      LstmRowBackward(units, &gates[4 * at], &before[at], &d_hidden[at], &d_cell[at],
                      &out[3 * count + 4 * at], &out[2 * count + at]);
    }
  });
  Device device;
  const float* in[] = {device.Copy(gates), device.Copy(before), device.Copy(d_hidden),
                       device.Copy(d_cell)};
  float* found = device.Empty<float>(out.size());
  const double cuda = Milliseconds([&] {
    LstmCellOnCuda(rows, units, in[0], in[1], found, found + count, nullptr);
    LstmCellBackwardOnCuda(rows, units, in[0], in[1], in[2], in[3], found + 3 * count,
                           found + 2 * count, nullptr);
  });
  Report("LSTM cell", {rows, units}, Error(out, found), 1e-5, cpu, cuda);
}

void CheckLstm(int batch, int time, int units, bool reverse) {
  const int frames = batch * time * units, states = batch * units;
  const vector<float> projected = Normal(4 * frames, 1), d_outputs = Normal(frames, 1);
  const vector<float> kernel = Normal(4 * units * units, 0.5 / std::sqrt(units));
  // The first state, and then the gradient of the last.
  const vector<float> given = Normal(4 * states, 1);
  const vector<int> counts = Lengths(batch, time);
  // Gates and their gradient, outputs, cells, the last state, and the gradient of the first.
  vector<float> out(10 * frames + 4 * states);
  const auto at = [&](float* all, int in_frames, int in_states = 0) {
    return all + in_frames * frames + in_states * states;
  };
  const double cpu = Milliseconds([&] {
    float* o = out.data();
    std::copy(given.begin(), given.end(), at(o, 10));
    for (int b = 0; b < batch; ++b) {  // Plainly, since nvcc cannot read the CPU kernel's vectors.
      const auto frame = [&](int step) {
        return (b * time + (reverse ? counts[b] - 1 - step : step)) * units;
      };
      float *hidden = at(o, 10) + b * units, *cell = hidden + states;
      float *d_hidden = cell + states, *d_cell = d_hidden + states;
      for (int step = 0; step < counts[b]; ++step) {
        float *gates = o + 4 * frame(step), *cells = at(o, 9) + frame(step);
        std::copy_n(&projected[4 * frame(step)], 4 * units, gates);
        for (int k = 0; k < units; ++k)
          for (int g = 0; g < 4 * units; ++g) gates[g] += hidden[k] * kernel[4 * k * units + g];
        LstmRow(units, gates, cell, hidden, cells);
        std::copy_n(hidden, units, at(o, 8) + frame(step)), std::copy_n(cells, units, cell);
      }
      for (int step = counts[b] - 1; step >= 0; --step) {
        const float* before = step ? at(o, 9) + frame(step - 1) : &given[states + b * units];
        float* d_gates = at(o, 4) + 4 * frame(step);
        for (int k = 0; k < units; ++k) d_hidden[k] += d_outputs[frame(step) + k];
        LstmRowBackward(units, o + 4 * frame(step), before, d_hidden, d_cell, d_gates, d_cell);
        for (int k = 0; k < units; ++k)
          d_hidden[k] =
              std::inner_product(d_gates, d_gates + 4 * units, &kernel[4 * k * units], 0.f);
      }
    }
  });
  Device device;
  const vector<int64_t> lengths(counts.begin(), counts.end());
  const LstmBatch lstm{batch, time, units, reverse, device.Copy(lengths), device.Copy(kernel)};
  const float *x = device.Copy(projected), *dy = device.Copy(d_outputs), *g = device.Copy(given);
  float* o = device.Empty<float>(out.size());
  const double cuda = Milliseconds([&] {
    LstmOnCuda(lstm, {x, g, g + states, o, at(o, 8), at(o, 9), at(o, 10), at(o, 10, 1)}, nullptr);
    LstmBackwardOnCuda(lstm,
                       {o, at(o, 9), g + states, dy, g + 2 * states, g + 3 * states, at(o, 4),
                        at(o, 10, 2), at(o, 10, 3)},
                       nullptr);
  });
  Report("LSTM", {batch, time, units}, Error(out, o), 1e-4, cpu, cuda);
}

int main(int count, char** arguments) try {
  // Sizes below one block, and past the most threads in one.
  CheckCtc(5, 23, 6, 9, true);
  CheckCtc(5, 23, 150, 14, false);
  CheckCtc(2, 600, 30, 520, true);
  CheckAutomaton(5, 19, 7, 11);
  CheckAutomaton(4, 6, 600, 530);
  CheckEditDistance(9, 70, 200);
  CheckEditDistance(4, 40, 33000);
  CheckTransducer(5, 17, 6);
  CheckTransducer(3, 4, 530);
  CheckTransducerCells(2, 3, 4, 5);
  CheckTransducerCells(1, 2, 2, 2100);
  CheckLstmCell(3, 7);
  CheckLstmCell(5, 130);
  CheckLstm(3, 5, 7, false);
  CheckLstm(11, 4, 70, true);
  repeats = 5;
  for (int scale : {1, 10}) {
    if (count > 1 && std::string(arguments[1]) == "small") break;
    CheckCtc(32, 500 * scale, 64, 100 * scale, true);
    CheckAutomaton(32, 500 * scale, 64, 200 * scale);
    CheckEditDistance(512, 200 * scale, 200 * scale);
    CheckTransducer(32, 200 * scale, 50 * scale);
    CheckTransducerCells(8, 200, 50, 100 * scale);
    CheckLstmCell(32 * scale, 256);
    CheckLstm(32, 200, 256, scale > 1);
  }
  return failures > 0;
} catch (const std::exception& error) {
  fprintf(stderr, "cuda_check: %s\n", error.what());
  return 2;
}
