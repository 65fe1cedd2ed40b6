// The wrappers of dense.h. An op takes several matrices, to apply them to one x.
#pragma once

#include <unordered_map>

#include "layers/dense.h"
#include "layers/layer_support.h"
#include "layers/norm.h"

namespace t2t {

// Packed copies are as large as a matrix or an activation, and each call needs one.
inline Workspace& PackingRoom() {
  thread_local Workspace room;
  return room;
}

// A shape function: each output is x with `width(context, i)` channels.
template <typename Width>
auto Widened(Width width) {
  return [=](InferenceContext* context) {
    for (int i = 0; i < context->num_outputs(); ++i) {
      tf::shape_inference::ShapeHandle shape;
      TF_RETURN_IF_ERROR(context->ReplaceDim(context->input(0), -1, width(context, i), &shape));
      context->set_output(i, shape);
    }
    return absl::OkStatus();
  };
}

// What all three ops know: x, then N matrices, then a bias for each or for none.
class DenseKernel : public LayerKernel {
 public:
  explicit DenseKernel(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        count_(Attribute<int>(context, "N")),
        biases_(Attribute<int>(context, "M")),
        relu_(Attribute<bool>(context, "relu")) {}

 protected:
  Matrix Bias(const LayerCall& call, int i, int64_t width) const {
    if (biases_ && biases_ != count_) Refuse("Give a bias for every matrix, or for none.");
    return biases_ ? call.Input(1 + count_ + i, "bias", {width}) : Matrix{};
  }

  // The columns of a matrix that x is multiplied by. They are the rows of a transposed one.
  static Factor Columns(const LayerCall& call, int i, bool transposed) {
    const int64_t depth = call.Input(0).columns;
    return transposed ? RowsOf(call.Input(1 + i, "kernel", {-1, depth}))
                      : ColumnsOf(call.Input(1 + i, "kernel", {depth, -1}));
  }

  static Matrix Output(const LayerCall& call, int i, int64_t width) {
    return call.View(call.Allocate(i, call.WithLast(call[0].shape(), width)));
  }

  const int count_, biases_;
  const bool relu_;
};

#define T2T_DENSE_ATTRIBUTES \
  Attr("T: {float, bfloat16}").Attr("N: int >= 1").Attr("M: int >= 0").Attr("relu: bool = false")

REGISTER_OP("T2tDense")
    .T2T_DENSE_ATTRIBUTES.Attr("transposed: bool = false")
    .Attr("dropped: int = 0")
    .Attr("fixed_point: bool = false")
    .Input("x: T")
    .Input("kernels: N * float")
    .Input("biases: M * float")
    .Input("seed: int32")
    .Output("y: N * T")
    .SetShapeFn(Widened([](InferenceContext* context, int i) {
      bool transposed = false;
      context->GetAttr("transposed", &transposed).IgnoreError();
      const auto kernel = context->input(1 + i);
      return context->Rank(kernel) == 2 ? context->Dim(kernel, !transposed) : context->UnknownDim();
    }));

class DenseOp : public DenseKernel {
 public:
  explicit DenseOp(tf::OpKernelConstruction* context)
      : DenseKernel(context),
        transposed_(Attribute<bool>(context, "transposed")),
        dropped_(Attribute<int>(context, "dropped")),
        fixed_point_(Attribute<bool>(context, "fixed_point")) {}

 protected:
  Precision PrecisionFor(const Matrix& x) const {
    return fixed_point_ && !x.is_half ? Precision::kInt16 : PrecisionOf(x);
  }

  void Run(LayerCall& call) const override {
    if (dropped_ && (!relu_ || count_ > 1)) Refuse("Dropout needs relu, and one matrix.");
    const Matrix x = call.Input(0);
    const Dropout dropout = call.SeededDropout(1 + count_ + biases_, dropped_);
    for (int i = 0; i < count_; ++i) {
      const Factor kernel = Columns(call, i, transposed_);
      const int64_t width = kernel.count();
      const Packed packed = Pack(kernel, PrecisionFor(x), PackingRoom(), call.pool());
      Dense(x, nullptr, {packed.precision, width, x.columns, packed.data},
            {Bias(call, i, width), relu_, dropout}, Output(call, i, width), call.pool());
    }
  }

  const bool transposed_;
  const int dropped_;
  const bool fixed_point_;
};
T2T_REGISTER_CPU("T2tDense", DenseOp);

// It needs the outputs only with relu. For `frozen` weights, it leaves their gradients empty.
REGISTER_OP("T2tDenseGrad")
    .T2T_DENSE_ATTRIBUTES.Attr("transposed: bool")
    .Attr("dropped: int")
    .Attr("frozen: bool = false")
    .Attr("fixed_point: bool = false")
    .Input("x: T")
    .Input("kernels: N * float")
    .Input("biases: M * float")
    .Input("y: N * T")
    .Input("dy: N * T")
    .Output("dx: T")
    .Output("d_kernels: N * float")
    .Output("d_biases: M * float")
    .SetShapeFn([](InferenceContext* context) {
      bool frozen = false;
      context->GetAttr("frozen", &frozen).IgnoreError();
      for (int i = 0; i < context->num_outputs(); ++i) {
        context->set_output(i, i && frozen ? context->Vector(0) : context->input(i));
      }
      return absl::OkStatus();
    });

class DenseGradOp : public DenseOp {
 public:
  explicit DenseGradOp(tf::OpKernelConstruction* context)
      : DenseOp(context), frozen_(Attribute<bool>(context, "frozen")) {}

