// The products with the input weights, and the gradients of all weights, are large and have no
// recurrence. So they stay outside these ops, which take the projected inputs.
#include "common/tf_support.h"
#include "lstm/lstm_2d_cpu.h"

namespace t2t {

// H is the units, and G the gates of all of them.
void BindGates(Call& call, int gates) {
  call.RequireNotEmpty('H');
  call.Bind('G', int64_t{gates} * call['H'], std::to_string(gates) + " gates for each unit");
}

REGISTER_OP("T2tLstmCell")
    .Input("gates: float")
    .Input("before: float")
    .Output("hidden: float")
    .Output("cell: float")
    .SetShapeFn(Shapes({"BG", "BH"}, {"BH", "BH"}));

template <bool kOnGpu>
class LstmCellOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float *gates = call.Input<float>(0, "gates", "BG"),
                *before = call.Input<float>(1, "cell", "BH");
    BindGates(call, 4);
    const int64_t units = call['H'];
    float *hidden = call.Output<float>(0, "BH"), *cell = call.Output<float>(1, "BH");
#ifdef T2T_CUDA
    if (kOnGpu) return LstmCellOnCuda(call['B'], units, gates, before, hidden, cell, call.stream());
#endif
    call.ForEachSequence(8.0 * units, 0, [&](int b, char*) {
      const int64_t at = b * units;
      LstmRow(units, gates + 4 * at, before + at, hidden + at, cell + at);
    });
  }
};

T2T_REGISTER_BOTH("T2tLstmCell", LstmCellOp, );

REGISTER_OP("T2tLstmCellGrad")
    .Input("gates: float")
    .Input("before: float")
    .Input("d_hidden: float")
    .Input("d_cell: float")
    .Output("d_gates: float")
    .Output("d_before: float")
    .SetShapeFn(Shapes({"BG", "BH"}, {"BG", "BH"}));

template <bool kOnGpu>
class LstmCellGradOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float *gates = call.Input<float>(0, "gates", "BG"),
                *before = call.Input<float>(1, "cell", "BH");
    const float *d_hidden = call.Input<float>(2, "d_hidden", "BH"),
                *d_cell = call.Input<float>(3, "d_cell", "BH");
    BindGates(call, 4);
    const int64_t units = call['H'];
    float *d_gates = call.Output<float>(0, "BG"), *d_before = call.Output<float>(1, "BH");
#ifdef T2T_CUDA
    if (kOnGpu) {
      return LstmCellBackwardOnCuda(call['B'], units, gates, before, d_hidden, d_cell, d_gates,
                                    d_before, call.stream());
    }
#endif
    call.ForEachSequence(8.0 * units, 0, [&](int b, char*) {
      const int64_t at = b * units;
      LstmRowBackward(units, gates + 4 * at, before + at, d_hidden + at, d_cell + at,
                      d_gates + 4 * at, d_before + at);
    });
  }
};

T2T_REGISTER_BOTH("T2tLstmCellGrad", LstmCellGradOp, );

// Inputs 0 to 2 of both ops over sequences are the gates, the recurrent kernel and the lengths.
class SequencesKernel : public Kernel {
 public:
  explicit SequencesKernel(tf::OpKernelConstruction* context)
      : Kernel(context), reverse_(Attribute<bool>(context, "reverse")) {}

 protected:
  LstmSequences Sequences(Call& call) const {
    BindGates(call, 4);
    return {call['T'], call['H'], reverse_, call.Lengths(2, "lengths", 'T')};
  }

  LstmBatch OnGpu(Call& call, const float* kernel) const {
    BindGates(call, 4);
    const int64_t* lengths = call.Input<int64_t>(2, "lengths", "B");
    return {call['B'], call['T'], call['H'], reverse_, lengths, kernel};
  }

 private:
  bool reverse_;
};

// Calls work(own) on each thread, with its share of the batch.
template <typename Work>
void OnShares(Call& call, const std::vector<int>& lengths, double points_each, Work work) {
  const int workers = call.Workers(call['B'], points_each * call['B'] * call['H'] * call['G'] / 16);
  call.OnWorkers(workers, [&](int worker) { work(ShareOf(lengths, worker, workers)); });
}

