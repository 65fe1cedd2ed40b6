#include "common/tf_support.h"
#include "edit_distance/edit_distance_cpu.h"

namespace t2t {

REGISTER_OP("T2tEditDistance")
    .Input("a: int64")
    .Input("a_lengths: int64")
    .Input("b: int64")
    .Input("b_lengths: int64")
    .Output("distances: int32")
    .SetShapeFn(Shapes({"BM", "B", "BN", "B"}, {"B"}));

template <bool kOnGpu>
class EditDistanceOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const int64_t *a = call.Input<int64_t>(0, "a", "BM"), *b = call.Input<int64_t>(2, "b", "BN");
    const std::vector<int> rows = call.Lengths(1, "a_lengths", 'M');
    const std::vector<int> columns = call.Lengths(3, "b_lengths", 'N');
    const int64_t batch = call['B'], m = call['M'], n = call['N'];
    int32_t* distances = call.Output<int32_t>(0, "B");
#ifdef T2T_CUDA
    if (kOnGpu) {
      const PairBatch pairs{
          call['B'], call['M'], call['N'], a, b, call.Place<true>(rows), call.Place<true>(columns)};
      return EditDistanceOnCuda(pairs, call.Scratch<Carry>(batch * m), distances, call.stream());
    }
#endif
    std::atomic<int64_t> next{0};
    call.OnWorkers(call.Workers(batch, batch * m * (n / 10.0 + 10)), [&](int) {
      EditDistance distance;
      for (int64_t i = next++; i < batch; i = next++) {
        distances[i] = distance(a + i * m, rows[i], b + i * n, columns[i]);
      }
    });
  }
};

T2T_REGISTER_BOTH("T2tEditDistance", EditDistanceOp,
                  .HostMemory("a_lengths").HostMemory("b_lengths"));

// Inputs 0 to 2 of the two ops below: a row of the table, and the reference that it runs along.
struct RowInputs {
  const int32_t* rows;
  const int64_t* b;
  std::vector<int> columns;
  int64_t size;

  explicit RowInputs(Call& call)
      : rows(call.Input<int32_t>(0, "row", "BR")),
        b(call.Input<int64_t>(1, "b", "BN")),
        columns(call.Lengths(2, "b_lengths", 'N')),
        size(call['N']) {
    call.Bind('R', size + 1, "b with one more column");
  }
  const int32_t* Row(int64_t i) const { return rows + i * (size + 1); }
};

// Moves a row down by the symbols of a. With keep_all, "rows" holds the row before each symbol.
REGISTER_OP("T2tEditDistanceRows")
    .Input("row: int32")
    .Input("b: int64")
    .Input("b_lengths: int64")
    .Input("a: int64")
    .Input("a_lengths: int64")
    .Attr("keep_all: bool")
    .Output("last: int32")
    .Output("rows: int32")
    .SetShapeFn(Shapes({"BR", "BN", "B", "BM", "B"}, {"BR", "BKR"}));

class EditDistanceRowsOp : public Kernel {
 public:
  explicit EditDistanceRowsOp(tf::OpKernelConstruction* context)
      : Kernel(context), keep_all_(Attribute<bool>(context, "keep_all")) {}

  void Run(Call& call) const override {
    const RowInputs in(call);
    const int64_t* a = call.Input<int64_t>(3, "a", "BM");
    const std::vector<int> lengths = call.Lengths(4, "a_lengths", 'M');
    const int64_t m = call['M'], kept = keep_all_ ? m : 0, width = call['R'];
    CheckCells(0, kept, width);
    call.Bind('K', kept, "a");
    int32_t *last = call.Output<int32_t>(0, "BR"), *all = call.Output<int32_t>(1, "BKR");
    call.ForEachSequence(3.0 * m * width, 0, [&](int64_t i, char*) {
      int32_t *row = last + i * width, *own = all + i * kept * width;
      std::fill_n(own, kept * width, 0);
      std::fill(std::copy_n(in.Row(i), in.columns[i] + 1, row), row + width, 0);
      for (int t = 0; t < lengths[i]; ++t) {
        if (keep_all_) std::copy_n(row, width, own + t * width);
        NextRow(row, a[i * m + t], in.b + i * in.size, in.columns[i], row);
      }
    });
  }

 private:
  bool keep_all_;
};

T2T_REGISTER_CPU("T2tEditDistanceRows", EditDistanceRowsOp);

// For each candidate, the next row's minimum or its last entry. Where `stays`, the old row's.
REGISTER_OP("T2tEditDistanceReduce")
    .Input("row: int32")
    .Input("b: int64")
    .Input("b_lengths: int64")
    .Input("candidates: int64")
    .Input("stays: bool")
    .Attr("minimum: bool")
    .Output("distances: int32")
    .SetShapeFn(Shapes({"BR", "BN", "B", "BV", "BV"}, {"BV"}));

class EditDistanceReduceOp : public Kernel {
 public:
  explicit EditDistanceReduceOp(tf::OpKernelConstruction* context)
      : Kernel(context), minimum_(Attribute<bool>(context, "minimum")) {}

  void Run(Call& call) const override {
    const RowInputs in(call);
    const int64_t* candidates = call.Input<int64_t>(3, "candidates", "BV");
    const bool* stays = call.Input<bool>(4, "ended", "BV");
    const int64_t count = call['V'];
    int32_t* distances = call.Output<int32_t>(0, "BV");
    call.ForEachSequence<int32_t>(
        3.0 * count * call['R'], call['R'], [&](int64_t i, int32_t* next) {
          const int columns = in.columns[i];
          for (int64_t v = i * count; v < (i + 1) * count; ++v) {
            if (!stays[v]) NextRow(in.Row(i), candidates[v], in.b + i * in.size, columns, next);
            const int32_t* row = stays[v] ? in.Row(i) : next;
            distances[v] = minimum_ ? *std::min_element(row, row + columns + 1) : row[columns];
          }
        });
  }

 private:
  bool minimum_;
};

T2T_REGISTER_CPU("T2tEditDistanceReduce", EditDistanceReduceOp);

}  // namespace t2t
