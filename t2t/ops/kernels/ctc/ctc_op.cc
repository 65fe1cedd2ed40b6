#include <numeric>

#include "common/tf_support.h"
#include "ctc/ctc_cpu.h"
#include "ctc/ctc_search.h"

namespace t2t {

REGISTER_OP("T2tCtcLoss")
    .Input("logits: float")
    .Input("labels: int64")
    .Input("logit_lengths: int64")
    .Input("label_lengths: int64")
    .Attr("blank: int")
    .Attr("label_loop: bool")
    .Attr("skip_infeasible: bool")
    .Output("loss: float")
    .Output("gradient: float")
    .Output("skipped: bool")
    .SetShapeFn(Shapes({"BTC", "", "B", "B"}, {"B", "BTC", "B"}));

template <bool kOnGpu>
class CtcLossOp : public Kernel {
 public:
  explicit CtcLossOp(tf::OpKernelConstruction* context)
      : Kernel(context),
        blank_(Attribute<int64_t>(context, "blank")),
        label_loop_(Attribute<bool>(context, "label_loop")),
        skip_infeasible_(Attribute<bool>(context, "skip_infeasible")) {}

  void Run(Call& call) const override {
    const float* logits = call.Input<float>(0, "logits", "BTC");
    const CtcLabels checked = Labels(call);
    const CtcBatch ctc{call['B'],
                       call['T'],
                       call['C'],
                       checked.most_labels,
                       checked.most_frames,
                       checked.blank,
                       label_loop_,
                       call.Place<kOnGpu>(checked.frames),
                       call.Place<kOnGpu>(checked.counts),
                       call.Place<kOnGpu>(checked.labels),
                       logits,
                       call.Output<float>(0, "B"),
                       call.Output<float>(1, "BTC")};
    std::copy(checked.skipped.begin(), checked.skipped.end(), call.Output<bool>(2, "B"));
#ifdef T2T_CUDA
    if (kOnGpu) return CtcOnCuda(ctc, call.Scratch<Wide>(CtcCudaScratch(ctc)), call.stream());
#endif
    call.ForEachSequence<Wide>(10.0 * ctc.most_frames * (ctc.most_labels + ctc.classes),
                               CtcCpuScratch(ctc),
                               [&](int b, Wide* scratch) { CtcOnCpu(ctc, b, scratch); });
  }

 private:
  CtcLabels Labels(Call& call) const {
    const bool is_flat = call.Rank(1) == 1;
    if (!is_flat && call.Rank(1) != 2) {
      Refuse("labels must be padded, of rank 2, or flat, of rank 1, but has rank ", call.Rank(1),
             ".");
    }
    const int64_t* labels = call.Input<int64_t>(1, "labels", is_flat ? "U" : "BU");
    const std::vector<int> frames = call.Lengths(2, "logit_lengths", 'T');
    if (is_flat) call.Bind('L', Call::kLargestDim, "the limit");
    const std::vector<int> counts = call.Lengths(3, "label_lengths", is_flat ? 'L' : 'U');
    const int64_t sum = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    if (is_flat && sum != call['U']) {
      Refuse("There are ", call['U'], " flat labels, but the sum of label_lengths is ", sum, ".");
    }
    return CheckCtcLabels(labels, is_flat ? -1 : call['U'], frames, counts, call['C'], blank_,
                          label_loop_, skip_infeasible_);
  }

  int64_t blank_;
  bool label_loop_, skip_infeasible_;
};

T2T_REGISTER_BOTH("T2tCtcLoss", CtcLossOp,
                  .HostMemory("labels")
                      .HostMemory("logit_lengths")
                      .HostMemory("label_lengths")
                      .HostMemory("skipped"));

REGISTER_OP("T2tCtcBeamSearch")
    .Input("log_probs: float")
    .Input("logit_lengths: int64")
    .Attr("beam_size: int")
    .Attr("blank: int")
    .Attr("label_loop: bool")
    .Output("labels: int64")
    .Output("label_lengths: int32")
    .Output("scores: float")
    .SetShapeFn(Shapes({"BTC", "B"}, {"BKT", "BK", "BK"}));

class CtcBeamSearchOp : public Kernel {
 public:
  explicit CtcBeamSearchOp(tf::OpKernelConstruction* context)
      : Kernel(context),
        beam_size_(Attribute<int64_t>(context, "beam_size")),
        blank_(Attribute<int64_t>(context, "blank")),
        label_loop_(Attribute<bool>(context, "label_loop")) {}

  void Run(Call& call) const override {
    if (beam_size_ < 1 || beam_size_ > 1024) {
      Refuse("beam_size must be from 1 to 1024, but is ", beam_size_, ".");
    }
    call.Bind('K', beam_size_, "beam_size");
    const float* log_probs = call.Input<float>(0, "logits", "BTC");
    const std::vector<int> frames = call.Lengths(1, "logit_lengths", 'T');
    const int64_t time = call['T'], classes = call['C'], blank = CheckedBlank(blank_, classes);
    for (int b = 0; b < call['B']; ++b) CheckCells(b, frames[b], beam_size_);
    int64_t* labels = call.Output<int64_t>(0, "BKT");
    int32_t* counts = call.Output<int32_t>(1, "BK");
    float* scores = call.Output<float>(2, "BK");
    call.ForEachSequence(5.0 * time * beam_size_ * (classes + 50), 0, [&](int b, char*) {
      CtcPrefixSearch search(classes, blank, beam_size_, label_loop_);
      for (int t = 0; t < frames[b]; ++t) search.Advance(log_probs + (b * time + t) * classes);
      for (int64_t k = 0, row = b * beam_size_; k < beam_size_; ++k, ++row) {
        std::fill_n(labels + row * time, time, 0);
        counts[row] = search.Read(k, labels + row * time, scores + row);
      }
    });
  }

 private:
  int64_t beam_size_, blank_;
  bool label_loop_;
};

T2T_REGISTER_CPU("T2tCtcBeamSearch", CtcBeamSearchOp);

}  // namespace t2t
