// What the wrappers of the layers' kernels share: tensors of any rank as matrices, and lists.
#pragma once

#include "common/tf_support.h"
#include "layers/dropout.h"

namespace t2t {

using tf::shape_inference::InferenceContext;

// A shape function: output i is like input `inputs[i]`.
inline auto Like(std::vector<int> inputs) {
  return [=](InferenceContext* context) {
    for (size_t i = 0; i < inputs.size(); ++i) context->set_output(i, context->input(inputs[i]));
    return absl::OkStatus();
  };
}

// A shape function: each output is like the input of its number.
inline absl::Status LikeInputs(InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->input(i));
  return absl::OkStatus();
}

// How many graphs are running. While there are several, each keeps to its own thread.
inline std::atomic<int> side_by_side{0};

// One run of a layer's kernel. These run a hundred times in a decoding step, so a check that
// passes builds no message.
class LayerCall {
 public:
  explicit LayerCall(tf::OpKernelContext* context) : context_(context) {}

  tf::OpKernelContext* context() const { return context_; }
  const tf::Tensor& operator[](int input) const { return context_->input(input); }
  ThreadPool pool() const {
    if (side_by_side.load(std::memory_order_relaxed) > 1) return ThreadPool(1);
    return ThreadPool(context_->device()->tensorflow_cpu_worker_threads()->num_threads);
  }

  // All axes but the last are its rows.
  static Matrix View(const tf::Tensor& tensor) {
    if (tensor.dims() == 0) Refuse("A layer takes no scalar.");
    int64_t rows = 1;
    for (int axis = 0; axis + 1 < tensor.dims(); ++axis) rows *= tensor.dim_size(axis);
    const int64_t columns = tensor.dim_size(tensor.dims() - 1);
    if (columns > Call::kLargestDim) Refuse("A size of ", columns, " is above ", Call::kLargestDim);
    return Matrix::Of(tensor.data(), rows, columns, tensor.dtype() == tf::DT_BFLOAT16);
  }

  Matrix Input(int index) const { return View((*this)[index]); }

  // A size of -1 stands for any.
  const tf::Tensor& Shaped(int index, const char* name, absl::Span<const int64_t> sizes) const {
    const tf::Tensor& tensor = (*this)[index];
    bool fits = tensor.dims() == int(sizes.size());
    for (int i = 0; fits && i < tensor.dims(); ++i) {
      fits = sizes[i] < 0 || sizes[i] == tensor.dim_size(i);
    }
    if (!fits) {
      Refuse(name, " must have shape ", tf::PartialTensorShape(sizes).DebugString(), ", but has ",
             tensor.shape().DebugString(), ".");
    }
    return tensor;
  }

  Matrix Input(int index, const char* name, absl::Span<const int64_t> sizes) const {
    return View(Shaped(index, name, sizes));
  }

  Matrix Input(int index, const char* name, const tf::TensorShape& shape, int64_t last) const {
    return Input(index, name, WithLast(shape, last).dim_sizes());
  }

  Matrix InputLike(int index, const char* name, int other) const {
    return Input(index, name, (*this)[other].shape().dim_sizes());
  }

  Dropout SeededDropout(int seed, int dropped) const {
    if (dropped < 0 || dropped >= Dropout::kLevels) Refuse("dropped is out of range: ", dropped);
    if (!dropped) return {};
    return Dropout::Seeded((const int32_t*)Shaped(seed, "seed", {2}).data(), dropped);
  }

  // It takes over the memory of one of `reusing`, if nothing else needs that.
  tf::Tensor& Allocate(int index, const tf::TensorShape& shape,
                       absl::Span<const int> reusing = {}) const {
    tf::Tensor* tensor = nullptr;
    Check(context_->forward_input_or_allocate_output(reusing, index, shape, &tensor));
    return *tensor;
  }

  Matrix OutputLike(int index, int input, absl::Span<const int> reusing = {}) const {
    return View(Allocate(index, (*this)[input].shape(), reusing));
  }

  static tf::TensorShape WithLast(tf::TensorShape shape, int64_t size) {
    Check(shape.SetDimWithStatus(shape.dims() - 1, size));
    return shape;
  }

 private:
  tf::OpKernelContext* context_;
};

using LayerKernel = KernelOf<LayerCall>;

}  // namespace t2t
