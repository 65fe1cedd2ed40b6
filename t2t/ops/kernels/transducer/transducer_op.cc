#include "common/tf_support.h"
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

}  // namespace t2t
