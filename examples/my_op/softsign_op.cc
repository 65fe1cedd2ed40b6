// y = x / (1 + |x|), as a TensorFlow op.
#include <cmath>

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf = tensorflow;

// Gives the slope beside the value, so that the gradient is one product.
REGISTER_OP("MySoftsign")
    .Input("x: float")
    .Output("y: float")
    .Output("slope: float")
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      context->set_output(0, context->input(0));
      context->set_output(1, context->input(0));
      return absl::OkStatus();
    });

class MySoftsignOp : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& x = context->input(0);
    tf::Tensor *y, *slope;
    OP_REQUIRES_OK(context, context->allocate_output(0, x.shape(), &y));
    OP_REQUIRES_OK(context, context->allocate_output(1, x.shape(), &slope));
    for (int64_t i = 0; i < x.NumElements(); ++i) {
      const float value = x.flat<float>()(i), scale = 1 / (1 + std::fabs(value));
      y->flat<float>()(i) = value * scale;
      slope->flat<float>()(i) = scale * scale;
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("MySoftsign").Device(tf::DEVICE_CPU), MySoftsignOp);
