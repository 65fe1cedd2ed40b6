// The wrapper of beams.h.
#pragma once

#include "layers/beams.h"
#include "layers/layer_support.h"

namespace t2t {

// Each pair of inputs or outputs is of the live hypotheses, and then of those that ended.
REGISTER_OP("T2tBeamStep")
    .Attr("ranked: int >= 1")
    .Attr("ends: list(int)")
    .Attr("is_strict: bool")
    .Attr("N: int >= 2")
    .Input("log_probs: float")
    .Input("candidates: int32")
    .Input("running: bool")
    .Input("generated: int32")
    .Input("limits: int32")
    .Input("penalty: float")
    .Input("position: int32")
    .Input("ids: N * int32")
    .Input("lengths: N * int32")
    .Input("scores: N * float")
    .Output("last: int32")
    .Output("rows: int32")
    .Output("new_ids: N * int32")
    .Output("new_lengths: N * int32")
    .Output("new_scores: N * float")
    .SetShapeFn(Shapes({"B--", "", "", "", "", "", "", "", "", "", "", "BK", "BK"},
                       {"BK", "R", "BKT", "BKT", "BK", "BK", "BK", "BK"}));

class BeamStepOp : public LayerKernel {
 public:
  explicit BeamStepOp(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        ranked_(Attribute<int>(context, "ranked")),
        ends_(Attribute<std::vector<int>>(context, "ends")),
        is_strict_(Attribute<bool>(context, "is_strict")) {}

  void Run(LayerCall& call) const override {
    if (num_inputs() != 13) Refuse("Give the live hypotheses, and those that ended.");
    const tf::Tensor& ids = call.Shaped(7, "ids", {-1, -1, -1});
    const int64_t batch = ids.dim_size(0), beam = ids.dim_size(1), time = ids.dim_size(2);
    const tf::Tensor& log_probs = call.Shaped(0, "log_probs", {batch, -1, -1});
    const int64_t width = log_probs.dim_size(1), each = log_probs.dim_size(2);
    if ((width != 1 && width != beam) || ranked_ < beam || ranked_ > beam * each ||
        beam * each > kMostCells) {
      Refuse("Candidates of shape ", log_probs.shape().DebugString(), " do not fit a beam of ",
             beam, ".");
    }
    call.InputLike(1, "candidates", 0), call.InputLike(8, "ids", 7);
    for (int i = 2; i < 6; ++i) call.Shaped(i, "A value for each example", {batch, 1});
    for (int i = 9; i < 13; ++i) call.Shaped(i, "A value for each hypothesis", {batch, beam});
    const int position = *(const int32_t*)call.Shaped(6, "position", {}).data();

    int32_t* in[13];
    for (int i = 0; i < 13; ++i) in[i] = (int32_t*)call[i].data();
    int32_t* out[8] = {(int32_t*)call.Allocate(0, {batch, beam}).data(),
                       (int32_t*)call.Allocate(1, {batch * beam}).data()};
    for (int i = 2; i < 4; ++i) out[i] = (int32_t*)call.Allocate(i, {batch, beam, time + 1}).data();
    for (int i = 4; i < 8; ++i) out[i] = (int32_t*)call.Allocate(i, {batch, beam}).data();
    const BeamStep step{int(beam), int(time), position, int(width),
                        int(each), ranked_,   ends_,    is_strict_};
    call.pool().ForEach(batch, 4.0 * log_probs.NumElements(), [&](int64_t b) {
      const auto of = [&](int32_t** x, int64_t size) {
        return Hypotheses{x[0] + b * beam * size, x[2] + b * beam, (float*)x[4] + b * beam};
      };
      const int64_t first = b * width * each;
      step.Run({(float*)in[0] + first, in[1] + first, ((bool*)in[2])[b], in[3][b], in[4][b],
                ((float*)in[5])[b], of(in + 7, time), of(in + 8, time)},
               of(out + 2, time + 1), of(out + 3, time + 1), out[0] + b * beam, out[1] + b * beam);
      for (int64_t k = 0; k < beam; ++k) out[1][b * beam + k] += b * width;
    });
  }

 private:
  const int ranked_;
  const std::vector<int> ends_;
  const bool is_strict_;
};
T2T_REGISTER_CPU("T2tBeamStep", BeamStepOp);

}  // namespace t2t
