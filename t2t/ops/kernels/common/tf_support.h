// What the TensorFlow wrappers share: shapes as letters, memory, threads and the stream.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "common/common.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"
#ifdef T2T_CUDA
#include "xla/stream_executor/stream.h"
#endif

namespace t2t {

namespace tf = tensorflow;

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw status;
}

// A shape function from letters, as in Shapes({"BTC", "B"}, {"BT"}). It refuses nothing: kernels
// do that, so that a mistake gets the same message whether or not shapes were known in advance.
inline auto Shapes(std::vector<std::string> inputs, std::vector<std::string> outputs) {
  return [=](tf::shape_inference::InferenceContext* context) {
    for (size_t o = 0; o < outputs.size(); ++o) {
      std::vector<tf::shape_inference::DimensionHandle> dims;
      for (char letter : outputs[o]) {
        dims.push_back(context->UnknownDim());
        for (size_t i = 0; i < inputs.size(); ++i) {
          const size_t axis = inputs[i].find(letter);
          const auto shape = context->input(i);
          if (axis != std::string::npos && context->Rank(shape) == int(inputs[i].size()) &&
              !context->ValueKnown(dims.back())) {
            dims.back() = context->Dim(shape, axis);
          }
        }
      }
      context->set_output(o, context->MakeShape(dims));
    }
    return absl::OkStatus();
  };
}

// One run of a kernel. A letter stands for the same size in all its inputs and outputs.
class Call {
 public:
  static constexpr int64_t kLargestDim = 1 << 27;

  explicit Call(tf::OpKernelContext* context) : context_(context) {}

  int Rank(int input) const { return context_->input(input).dims(); }
  int operator[](char letter) const { return sizes_.at(letter).first; }

  // Fixes the size of a letter. `origin` says where it comes from, for messages.
  void Bind(char letter, int64_t size, const std::string& origin) {
    if (size > kLargestDim) Refuse(origin, " has a size of ", size, ", above ", kLargestDim, ".");
    const auto& [known, source] = sizes_.try_emplace(letter, size, origin).first->second;
    if (known != size) {
      Refuse(letter == 'B' ? "Batch sizes" : "Sizes", " differ: ", known, " in ", source, ", but ",
             size, " in ", origin, ".");
    }
  }

  template <typename T>
  const T* Input(int index, const char* name, const std::string& letters) {
    const tf::Tensor& tensor = context_->input(index);
    if (tensor.dims() != int(letters.size())) {
      Refuse(name, " must have rank ", letters.size(), ", but has shape ",
             tensor.shape().DebugString(), ".");
    }
    for (int axis = 0; axis < tensor.dims(); ++axis) {
      Bind(letters[axis], tensor.dim_size(axis), "axis " + std::to_string(axis) + " of " + name);
    }
    return static_cast<const T*>(tensor.data());
  }

  // One length for each sequence, up to the size of `letter`.
  std::vector<int> Lengths(int index, const char* name, char letter) {
    const int64_t* lengths = Input<int64_t>(index, name, "B");
    return CheckedLengths(name, lengths, (*this)['B'], (*this)[letter]);
  }

  void RequireNotEmpty(char letter) const {
    if ((*this)[letter] == 0) Refuse("The size of ", sizes_.at(letter).second, " must not be 0.");
  }

  // With `reusing`, the output takes over that input's memory if nothing else needs it.
  template <typename T>
  T* Output(int index, const std::string& letters, int reusing = -1) {
    tf::TensorShape shape;
    for (char letter : letters) Check(shape.AddDimWithStatus((*this)[letter]));
    tf::Tensor* tensor = nullptr;
    Check(reusing < 0
              ? context_->allocate_output(index, shape, &tensor)
              : context_->forward_input_or_allocate_output({reusing}, index, shape, &tensor));
    return static_cast<T*>(tensor->data());
  }

  // Memory on the kernel's device, from TensorFlow's allocator, until the call ends.
  template <typename T>
  T* Scratch(int64_t count) {
    tf::Tensor& tensor = scratch_.emplace_back();
    Check(context_->allocate_temp(tf::DT_INT8, {count * int64_t{sizeof(T)}}, &tensor));
    return static_cast<T*>(tensor.data());
  }

