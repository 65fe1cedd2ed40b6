#include "common/tf_support.h"
#include "transducer/cells.h"
#include "transducer/transducer.h"

namespace t2t {

REGISTER_OP("T2tTransducerLattice")
    .Input("steps: float")
    .Input("logit_lengths: int64")
    .Input("label_lengths: int64")
    .Output("loss: float")
    .Output("gradient: float")
    .SetShapeFn(Shapes({"BTWK", "B", "B"}, {"B", "BTWK"}));

template <bool kOnGpu>
class TransducerLatticeOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    call.Bind('K', 2, "the kinds of step");
    const float* steps = call.Input<float>(0, "steps", "BTWK");
    call.RequireNotEmpty('W');
    call.Bind('U', call['W'] - 1, "the labels");
    const std::vector<int> frames = call.Lengths(1, "logit_lengths", 'T');
    const std::vector<int> counts = call.Lengths(2, "label_lengths", 'U');
    CheckCells(0, call['T'], 2 * call['W']);
    const TransducerBatch all{call['B'],
                              call['T'],
                              call['W'],
                              call.Place<kOnGpu>(frames),
                              call.Place<kOnGpu>(counts),
                              steps,
                              call.Output<float>(0, "B"),
                              call.Output<float>(1, "BTWK")};
    const int64_t cells = TransducerScratch(all);
#ifdef T2T_CUDA
    if (kOnGpu) return TransducerOnCuda(all, call.Scratch<Wide>(all.batch * cells), call.stream());
#endif
    call.ForEachSequence<Wide>(50.0 * cells, cells,
                               [&](int b, Wide* scratch) { TransducerOnCpu(all, b, scratch); });
  }
};

T2T_REGISTER_BOTH("T2tTransducerLattice", TransducerLatticeOp,
                  .HostMemory("logit_lengths").HostMemory("label_lengths"));

REGISTER_OP("T2tTransducerSteps")
    .Input("logits: float")
    .Input("following: int32")
    .Output("steps: float")
    .Output("partitions: float")
    .SetShapeFn(Shapes({"BTWC", "BW"}, {"BTWK", "BTW"}));

REGISTER_OP("T2tTransducerSlopes")
    .Input("logits: float")
    .Input("following: int32")
    .Input("partitions: float")
    .Input("of_steps: float")
    .Output("gradient: float")
    .SetShapeFn(Shapes({"BTWC", "BW", "BTW", "BTWK"}, {"BTWC"}));

Cells CellsOf(Call& call) {
  call.Bind('K', 2, "the kinds of step");
  const float* logits = call.Input<float>(0, "logits", "BTWC");
  const int32_t* following = call.Input<int32_t>(1, "labels", "BW");
  call.RequireNotEmpty('C');
  const int64_t count = int64_t{call['B']} * call['T'] * call['W'];
  return {count, call['T'], call['W'], call['C'], logits, following};
}

template <typename Work>
void ForEachCell(Call& call, const Cells& cells, Work work) {
  const int workers =
      call.Workers(Min<int64_t>(cells.count, 1 << 20), 4.0 * cells.count * call['C']);
  call.OnWorkers(workers, [&](int worker) {
    const int64_t end = cells.count * (worker + 1) / workers;
    for (int64_t cell = cells.count * worker / workers; cell < end; ++cell) work(cell);
  });
}

template <bool kOnGpu>
class TransducerStepsOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const Cells cells = CellsOf(call);
    float *steps = call.Output<float>(0, "BTWK"), *partitions = call.Output<float>(1, "BTW");
#ifdef T2T_CUDA
    if (kOnGpu) return StepsOnCuda(cells, steps, partitions, call.stream());
#endif
    ForEachCell(call, cells, [&](int64_t cell) { StepsOnCpu(cells, cell, steps, partitions); });
  }
};

template <bool kOnGpu>
class TransducerSlopesOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const Cells cells = CellsOf(call);
    const float* partitions = call.Input<float>(2, "partitions", "BTW");
    const float* of_steps = call.Input<float>(3, "of_steps", "BTWK");
    float* gradient = call.Output<float>(0, "BTWC", 0);
#ifdef T2T_CUDA
    if (kOnGpu) return SlopesOnCuda(cells, partitions, of_steps, gradient, call.stream());
#endif
    ForEachCell(call, cells,
                [&](int64_t cell) { SlopesOnCpu(cells, cell, partitions, of_steps, gradient); });
  }
};

T2T_REGISTER_BOTH("T2tTransducerSteps", TransducerStepsOp, );
T2T_REGISTER_BOTH("T2tTransducerSlopes", TransducerSlopesOp, );

}  // namespace t2t