REGISTER_OP("T2tLstm")
    .Input("projected: float")
    .Input("recurrent_kernel: float")
    .Input("lengths: int64")
    .Input("first_hidden: float")
    .Input("first_cell: float")
    .Attr("reverse: bool")
    .Output("outputs: float")
    .Output("last_hidden: float")
    .Output("last_cell: float")
    .Output("gates: float")
    .Output("cells: float")
    .SetShapeFn(Shapes({"BTG", "HG", "B", "BH", "BH"}, {"BTH", "BH", "BH", "BTG", "BTH"}));

template <bool kOnGpu>
class LstmOp : public SequencesKernel {
 public:
  using SequencesKernel::SequencesKernel;

  void Run(Call& call) const override {
    const float* projected = call.Input<float>(0, "the projected inputs", "BTG");
    const float* kernel = call.Input<float>(1, "recurrent_kernel", "HG");
    const float *first_hidden = call.Input<float>(3, "the initial output", "BH"),
                *first_cell = call.Input<float>(4, "the initial cell", "BH");
    float *hidden = call.Output<float>(1, "BH"), *cell = call.Output<float>(2, "BH");
    float *outputs = call.Output<float>(0, "BTH"), *cells = call.Output<float>(4, "BTH");
    float* gates = call.Output<float>(3, "BTG", 0);
#ifdef T2T_CUDA
    if (kOnGpu) {
      const LstmForward io{projected, first_hidden, first_cell, gates,
                           outputs,   cells,        hidden,     cell};
      return LstmOnCuda(OnGpu(call, kernel), io, call.stream());
    }
#endif
    const LstmSequences sequences = Sequences(call);
    std::copy_n(first_hidden, int64_t{call['B']} * call['H'], hidden);
    std::copy_n(first_cell, int64_t{call['B']} * call['H'], cell);
    const PackedMatrix recurrent(kernel, call['H'], call['G'], false);
    OnShares(call, sequences.lengths, call['T'], [&](const std::vector<int>& own) {
      sequences.Forward(own, recurrent, projected, gates, outputs, cells, hidden, cell);
    });
  }
};

T2T_REGISTER_BOTH("T2tLstm", LstmOp, );

REGISTER_OP("T2tLstmGrad")
    .Input("gates: float")
    .Input("recurrent_kernel: float")
    .Input("lengths: int64")
    .Input("cells: float")
    .Input("first_cell: float")
    .Input("d_outputs: float")
    .Input("d_last_hidden: float")
    .Input("d_last_cell: float")
    .Attr("reverse: bool")
    .Output("d_gates: float")
    .Output("d_first_hidden: float")
    .Output("d_first_cell: float")
    .SetShapeFn(Shapes({"BTG", "HG", "B"}, {"BTG", "BH", "BH"}));

template <bool kOnGpu>
class LstmGradOp : public SequencesKernel {
 public:
  using SequencesKernel::SequencesKernel;

  void Run(Call& call) const override {
    const float *gates = call.Input<float>(0, "gates", "BTG"),
                *kernel = call.Input<float>(1, "recurrent_kernel", "HG");
    const float *cells = call.Input<float>(3, "cells", "BTH"),
                *first_cell = call.Input<float>(4, "first_cell", "BH");
    const float* d_outputs = call.Input<float>(5, "d_outputs", "BTH");
    const float *d_last_hidden = call.Input<float>(6, "d_last_hidden", "BH"),
                *d_last_cell = call.Input<float>(7, "d_last_cell", "BH");
    float *d_hidden = call.Output<float>(1, "BH"), *d_cell = call.Output<float>(2, "BH");
    float* d_gates = call.Output<float>(0, "BTG", 0);
#ifdef T2T_CUDA
    if (kOnGpu) {
      const LstmBackward io{gates,       cells,   first_cell, d_outputs, d_last_hidden,
                            d_last_cell, d_gates, d_hidden,   d_cell};
      return LstmBackwardOnCuda(OnGpu(call, kernel), io, call.stream());
    }
#endif
    const LstmSequences sequences = Sequences(call);
    std::copy_n(d_last_hidden, int64_t{call['B']} * call['H'], d_hidden);
    std::copy_n(d_last_cell, int64_t{call['B']} * call['H'], d_cell);
    const PackedMatrix transposed(kernel, call['H'], call['G'], true);
    OnShares(call, sequences.lengths, call['T'], [&](const std::vector<int>& own) {
      sequences.Backward(own, transposed, gates, cells, first_cell, d_outputs, d_gates, d_hidden,
                         d_cell);
    });
  }
};

