// The wrappers of attention.h, and the cache of keys and values that decoding writes in place.
#pragma once

#include "layers/attention.h"
#include "layers/dense.h"
#include "layers/layer_support.h"

namespace t2t {

// q is [batch, queries, heads * head]. `first` and `end` broadcast to [batch, queries]. A scale of
// 0 stands for 1 / sqrt(head). Each op's last inputs are a bias by distance, or none.
#define T2T_ATTENTION_INPUTS    \
  Attr("T: {float, bfloat16}")  \
      .Attr("head: int >= 1")   \
      .Attr("dropped: int = 0") \
      .Attr("scale: float = 0") \
      .Attr("B: int >= 0")      \
      .Input("q: T")            \
      .Input("k: T")            \
      .Input("v: T")            \
      .Input("first: int32")    \
      .Input("end: int32")

class AttentionOp : public LayerKernel {
 public:
  explicit AttentionOp(tf::OpKernelConstruction* context)
      : LayerKernel(context),
        head_(Attribute<int>(context, "head")),
        dropped_(Attribute<int>(context, "dropped")),
        biases_(Attribute<int>(context, "B")),
        scale_(Attribute<float>(context, "scale")) {}

 protected:
  void Run(LayerCall& call) const override {
    std::vector<Span> spans;
    const Attention attention = OverSequences(call, spans);
    attention.Forward(call.OutputLike(0, 0), call.pool());
  }

  // For k and v of [batch, keys, kv_heads * head]. q may have several rows for each of theirs.
  Attention OverSequences(const LayerCall& call, std::vector<Span>& spans) const {
    const tf::Tensor& k = call.Shaped(1, "k", {-1, -1, -1});
    return Checked(call, k.dim_size(0), k.dim_size(1), spans);
  }

  Attention Checked(const LayerCall& call, int64_t batch, int64_t keys,
                    std::vector<Span>& spans) const {
    const Matrix q = call.Input(0, "q", {-1, -1, -1}), k = call.Input(1);
    const int64_t rows = call[0].dim_size(0);
    if (batch ? rows % batch : rows) Refuse("q has ", rows, " rows, for ", batch, " of keys.");
    if (!q.columns || !k.columns || k.columns % head_ || q.columns % k.columns) {
      Refuse("Heads of ", head_, " do not fit widths of ", q.columns, " and ", k.columns, ".");
    }
    if (keys > Call::kLargestDim) Refuse("There are more than ", Call::kLargestDim, " keys.");
    const int64_t queries = batch ? q.rows / batch : 0;
    spans.resize(q.rows);
    for (const int side : {0, 1}) {
      const tf::Tensor& given = call.Shaped(3 + side, side ? "end" : "first", {-1, -1});
      const int64_t down = given.dim_size(0), across = given.dim_size(1);
      if ((down != 1 && down != batch) || (across != 1 && across != queries)) {
        Refuse("Spans of shape ", given.shape().DebugString(), " do not fit ", batch, " rows of ",
               queries, " queries.");
      }
      const int32_t* const values = (const int32_t*)given.data();
      for (int64_t b = 0; b < batch; ++b) {
        for (int64_t t = 0; t < queries; ++t) {
          const int32_t value = values[(down > 1) * b * across + (across > 1) * t];
          Span& span = spans[b * queries + t];
          (side ? span.end : span.first) = std::clamp<int64_t>(value, 0, keys);
        }
      }
    }
    const Matrix v = call.InputLike(2, "v", 1);
    const Matrix bias =
        biases_ ? call.Input(num_inputs() - 1, "bias", {q.columns / head_, -1}) : Matrix{};
    if (biases_ > 1 || (biases_ && bias.columns % 2 == 0)) Refuse("Give one bias, of odd width.");
    const Dropout dropout = call.SeededDropout(5, dropped_);
    const float scale = scale_ ? scale_ : 1 / std::sqrt(float(head_));
    return {q, k, v, batch, queries, keys, head_, spans.data(), dropout, scale, bias};
  }

