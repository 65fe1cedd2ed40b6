// The wrappers of the kernels that take each channel by itself: activation.h and rotation.h.
#pragma once

#include "layers/activation.h"
#include "layers/layer_support.h"
#include "layers/rotation.h"

namespace t2t {

#define T2T_ACTIVATION_INPUTS                          \
  Attr("T: {float, bfloat16}")                         \
      .Attr("function: {'gelu', 'tanh_gelu', 'silu'}") \
      .Attr("dropped: int")                            \
      .Attr("M: int >= 0")                             \
      .Input("x: T")                                   \
      .Input("gate: M * T")                            \
      .Input("seed: int32")

REGISTER_OP("T2tActivation").T2T_ACTIVATION_INPUTS.Output("y: T").SetShapeFn(Like({0}));

class ActivationOp : public LayerKernel {
 public:
  explicit ActivationOp(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        function_(Attribute<std::string>(context, "function")),
        gates_(Attribute<int>(context, "M")),
        dropped_(Attribute<int>(context, "dropped")) {}

 protected:
  void Run(LayerCall& call) const override {
    const Activation activation = Checked(call);
    const Matrix y = call.OutputLike(0, 0, {0});
    WithFunction([&](auto function) { activation.Forward(function, y, call.pool()); });
  }

  Activation Checked(const LayerCall& call) const {
    if (gates_ > 1) Refuse("An activation has at most one gate.");
    return {call.Input(0), gates_ ? call.InputLike(1, "gate", 0) : Matrix{},
            call.SeededDropout(1 + gates_, dropped_)};
  }

  template <typename Work>
  void WithFunction(const Work& work) const {
    function_ == "gelu" ? work(Gelu()) : function_ == "silu" ? work(Silu()) : work(TanhGelu());
  }

  const std::string function_;
  const int gates_, dropped_;
};
T2T_REGISTER_CPU("T2tActivation", ActivationOp);

REGISTER_OP("T2tActivationGrad")
    .T2T_ACTIVATION_INPUTS.Input("dy: T")
    .Output("dx: T")
    .Output("d_gate: M * T")
    .SetShapeFn(LikeInputs);

class ActivationGradOp : public ActivationOp {
 public:
  using ActivationOp::ActivationOp;

  void Run(LayerCall& call) const override {
    const Activation activation = Checked(call);
    const Matrix dy = call.InputLike(2 + gates_, "dy", 0), dx = call.OutputLike(0, 0, {2 + gates_});
    const Matrix d_gate = gates_ ? call.OutputLike(1, 1, {1}) : Matrix{};
    WithFunction(
        [&](auto function) { activation.Backward(function, dy, dx, d_gate, call.pool()); });
  }
};
T2T_REGISTER_CPU("T2tActivationGrad", ActivationGradOp);

REGISTER_OP("T2tRotate")
    .Attr("T: {float, bfloat16}")
    .Input("x: T")
    .Input("start: int32")
    .Input("frequencies: float")
    .Output("y: T")
    .SetShapeFn(Like({0}));

class RotateOp : public LayerKernel {
 public:
  using LayerKernel::LayerKernel;

  void Run(LayerCall& call) const override {
    const Matrix x = call.Input(0, "x", {-1, -1, -1});
    const Matrix frequencies = call.Input(2, "frequencies", {-1});
    if (!frequencies.columns || x.columns % (2 * frequencies.columns)) {
      Refuse(frequencies.columns, " frequencies do not fit a width of ", x.columns, ".");
    }
    const int32_t start = *(const int32_t*)call.Shaped(1, "start", {}).data();
    const int64_t time = x.rows ? call[0].dim_size(1) : 0;
    Rotate(x, time, start, frequencies, call.OutputLike(0, 0, {0}), call.pool());
  }
};
T2T_REGISTER_CPU("T2tRotate", RotateOp);

}  // namespace t2t
