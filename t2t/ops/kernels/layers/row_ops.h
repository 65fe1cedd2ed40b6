// The wrappers of the kernels that take each row by itself: norm.h, dropout.h and softmax.h.
#pragma once

#include "layers/layer_support.h"
#include "layers/norm.h"
#include "layers/softmax.h"

namespace t2t {

#define T2T_NORM_INPUTS        \
  Attr("T: {float, bfloat16}") \
      .Attr("M: int >= 0")     \
      .Attr("epsilon: float")  \
      .Input("x: T")           \
      .Input("scale: float")   \
      .Input("bias: M * float")

REGISTER_OP("T2tNorm").T2T_NORM_INPUTS.Output("y: T").SetShapeFn(Like({0}));

class NormOp : public LayerKernel {
 public:
  explicit NormOp(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        biases_(Attribute<int>(context, "M")),
        epsilon_(Attribute<float>(context, "epsilon")) {}

 protected:
  void Run(LayerCall& call) const override {
    const Norm norm = Checked(call);
    const Matrix x = call.Input(0);
    norm.Forward(x, call.OutputLike(0, 0, {0}), call.pool());
  }

  Norm Checked(const LayerCall& call) const {
    if (biases_ > 1) Refuse("A norm has at most one bias.");
    const int64_t width = call.Input(0).columns;
    const Matrix scale = call.Input(1, "scale", {width});
    return {scale, biases_ ? call.Input(2, "bias", {width}) : Matrix{}, epsilon_};
  }

  const int biases_;
  const float epsilon_;
};
T2T_REGISTER_CPU("T2tNorm", NormOp);

REGISTER_OP("T2tNormGrad")
    .T2T_NORM_INPUTS.Input("dy: T")
    .Output("dx: T")
    .Output("d_scale: float")
    .Output("d_bias: M * float")
    .SetShapeFn(LikeInputs);

class NormGradOp : public NormOp {
 public:
  using NormOp::NormOp;

  void Run(LayerCall& call) const override {
    const Norm norm = Checked(call);
    const Matrix dy = call.InputLike(2 + biases_, "dy", 0);
    const Norm gradients{call.OutputLike(1, 1), biases_ ? call.OutputLike(2, 2) : Matrix{}};
    norm.Backward(call.Input(0), dy, call.OutputLike(0, 0, {2 + biases_}), gradients, call.pool());
  }
};
T2T_REGISTER_CPU("T2tNormGrad", NormGradOp);

REGISTER_OP("T2tDropout")
    .Attr("T: {float, bfloat16}")
    .Attr("M: int >= 0")
    .Attr("dropped: int")
    .Input("x: T")
    .Input("seed: int32")
    .Input("residual: M * T")
    .Output("y: T")
    .SetShapeFn(Like({0}));

class DropoutOp : public LayerKernel {
 public:
  explicit DropoutOp(tf::OpKernelConstruction* context)
      : LayerKernel(context), dropped_(Attribute<int>(context, "dropped")) {}

  void Run(LayerCall& call) const override {
    if (num_inputs() > 3) Refuse("Dropout has at most one residual.");
    const Matrix x = call.Input(0);
    const Matrix residual = num_inputs() == 3 ? call.InputLike(2, "residual", 0) : Matrix{};
    const Dropout dropout = call.SeededDropout(1, dropped_);
    AddDropped(x, residual, dropout, call.OutputLike(0, 0, {0}), call.pool());
  }

 private:
  const int dropped_;
};
T2T_REGISTER_CPU("T2tDropout", DropoutOp);

// Two names for x. TensorFlow would add their gradients on threads that it must first wake.
REGISTER_OP("T2tFork")
    .Attr("T: {float, bfloat16}")
    .Input("x: T")
    .Output("first: T")
    .Output("second: T")
    .SetShapeFn(Like({0, 0}));

class ForkOp : public LayerKernel {
 public:
  using LayerKernel::LayerKernel;