  const int head_, dropped_, biases_;
  const float scale_;
};

REGISTER_OP("T2tAttention")
    .T2T_ATTENTION_INPUTS.Input("seed: int32")
    .Input("bias: B * float")
    .Output("out: T")
    .SetShapeFn(Like({0}));
T2T_REGISTER_CPU("T2tAttention", AttentionOp);

REGISTER_OP("T2tAttentionGrad")
    .T2T_ATTENTION_INPUTS.Input("seed: int32")
    .Input("d_out: T")
    .Input("bias: B * float")
    .Output("dq: T")
    .Output("dk: T")
    .Output("dv: T")
    .Output("d_bias: B * float")
    .SetShapeFn([](InferenceContext* context) {
      for (int i = 0; i < context->num_outputs(); ++i) {
        context->set_output(i, context->input(i < 3 ? i : i + 4));
      }
      return absl::OkStatus();
    });

class AttentionGradOp : public AttentionOp {
 public:
  using AttentionOp::AttentionOp;

  void Run(LayerCall& call) const override {
    std::vector<Span> spans;
    const Attention attention = OverSequences(call, spans);
    const int64_t heads = attention.bias.rows, width = attention.bias.columns;
    std::vector<float> sums(attention.batch * heads * width);
    attention.Backward(call.InputLike(6, "d_out", 0), call.OutputLike(0, 0), call.OutputLike(1, 1),
                       call.OutputLike(2, 2),
                       Matrix::Of(sums.data(), attention.batch * heads, width), call.pool());
    if (biases_) {
      AddRows(Matrix::Of(sums.data(), attention.batch, heads * width),
              Matrix::Of(call.OutputLike(3, 7).data, 1, heads * width)[0]);
    }
  }
};
T2T_REGISTER_CPU("T2tAttentionGrad", AttentionGradOp);

// Checks `entries`, of [batch, keys], against a store's size.
inline void CheckEntries(const tf::Tensor& entries, int64_t size) {
  uint32_t largest = 0;
  const uint32_t* const values = (const uint32_t*)entries.data();
  const int64_t count = entries.NumElements();
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, values[i]);
  if (count && largest >= size) Refuse("The cache has no entry ", int32_t(largest), ".");
}

// With `entries`, k and v are the stores of a cache: [entries, kv_heads * head].
REGISTER_OP("T2tAttentionStep")
    .T2T_ATTENTION_INPUTS.Attr("N: int >= 0")
    .Input("entries: N * int32")
    .Input("bias: B * float")
    .Output("out: T")
    .SetShapeFn(Like({0}));

class AttentionStepOp : public AttentionOp {
 public:
  explicit AttentionStepOp(tf::OpKernelConstruction* context) : AttentionOp(context) {
    if (Attribute<int>(context, "dropped")) {
      context->SetStatus(absl::InvalidArgumentError("A step has no dropout."));
    }
  }

  void Run(LayerCall& call) const override {
    std::vector<Span> spans;
    if (num_inputs() - biases_ == 5) {
      const Attention attention = OverSequences(call, spans);
      return attention.Step(nullptr, call.OutputLike(0, 0), call.pool());
    }
    const tf::Tensor& entries = call.Shaped(5, "entries", {-1, -1});
    CheckEntries(entries, call.Input(1, "k", {-1, -1}).rows);
    Attention attention = Checked(call, entries.dim_size(0), entries.dim_size(1), spans);
    const int32_t* const rows = (const int32_t*)entries.data();
    if (attention.queries <= kFewQueries) {
      return attention.Step(rows, call.OutputLike(0, 0), call.pool());
    }
    // For a prompt it pays to gather and pack the keys.
    Workspace rooms[2], *room = rooms;
    for (Matrix* const store : {&attention.k, &attention.v}) {
      char* const data = (room++)->Take(entries.NumElements(), store->columns).data;
      const Matrix all = Matrix::Of(data, entries.NumElements(), store->columns, store->is_half);
      for (int64_t r = 0; r < all.rows; ++r) {
        std::copy_n((*store)[rows[r]].data, all.stride, all[r].data);
      }
      *store = all;
    }
    attention.Forward(call.OutputLike(0, 0), call.pool());
  }

