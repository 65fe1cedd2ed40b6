// The wrappers of adam.h and orthogonal.h.
#pragma once

#include "layers/adam.h"
#include "layers/layer_support.h"
#include "layers/orthogonal.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace t2t {

inline std::vector<Piece> PiecesOf(const LayerCall& call, int tensors) {
  std::vector<int64_t> sizes;
  for (int i = 0; i < tensors; ++i) sizes.push_back(call[i].NumElements());
  return Piece::Cut(sizes);
}

REGISTER_OP("T2tGlobalNorm")
    .Attr("N: int >= 1")
    .Input("tensors: N * float")
    .Output("norm: float")
    .SetShapeFn(Shapes({}, {""}));

class GlobalNormOp : public LayerKernel {
 public:
  using LayerKernel::LayerKernel;

  void Run(LayerCall& call) const override {
    const std::vector<Piece> pieces = PiecesOf(call, num_inputs());
    std::vector<float> sums(pieces.size());
    call.pool().ForEach(pieces.size(), 0.2 * pieces.size() * Piece::kSize, [&](int64_t i) {
      const auto [tensor, first, count] = pieces[i];
      sums[i] = SumOfSquares((const float*)call[tensor].data() + first, count);
    });
    double total = 0;
    for (const float sum : sums) total += sum;
    call.Allocate(0, {}).scalar<float>()() = std::sqrt(total);
  }
};
T2T_REGISTER_CPU("T2tGlobalNorm", GlobalNormOp);

// `settings` holds the fields of Adam. Its penalty and shrinking spare vectors and scalars.
REGISTER_OP("T2tAdam")
    .Attr("N: int >= 1")
    .Input("gradients: N * float")
    .Input("weights: N * resource")
    .Input("m: N * resource")
    .Input("v: N * resource")
    .Input("settings: float")
    .SetShapeFn(Shapes({}, {}));

class AdamOp : public LayerKernel {
 public:
  using LayerKernel::LayerKernel;

  void Run(LayerCall& call) const override {
    const int count = num_inputs() / 4;
    Adam adam;
    memcpy(&adam, call.Shaped(4 * count, "settings", {sizeof adam / 4}).data(), sizeof adam);
    Adam plain = adam;
    plain.penalty = plain.shrinking = 0;
    std::vector<tf::Tensor> held;
    for (int i = count; i < 4 * count; ++i) held.push_back(Writable(call, i, call[i % count]));
    const std::vector<Piece> pieces = PiecesOf(call, count);
    call.pool().ForEach(pieces.size(), 1.0 * pieces.size() * Piece::kSize, [&](int64_t i) {
      const Piece piece = pieces[i];
      const tf::Tensor& gradient = call[piece.tensor];
      const auto at = [&](int list) {
        return (float*)held[list * count + piece.tensor].data() + piece.first;
      };
      (gradient.dims() > 1 ? adam : plain)
          .Update((const float*)gradient.data() + piece.first, at(0), at(1), at(2), piece.count);
    });
  }

 private:
  // The tensor of a variable. Whoever still holds its old value keeps that.
  static tf::Tensor Writable(const LayerCall& call, int input, const tf::Tensor& gradient) {
    tf::core::RefCountPtr<tf::Var> variable;
    Check(tf::LookupResource(call.context(), call[input].flat<tf::ResourceHandle>()(0), &variable));
    const tf::mutex_lock lock(*variable->mu());
    tf::Tensor& tensor = *variable->tensor();
    if (tensor.dtype() != tf::DT_FLOAT || !tensor.IsInitialized() || !tensor.IsSameSize(gradient)) {
      Refuse("A gradient of shape ", gradient.shape().DebugString(), " does not fit its variable.");
    }
    if (!tensor.RefCountIsOne()) {
      tf::Tensor copy;
      Check(call.context()->allocate_temp(tf::DT_FLOAT, tensor.shape(), &copy));
      std::copy_n((const float*)tensor.data(), tensor.NumElements(), (float*)copy.data());
      tensor = copy;
    }
    return tensor;
  }
};
T2T_REGISTER_CPU("T2tAdam", AdamOp);

REGISTER_OP("T2tOrthogonal")
    .Attr("N: int >= 1")
    .Attr("fixed_point: bool")
    .Input("x: N * float")
    .Output("y: N * float")
    .SetShapeFn(LikeInputs);

class OrthogonalOp : public LayerKernel {
 public:
  explicit OrthogonalOp(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        precision_(Attribute<bool>(context, "fixed_point") ? Precision::kInt16
                                                           : Precision::kFloat32) {}

  // Each thread takes whole matrices, which then stay in its cache.
  void Run(LayerCall& call) const override {
    std::vector<Matrix> given, made;
    for (int i = 0; i < num_inputs(); ++i) {
      given.push_back(call.Input(i, "x", {-1, -1}));
      made.push_back(call.OutputLike(i, i));
    }
    call.pool().ForEach(num_inputs(), INFINITY,
                        [&](int64_t i) { MakeOrthogonal(given[i], made[i], precision_); });
  }

 private:
  const Precision precision_;
};
T2T_REGISTER_CPU("T2tOrthogonal", OrthogonalOp);

}  // namespace t2t