  void Run(LayerCall& call) const override {
    const Matrix x = call.Input(0), dx = call.OutputLike(0, 0);
    const ThreadPool pool = call.pool();
    for (int i = 1; frozen_ && i < num_outputs(); ++i) call.Allocate(i, {0});
    for (int i = 0; i < count_; ++i) {
      const Factor kernel = Columns(call, i, transposed_);
      const int y_index = 1 + count_ + biases_ + i, dy_index = y_index + count_;
      Matrix dy = call.Input(dy_index, "dy", call[0].shape(), kernel.count());
      tf::Tensor inner;
      if (relu_ || (biases_ && !frozen_)) {
        const Matrix y = relu_ ? call.InputLike(y_index, "y", dy_index) : dy;
        if (relu_) {
          Check(call.context()->forward_input_or_allocate_temp({dy_index}, call[dy_index].dtype(),
                                                               call[dy_index].shape(), &inner));
        }
        const bool has_bias = Bias(call, i, kernel.count()).rows && !frozen_;
        const Matrix d_bias = has_bias ? call.OutputLike(1 + count_ + i, 1 + count_ + i) : Matrix{};
        const Matrix upstream = std::exchange(dy, relu_ ? call.View(inner) : dy);
        DenseFinishGradient(y, upstream, {d_bias, relu_, {0, dropped_}}, dy, pool);
      }
      const Precision precision = PrecisionFor(x);
      Product(RowsOf(dy), {kernel.matrix, transposed_}, precision, dx, i > 0, pool, PackingRoom());
      if (frozen_) continue;
      Product(ColumnsOf(transposed_ ? dy : x), ColumnsOf(transposed_ ? x : dy), precision,
              call.OutputLike(1 + i, 1 + i), false, pool, PackingRoom());
    }
  }

 private:
  const bool frozen_;
};
T2T_REGISTER_CPU("T2tDenseGrad", DenseGradOp);

#define T2T_PRECISION "precision: {'float32', 'bfloat16', 'int8'}"

inline Precision PrecisionNamed(const std::string& name) {
  return name == "int8" ? Precision::kInt8 : Precision(name == "bfloat16");
}

// The layout suits this build alone, so what it gives is never saved.
REGISTER_OP("T2tPack")
    .Attr(T2T_PRECISION)
    .Attr("transposed: bool")
    .Attr("outliers: int = 0")
    .Input("kernel: float")
    .Output("packed: int32")
    .SetShapeFn(Shapes({}, {"P"}));

class PackOp : public LayerKernel {
 public:
  explicit PackOp(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        precision_(PrecisionNamed(Attribute<std::string>(context, "precision"))),
        transposed_(Attribute<bool>(context, "transposed")),
        outliers_(Attribute<int>(context, "outliers")) {}

  void Run(LayerCall& call) const override {
    const Factor kernel{call.Input(0, "kernel", {-1, -1}), !transposed_};
    Weights weights(precision_, kernel.count(), kernel.depth(), nullptr, transposed_, outliers_);
    weights.data = (uint32_t*)call.Allocate(0, {weights.whole_size()}).data();
    weights.Fill(kernel, call.pool());
  }

 private:
  const Precision precision_;
  const bool transposed_;
  const int outliers_;
};
T2T_REGISTER_CPU("T2tPack", PackOp);

// It may also take the scale and any bias of a norm for x, and a residual to add to its one result.
// Rows of x that repeat the one before, as an encoder's padding does, are multiplied once.
REGISTER_OP("T2tPackedDense")
    .T2T_DENSE_ATTRIBUTES.Attr(T2T_PRECISION)
    .Attr("depth: int >= 0")
    .Attr("transposed: bool = false")
    .Attr("widths: list(int)")
    .Attr("dtype: {float, bfloat16}")
    .Attr("S: int >= 0")
    .Attr("R: int >= 0")
    .Attr("epsilon: float = 0")
    .Attr("outliers: int = 0")
    .Input("x: T")
    .Input("packed: N * int32")
    .Input("biases: M * float")
    .Input("norm: S * float")
    .Input("residual: R * float")
    .Output("y: N * dtype")
    .SetShapeFn(Widened([](InferenceContext* context, size_t i) {
      std::vector<int> widths;
      context->GetAttr("widths", &widths).IgnoreError();
      return i < widths.size() && widths[i] >= 0 ? context->MakeDim(widths[i])
                                                 : context->UnknownDim();
    }));

// A search meets its matrices in the same order at every step, and for a few rows it does little
// but wait for them. So while this thread runs other ops, the helpers fetch the matrix that came
// after this one last time.
inline void FetchSuccessor(const Weights& weights) {
  struct Memory {
    const void* start;
    int64_t bytes;
  };
  thread_local std::unordered_map<const void*, Memory> successors;
  thread_local const void* last = nullptr;
  if (successors.size() > 4096) successors.clear();
  successors[std::exchange(last, weights.data)] = {weights.data, 4 * weights.whole_size()};
  const Memory next = successors[last];
  ThreadPool::FetchMeanwhile(next.start, next.bytes);
}

class PackedDenseOp : public DenseKernel {
 public:
  explicit PackedDenseOp(tf::OpKernelConstruction* context)
      : DenseKernel(context),
        precision_(PrecisionNamed(Attribute<std::string>(context, "precision"))),
        transposed_(Attribute<bool>(context, "transposed")),
        depth_(Attribute<int>(context, "depth")),
        outliers_(Attribute<int>(context, "outliers")),
        norms_(Attribute<int>(context, "S")),
        residuals_(Attribute<int>(context, "R")),
        epsilon_(Attribute<float>(context, "epsilon")),
        widths_(Attribute<std::vector<int>>(context, "widths")) {}