 private:
  static constexpr int kFewQueries = 4;
};
T2T_REGISTER_CPU("T2tAttentionStep", AttentionStepOp);

// Writes k and v, of [batch, time, width], to entries that no row has any more. A store is written
// in place if nothing else holds it, and grows when it has too few. With `in_place` the caller
// promises that no other holder will use it, so that it is never copied in vain.
REGISTER_OP("T2tCacheAppend")
    .Attr("T: {float, bfloat16}")
    .Attr("in_place: bool = false")
    .Input("keys: T")
    .Input("values: T")
    .Input("entries: int32")
    .Input("k: T")
    .Input("v: T")
    .Output("new_keys: T")
    .Output("new_values: T")
    .Output("new_entries: int32")
    .SetShapeFn(Shapes({"-W", "-W", "B-"}, {"EW", "EW", "BT"}));

class CacheAppendOp : public LayerKernel {
 public:
  explicit CacheAppendOp(tf::OpKernelConstruction* context)
      : LayerKernel(context), in_place_(Attribute<bool>(context, "in_place")) {}

  void Run(LayerCall& call) const override {
    const Matrix before = call.Input(0, "keys", {-1, -1});
    const Matrix entries = call.Input(2, "entries", {-1, -1});
    const Matrix added[] = {call.Input(3, "k", {entries.rows, -1, before.columns}),
                            call.InputLike(4, "v", 3)};
    const Matrix stores[] = {before, call.InputLike(1, "values", 0)};
    CheckEntries(call[2], before.rows);
    const std::vector<int32_t> places = Unused(entries, before.rows, added[0].rows);
    const bool grows = !places.empty() && places.back() >= before.rows;
    const int64_t size = grows ? (places.back() + int64_t{1}) * 3 / 2 + entries.rows : before.rows;
    const auto store = [&](int i) {
      if (grows || !in_place_) return call.View(call.Allocate(i, {size, before.columns}, {i}));
      call.context()->set_output(i, call[i]);
      return stores[i];
    };
    const Matrix outs[] = {store(0), store(1)};
    const bool moves = outs[0].data != stores[0].data || outs[1].data != stores[1].data;
    call.pool().ForEach(2, 0.25 * (moves ? size : added[0].rows) * before.stride, [&](int64_t i) {
      const Matrix& out = outs[i];
      if (out.data != stores[i].data) {
        char* const end = std::copy_n(stores[i].data, before.rows * out.stride, out.data);
        std::fill_n(end, (size - before.rows) * out.stride, 0);
      }
      for (int64_t r = 0; r < added[i].rows; ++r) {
        std::copy_n(added[i][r].data, out.stride, out[places[r]].data);
      }
    });
    const int64_t time = call[3].dim_size(1);
    int32_t* to = (int32_t*)call.Allocate(2, {entries.rows, entries.columns + time}).data();
    for (int64_t b = 0; b < entries.rows; ++b) {
      to = std::copy_n((const int32_t*)entries[b].data, entries.columns, to);
      to = std::copy_n(places.data() + b * time, time, to);
    }
  }

 private:
  // The lowest `count` that are not among `entries`. They may lie past the store's size.
  static std::vector<int32_t> Unused(const Matrix& entries, int64_t size, int64_t count) {
    if (size + count > kMostCells) Refuse("A cache holds at most ", kMostCells, " entries.");
    std::vector<uint8_t> is_used(size + count);
    const int32_t* const used = (const int32_t*)entries.data;
    std::for_each_n(used, entries.rows * entries.columns,
                    [marks = is_used.data()](int32_t entry) { marks[entry] = 1; });
    std::vector<int32_t> places(count);
    for (int64_t entry = 0, found = 0; found < count; ++entry) {
      places[found] = entry;
      found += !is_used[entry];
    }
    return places;
  }

  const bool in_place_;
};
T2T_REGISTER_CPU("T2tCacheAppend", CacheAppendOp);

}  // namespace t2t