T2T_REGISTER_BOTH("T2tLstmGrad", LstmGradOp, );

// Inputs 2 and 3 of both ops over grids. K is the two neighbours' units.
Grids ReadGrids(Call& call) {
  BindGates(call, 5);
  call.Bind('K', 2 * int64_t{call['H']}, "the units of two neighbours");
  return {call['R'], call['C'], call['H'], call.Lengths(2, "heights", 'R'),
          call.Lengths(3, "widths", 'C')};
}

REGISTER_OP("T2tLstmGrid")
    .Input("projected: float")
    .Input("recurrent_kernel: float")
    .Input("heights: int64")
    .Input("widths: int64")
    .Input("hidden_above: float")
    .Input("cells_above: float")
    .Output("outputs: float")
    .Output("cells: float")
    .Output("gates: float")
    .SetShapeFn(Shapes({"BRCG", "KG", "B", "B", "BCH", "BCH"}, {"BRCH", "BRCH", "BRCG"}));

class LstmGridOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float *projected = call.Input<float>(0, "inputs", "BRCG"),
                *kernel = call.Input<float>(1, "recurrent_kernel", "KG");
    const float* hidden_above = call.Input<float>(4, "the initial row's outputs", "BCH");
    const float* cells_above = call.Input<float>(5, "the initial row's cells", "BCH");
    const Grids grids = ReadGrids(call);
    float *outputs = call.Output<float>(0, "BRCH"), *cells = call.Output<float>(1, "BRCH");
    float* gates = call.Output<float>(2, "BRCG", 0);
    const PackedMatrix recurrent(kernel, call['K'], call['G'], false);
    OnShares(call, grids.heights, 2.0 * grids.rows * grids.columns,
             [&](const std::vector<int>& own) {
               grids.Forward(own, recurrent, projected, hidden_above, cells_above, gates, outputs,
                             cells);
             });
  }
};

T2T_REGISTER_CPU("T2tLstmGrid", LstmGridOp);

REGISTER_OP("T2tLstmGridGrad")
    .Input("gates: float")
    .Input("recurrent_kernel: float")
    .Input("heights: int64")
    .Input("widths: int64")
    .Input("cells: float")
    .Input("cells_above: float")
    .Input("d_outputs: float")
    .Input("d_cells: float")
    .Output("d_gates: float")
    .Output("d_hidden_above: float")
    .Output("d_cells_above: float")
    .SetShapeFn(Shapes({"BRCG", "KG", "B", "B", "BRCH", "BCH"}, {"BRCG", "BCH", "BCH"}));

class LstmGridGradOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float *gates = call.Input<float>(0, "gates", "BRCG"),
                *kernel = call.Input<float>(1, "recurrent_kernel", "KG");
    const float *cells = call.Input<float>(4, "cells", "BRCH"),
                *cells_above = call.Input<float>(5, "cells_above", "BCH");
    const float *given_outputs = call.Input<float>(6, "d_outputs", "BRCH"),
                *given_cells = call.Input<float>(7, "d_cells", "BRCH");
    const Grids grids = ReadGrids(call);
    float* d_gates = call.Output<float>(0, "BRCG", 0);
    float *d_hidden_above = call.Output<float>(1, "BCH"),
          *d_cells_above = call.Output<float>(2, "BCH");
    if (call['B'] == 0) return;
    const int64_t row = grids.columns * grids.units, grid = grids.rows * row;
    float *d_outputs = call.Scratch<float>(call['B'] * grid),
          *d_cells = call.Scratch<float>(call['B'] * grid);
    const PackedMatrix transposed(kernel, call['K'], call['G'], true);
    OnShares(call, grids.heights, 2.0 * grids.rows * grids.columns,
             [&](const std::vector<int>& own) {
               for (const int b : own) {
                 std::copy_n(given_outputs + b * grid, grid, d_outputs + b * grid);
                 std::copy_n(given_cells + b * grid, grid, d_cells + b * grid);
                 std::fill_n(d_hidden_above + b * row, row, 0.0f);
                 std::fill_n(d_cells_above + b * row, row, 0.0f);
               }
               grids.Backward(own, transposed, gates, cells, cells_above, d_outputs, d_cells,
                              d_gates, d_hidden_above, d_cells_above);
             });
  }
};

T2T_REGISTER_CPU("T2tLstmGridGrad", LstmGridGradOp);

}  // namespace t2t