  void Run(LayerCall& call) const override {
    for (const int i : {0, 1}) call.context()->set_output(i, call[0]);
  }
};
T2T_REGISTER_CPU("T2tFork", ForkOp);

// For each row: the log-partition, the label's logit, and the sum of the logits.
REGISTER_OP("T2tLogitSums")
    .Attr("T: {float, bfloat16}")
    .Input("logits: T")
    .Input("labels: int64")
    .Output("log_partition: float")
    .Output("label_logit: float")
    .Output("logit_sum: float")
    .SetShapeFn(Shapes({"RV", "R"}, {"R", "R", "R"}));

class LogitSumsOp : public LayerKernel {
 public:
  using LayerKernel::LayerKernel;

 protected:
  void Run(LayerCall& call) const override {
    const Matrix logits = call.Input(0, "logits", {-1, -1});
    const int64_t* const labels = Labels(call, logits);
    float* outs[3];
    for (const int i : {0, 1, 2}) outs[i] = (float*)call.Allocate(i, {logits.rows}).data();
    call.pool().ForEachRow(logits, [&](int64_t r, int64_t) {
      const RowSums sums = SumsOf(logits[r], Largest(logits[r]));
      outs[0][r] = sums.log_partition;
      outs[1][r] = ValueAt(logits[r], labels[r]);
      outs[2][r] = sums.logits;
    });
  }

  static const int64_t* Labels(const LayerCall& call, const Matrix& logits) {
    const int64_t* const labels = (const int64_t*)call.Shaped(1, "labels", {logits.rows}).data();
    for (int64_t r = 0; r < logits.rows; ++r) {
      if (labels[r] < 0 || labels[r] >= logits.columns) {
        Refuse("The label ", labels[r], " is not in [0, ", logits.columns, ").");
      }
    }
    return labels;
  }
};
T2T_REGISTER_CPU("T2tLogitSums", LogitSumsOp);

REGISTER_OP("T2tLogitSumsGrad")
    .Attr("T: {float, bfloat16}")
    .Input("logits: T")
    .Input("labels: int64")
    .Input("log_partition: float")
    .Input("d_log_partition: float")
    .Input("d_label_logit: float")
    .Input("d_logit_sum: float")
    .Output("d_logits: T")
    .SetShapeFn(Like({0}));

class LogitSumsGradOp : public LogitSumsOp {
 public:
  using LogitSumsOp::LogitSumsOp;

  void Run(LayerCall& call) const override {
    const Matrix logits = call.Input(0, "logits", {-1, -1});
    const int64_t* const labels = Labels(call, logits);
    const float* ins[4];
    for (const int i : {0, 1, 2, 3}) ins[i] = call.Input(2 + i, "A sum", {logits.rows}).floats(0);
    const Matrix out = call.OutputLike(0, 0, {0});
    call.pool().ForEachRow(logits, [&](int64_t r, int64_t) {
      SumsGradient(logits[r], ins[0][r], labels[r], ins[1][r], ins[2][r], ins[3][r], out[r]);
    });
  }
};
T2T_REGISTER_CPU("T2tLogitSumsGrad", LogitSumsGradOp);

REGISTER_OP("T2tLikeliest")
    .Attr("count: int >= 1")
    .Input("logits: float")
    .Output("log_probs: float")
    .Output("ids: int32")
    .SetShapeFn(Shapes({"RV"}, {"RK", "RK"}));

class LikeliestOp : public LayerKernel {
 public:
  explicit LikeliestOp(tf::OpKernelConstruction* context)
      : LayerKernel(context), count_(Attribute<int>(context, "count")) {}

  void Run(LayerCall& call) const override {
    const Matrix logits = call.Input(0, "logits", {-1, -1});
    if (count_ > logits.columns) Refuse("There are fewer than ", count_, " logits.");
    float* const log_probs = (float*)call.Allocate(0, {logits.rows, count_}).data();
    int32_t* const ids = (int32_t*)call.Allocate(1, {logits.rows, count_}).data();
    call.pool().ForEachRow(logits, [&](int64_t r, int64_t) {
      Likeliest(logits[r], count_, log_probs + r * count_, ids + r * count_);
    });
  }

 private:
  const int count_;
};
T2T_REGISTER_CPU("T2tLikeliest", LikeliestOp);

}  // namespace t2t