  // How many threads to use on `items`, where all of them together take about `cycles`.
  int Workers(int items, double cycles) const {
    const int most = context_->device()->tensorflow_cpu_worker_threads()->num_threads;
    return std::min({items, most, 1 + int(std::min(cycles / 1e5, 1e6))});
  }

  // Calls work(worker) for each, on the intra-op pool.
  void OnWorkers(int workers, const std::function<void(int)>& work) const {
    std::exception_ptr failure;
    std::mutex mutex;
    auto* pool = context_->device()->tensorflow_cpu_worker_threads()->workers;
    pool->TransformRangeConcurrently(1, workers, [&](int64_t begin, int64_t end) {
      try {
        for (int64_t worker = begin; worker < end; ++worker) work(worker);
      } catch (...) {
        std::lock_guard<std::mutex> lock(mutex);
        failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }

  // Calls work(sequence, scratch) for each sequence, with `cells` of scratch for each thread.
  template <typename T = char, typename Work>
  void ForEachSequence(double cycles_each, int64_t cells, Work work) {
    const int batch = (*this)['B'], workers = Workers(batch, cycles_each * batch);
    T* scratch = Scratch<T>(workers * cells);
    std::atomic<int> next{0};
    OnWorkers(workers, [&](int worker) {
      for (int b = next++; b < batch; b = next++) work(b, scratch + worker * cells);
    });
  }

#if defined(T2T_CUDA_STAND_IN)
  Stream stream() const { return nullptr; }
#elif defined(T2T_CUDA)
  Stream stream() const {
    return context_->op_device_context()->stream()->platform_specific_handle().stream;
  }
#endif

  // Where a kernel for that device can read what the host has prepared.
  template <bool kOnGpu, typename T>
  const T* Place(const std::vector<T>& values) {
#ifdef T2T_CUDA
    if (kOnGpu && !values.empty()) {
      T* copy = Scratch<T>(values.size());
      CopyToDevice(copy, values.data(), values.size() * sizeof(T), stream());
      return copy;
    }
#endif
    return values.data();
  }

 private:
  tf::OpKernelContext* context_;
  std::map<char, std::pair<int, std::string>> sizes_;
  std::vector<tf::Tensor> scratch_;
};

// Turns what kernels throw into TensorFlow's errors.
template <typename Call>
class KernelOf : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) final {
    try {
      Call call(context);
      Run(call);
    } catch (const std::invalid_argument& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    } catch (const std::bad_alloc&) {
      context->SetStatus(absl::ResourceExhaustedError("Out of memory."));
    } catch (const std::exception& error) {
      context->SetStatus(absl::InternalError(error.what()));
    } catch (const absl::Status& status) {
      context->SetStatus(status);
    }
  }

 protected:
  virtual void Run(Call& call) const = 0;

  template <typename T>
  static T Attribute(tf::OpKernelConstruction* context, const char* name) {
    T value{};
    if (auto status = context->GetAttr(name, &value); !status.ok()) context->SetStatus(status);
    return value;
  }
};

using Kernel = KernelOf<Call>;

}  // namespace t2t

#define T2T_REGISTER_CPU(name, Class) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(::tensorflow::DEVICE_CPU), Class)

// Registers Class<false> for the CPU and Class<true> for the GPU. `host` lists the arguments that
// stay in host memory, where they can be checked without waiting for the GPU.
#if defined(T2T_CUDA_STAND_IN)
#define T2T_REGISTER_BOTH(name, Class, host) T2T_REGISTER_CPU(name, Class<true>)
#elif defined(T2T_CUDA)
#define T2T_REGISTER_BOTH(name, Class, host) \
  T2T_REGISTER_CPU(name, Class<false>);      \
  REGISTER_KERNEL_BUILDER(Name(name).Device(::tensorflow::DEVICE_GPU) host, Class<true>)
#else
#define T2T_REGISTER_BOTH(name, Class, host) T2T_REGISTER_CPU(name, Class<false>)
#endif