  void Run(LayerCall& call) const override {
    if (int(widths_.size()) != count_) Refuse("Give a width for every matrix.");
    if ((transposed_ || outliers_) && count_ > 1) {
      Refuse("A matrix that is transposed, or has outliers, must be the only one.");
    }
    const Matrix whole = call.Input(0);
    if (whole.columns != depth_) {
      Refuse("x must have ", depth_, " channels, but has ", whole.columns, ".");
    }
    if (norms_ > 2 || residuals_ > (count_ == 1))
      Refuse("A product has one norm and one residual.");
    const std::vector<int64_t> starts = StartsOfRuns(whole);
    const Weights first = WeightsOf(call, 0);
    thread_local Workspace room;
    const Matrix aside = room.Take(starts.size() - 1, first.aside());
    const QuantizedRows x = LeftSide(call, starts, first, aside);
    for (int i = 0; i < count_; ++i) {
      const Matrix y = Output(call, i, widths_[i]);
      const Weights weights = WeightsOf(call, i);
      const Matrix residual =
          residuals_ ? call.Input(num_inputs() - 1, "residual", call[0].shape(), y.columns)
                     : Matrix{};
      const DenseFinish finish{Bias(call, i, y.columns), relu_, {}, residual, starts.data(), aside};
      Dense(x.words, x.scales, weights, finish, y, call.pool());
      if (y.rows <= 4 * kTileRows) FetchSuccessor(weights);
    }
  }

 private:
  // The first row of each run, after any norm, and in int8 rounded.
  QuantizedRows LeftSide(const LayerCall& call, const std::vector<int64_t>& starts,
                         const Weights& weights, const Matrix aside) const {
    const auto of_norm = [&](int i) {
      return i < norms_ ? call.Input(1 + count_ + biases_ + i, "norm", {depth_}) : Matrix{};
    };
    const Norm norm{of_norm(0), of_norm(1), epsilon_};
    const Matrix whole = call.Input(0);
    const auto normed = [&](int64_t r, char* to) {
      const Row row = whole[starts[r]], out{to, depth_, false};
      return row.is_half ? norm.Forward(row, out) : norm.Forward({row.data, depth_, false}, out);
    };
    Matrix x = whole.Rows(0, starts.size() - 1);
    if (weights.is_int8()) {
      return QuantizeRows(x, PackingRoom(), call.pool(), [&](int64_t r) {
        if (!norms_ && !aside.columns) return whole[starts[r]];
        thread_local Workspace room;
        const Row own{room.Take(1, depth_).data, depth_, false};
        const Row row = norms_ ? normed(r, own.data) : whole[starts[r]];
        return aside.columns ? weights.Split(row, own, aside.floats(r)) : row;
      });
    }
    if (norms_ || x.rows < whole.rows) {
      x = PackingRoom().Take(x.rows, depth_);
      x.is_half = whole.is_half && !norms_;
      call.pool().ForEachRow(x, [&](int64_t r, int64_t) {
        if (norms_) return void(normed(r, x[r].data));
        std::copy_n(whole[starts[r]].data, whole.stride, x[r].data);
      });
    }
    return {x, nullptr};
  }

  Weights WeightsOf(const LayerCall& call, int i) const {
    Weights weights(precision_, widths_[i], depth_, nullptr, transposed_, outliers_);
    weights.data = (uint32_t*)call.Shaped(1 + i, "packed", {weights.whole_size()}).data();
    return weights;
  }

  const Precision precision_;
  const bool transposed_;
  const int depth_, outliers_, norms_, residuals_;
  const float epsilon_;
  const std::vector<int> widths_;
};
T2T_REGISTER_CPU("T2tPackedDense", PackedDenseOp);

}  // namespace t2t
