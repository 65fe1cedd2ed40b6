// softmax(q k * scale + bias) v, on tensors as the projections leave them: [batch * time, heads *
// head]. The weights of a few queries at a time stay in the cache, and the backward pass computes
// them again, so memory is linear in the length.
#pragma once

#include "common/product.h"
#include "layers/dropout.h"
#include "layers/softmax.h"

namespace t2t {

// A query sees the keys from `first` up to `end`. One that sees none gives zeros.
struct Span {
  int32_t first, end;
};

// Turns logits from a Workspace into weights, which are 0 outside the span.
inline void Softmax(float* row, int64_t size, Span span, float scale) {
  Floats largest = Floats{} - INFINITY, sum{};
  for (int32_t c = 0; c < size; c += kLanes) {
    const Ints key = kLaneNumbers + c;
    const Floats hidden = Floats{} - INFINITY;
    const Floats logit = key < span.end ? Read<Floats>(row + c) * scale : hidden;
    const Floats seen = key >= span.first ? logit : hidden;
    Write(row + c, seen);
    largest = Max(seen, largest);
  }
  const bool sees_any = span.first < span.end;
  const float peak = sees_any ? MaxOf(largest) : 0;
  for (int64_t c = 0; c < size; c += kLanes) {
    const Floats weight = ExpOfTerm(Read<Floats>(row + c) - peak);
    Write(row + c, weight);
    sum += weight;
  }
  const float share = sees_any ? 1 / SumOf(sum) : 0;
  for (int64_t c = 0; c < size; c += kLanes) Write(row + c, Read<Floats>(row + c) * share);
}

struct Attention {
  static constexpr int kBlock = 16 * kTileRows;  // Queries.

  Matrix q, k, v;
  int64_t batch, queries, keys, head;  // The queries and keys of each row of the batch.
  const Span* spans;                   // [batch * queries]
  Dropout dropout;
  float scale;
  // None, or [heads, 2 * n + 1]: what a key adds that lies from -n to n after its query. A farther
  // one adds the first or the last. The queries stand at the last of the keys' positions.
  Matrix bias;

  int64_t heads() const { return q.columns / head; }
  int64_t kv_heads() const { return k.columns / head; }

  void Forward(const Matrix& out, const ThreadPool& pool) const {
    ForEachKvHead(pool, [&](int64_t b, int64_t kv_head, int64_t used) {
      thread_local Workspace key_room, value_room, weight_room, out_room;
      const Packed by_key = Pack(RowsOf(OfKeys(k, b, kv_head, used)), precision(), key_room);
      const Packed values = Pack(ColumnsOf(OfKeys(v, b, kv_head, used)), precision(), value_room);
      ForEachBlock(b, kv_head, [&](const Block& block) {
        const Matrix weights = Weights(block, by_key, weight_room);
        for (int64_t r = 0; dropout.dropped && r < weights.rows; ++r) {
          const auto mask = Mask(block, r);
          float* const row = weights.floats(r);
          for (int64_t c = 0; c < weights.columns; c += kLanes) {
            Write(row + c, Read<Floats>(row + c) * mask.Factors(c));
          }
        }
        const Matrix sums = out_room.Take(block.count, head);
        Multiply(RowsOf(weights), values, 0, sums);
        Copy(sums, Of(out, block));
      });
    });
  }

  // `d_biases` is zeros of [batch * heads, the bias's columns], so that no two tasks share a sum.
  void Backward(const Matrix& d_out, const Matrix& dq, const Matrix& dk, const Matrix& dv,
                const Matrix& d_biases, const ThreadPool& pool) const {
    ForEachKvHead(pool, [&](int64_t b, int64_t kv_head, int64_t used) {
      thread_local Workspace rooms[9];
      const Matrix own_keys = OfKeys(k, b, kv_head, used);
      const Packed by_key = Pack(RowsOf(own_keys), precision(), rooms[0]);
      const Packed by_channel = Pack(ColumnsOf(own_keys), precision(), rooms[1]);
      const Packed values = Pack(RowsOf(OfKeys(v, b, kv_head, used)), precision(), rooms[2]);
      const Matrix key_sums = rooms[3].Zeros(keys, head), value_sums = rooms[4].Zeros(keys, head);
      ForEachBlock(b, kv_head, [&](const Block& block) {
        const Matrix weights = Weights(block, by_key, rooms[5]);
        const Matrix slopes = rooms[6].Take(weights.rows, weights.columns);
        Multiply(RowsOf(Of(d_out, block)), values, 0, slopes);
        ThroughSoftmax(block, weights, slopes);
        for (int64_t r = 0; bias.rows && r < block.count; ++r) {
          const float *const slope = slopes.floats(r), share = 1 / scale;
          float* const sums = d_biases.floats(b * heads() + block.head);
          ForEachDistance(block.row + r,
                          [=](int64_t key, int64_t at) { sums[at] += slope[key] * share; });
        }
        const Matrix sums = rooms[7].Take(block.count, head);
        Multiply(RowsOf(slopes), by_channel, 0, sums);
        Copy(sums, Of(dq, block));
        const auto add = [&](const Matrix& by_query, const Matrix& x, const Matrix& to) {
          const Packed right = Pack(ColumnsOf(Of(x, block)), precision(), rooms[8]);
          Multiply(ColumnsOf(by_query), right, 0, to.Rows(0, by_query.columns), true);
        };
        add(slopes, q, key_sums);
        add(weights, d_out, value_sums);
      });
      Copy(key_sums, OfKeys(dk, b, kv_head, keys));
      Copy(value_sums, OfKeys(dv, b, kv_head, keys));
    });
  }

  // For a decoding step, where packing the keys would cost more than using them. With `entries`,
  // of [batch, keys], those say which rows of k and v each row of the batch has.
  void Step(const int32_t* entries, const Matrix& out, const ThreadPool& pool) const {
    const int64_t shares = batch < 8 ? heads() : 1, count = heads() / shares;
    const auto step = q.is_half ? StepFor<true>() : StepFor<false>();
    pool.ForEach(batch * shares, 0.5 * q.rows * q.columns * keys, [&](int64_t task) {
      const int64_t b = task / shares;
      for (int64_t r = b * queries; r < (b + 1) * queries; ++r) {
        step(*this, entries, b, r, task % shares * count, count, out);
      }
    });
  }

 private:
  struct Block {
    int64_t row, count, head;  // `row` counts through the whole batch.
  };

  // With the size of a head known, its loops unroll and need no care for a last, partial vector.
  template <bool kHalf, int kHead>
  static void StepOfRow(const Attention a, const int32_t* entries, int64_t b, int64_t r,
                        int64_t first, int64_t count, const Matrix out) {
    constexpr int kBytes = kHalf ? 2 : 4;
    // So many keys at a time, for all heads, since those of one key are neighbours in memory.
    constexpr int kKeys = 4;
    thread_local Workspace weight_room, sum_room;
    const int64_t head = kHead ? kHead : a.head, group = a.heads() / a.kv_heads();
    const Matrix weights = weight_room.Take(count, a.keys + kKeys);
    const Matrix sums = sum_room.Zeros(count, head);
    const Span span = a.spans[r];
    const auto part = [&](char* row, int64_t h) {
      return Row{row + h * head * kBytes, head, kHalf};
    };
    // Calls work(key, query head, its part of each key's row), and fetches the next rows. Past the
    // span, the last key stands in.
    const auto for_each = [&](const Matrix x, auto work) {
      const auto row = [&](int64_t key) {
        key = b * a.keys + std::min<int64_t>(key, span.end - 1);
        return x[entries ? entries[key] : key].data;
      };
      for (int64_t key = span.first; key < span.end; key += kKeys) {
        const bool fetches = key + kKeys < span.end && (entries || r == b * a.queries);
        char *now[kKeys], *soon[kKeys];
        for (int i = 0; i < kKeys; ++i) now[i] = row(key + i), soon[i] = row(key + kKeys + i);
        for (int64_t h = 0, kv_head = first / group, turn = first % group; h < count; ++h) {
          Row parts[kKeys];
#pragma GCC unroll 4
          for (int i = 0; i < kKeys; ++i) {
            parts[i] = part(now[i], kv_head);
            for (int64_t byte = 0; fetches && byte < head * kBytes; byte += 64) {
              __builtin_prefetch(part(soon[i], kv_head).data + byte);
            }
          }
          work(key, h, parts);
          if (++turn == group) turn = 0, ++kv_head;
        }
      }
    };
    for_each(a.k, [&](int64_t key, int64_t h, const Row* x) {
      const Row query = part(a.q[r].data, first + h);
      Floats products[kKeys] = {};
      for (int64_t c = 0; c < head; c += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kKeys; ++i) products[i] += query.Load(c) * x[i].Load(c);
      }
      const Floats four = SumsOfFour(products);
      memcpy(weights.floats(h) + key, &four, 4 * kKeys);
    });
    for (int64_t h = 0; h < count; ++h) {
      a.Weigh(weights.floats(h), span.end, r, first + h);
      std::fill_n(weights.floats(h) + span.end, kKeys, 0.0f);
    }
    for_each(a.v, [&](int64_t key, int64_t h, const Row* x) {
      float* const sum = sums.floats(h);
      float shares[kKeys];
      std::copy_n(weights.floats(h) + key, kKeys, shares);
      for (int64_t c = 0; c < head; c += kLanes) {
        Floats total = Read<Floats>(sum + c);
#pragma GCC unroll 4
        for (int i = 0; i < kKeys; ++i) total += shares[i] * x[i].Load(c);
        Write(sum + c, total);
      }
    });
    for (int64_t h = 0; h < count; ++h) {
      const Row to = part(out[r].data, first + h);
      for (int64_t c = 0; c < head; c += kLanes) to.Store(c, Read<Floats>(sums.floats(h) + c));
    }
  }

  template <bool kHalf>
  decltype(&StepOfRow<false, 0>) StepFor() const {
    if (head == 64) return StepOfRow<kHalf, 64>;
    return head == 32 ? StepOfRow<kHalf, 32> : StepOfRow<kHalf, 0>;
  }

  Precision precision() const { return PrecisionOf(q); }
  Dropout::OfRow Mask(const Block& b, int64_t r) const {
    return dropout[(b.row + r) * heads() + b.head];
  }

  Matrix Of(const Matrix& x, const Block& block) const {
    return x.Rows(block.row, block.count).Columns(block.head * head, head);
  }

  Matrix OfKeys(const Matrix& x, int64_t b, int64_t kv_head, int64_t count) const {
    return x.Rows(b * keys, count).Columns(kv_head * head, head);
  }

  // Keys past this are padding or the future, and are not read.
  int64_t KeysSeen(int64_t row, int64_t count) const {
    int32_t end = 0;
    for (int64_t r = row; r < row + count; ++r) end = std::max(end, spans[r].end);
    return end;
  }

  template <typename Work>
  void ForEachKvHead(const ThreadPool& pool, const Work& work) const {
    pool.ForEach(batch * kv_heads(), 0.2 * q.rows * q.columns * (keys + 16), [&](int64_t task) {
      const int64_t b = task / kv_heads();
      work(b, task % kv_heads(), KeysSeen(b * queries, queries));
    });
  }

  template <typename Work>
  void ForEachBlock(int64_t b, int64_t kv_head, const Work& work) const {
    const int64_t group = heads() / kv_heads();
    for (int64_t h = kv_head * group; h < (kv_head + 1) * group; ++h) {
      for (int64_t t = 0; t < queries; t += kBlock) {
        work(Block{b * queries + t, std::min<int64_t>(kBlock, queries - t), h});
      }
    }
  }

  Matrix Weights(const Block& block, const Packed& by_key, Workspace& room) const {
    const Matrix weights = room.Take(block.count, KeysSeen(block.row, block.count));
    Multiply(RowsOf(Of(q, block)), by_key, 0, weights);
    for (int64_t r = 0; r < weights.rows; ++r) {
      Weigh(weights.floats(r), weights.columns, block.row + r, block.head);
    }
    return weights;
  }

  // Turns the products of one query and one head into its weights.
  void Weigh(float* products, int64_t size, int64_t row, int64_t h) const {
    if (bias.rows) {
      const float *const own = bias.floats(h), share = 1 / scale;
      ForEachDistance(row, [=](int64_t key, int64_t at) { products[key] += own[at] * share; });
    }
    Softmax(products, size, spans[row], scale);
  }

  // Calls work(key, its column of the bias) for each key that a query sees.
  template <typename Work>
  void ForEachDistance(int64_t row, const Work& work) const {
    const int64_t last = bias.columns - 1, lowest = keys - queries + row % queries - last / 2;
    const int64_t end = spans[row].end;
    int64_t key = spans[row].first;
    for (; key < std::min(end, lowest); ++key) work(key, 0);
    for (; key < std::min(end, lowest + last); ++key) work(key, key - lowest);
    for (; key < end; ++key) work(key, last);
  }

  // Turns the gradient of the dropped weights into that of the logits, and drops the weights.
  void ThroughSoftmax(const Block& block, const Matrix weights, const Matrix slopes) const {
    const float factor = scale;
    for (int64_t r = 0; r < weights.rows; ++r) {
      const auto mask = Mask(block, r);
      float *const weight = weights.floats(r), *const slope = slopes.floats(r);
      const auto kept = [&](int64_t c) {
        const Floats whole = Read<Floats>(weight + c);
        return mask.threshold ? whole * mask.Factors(c) : whole;
      };
      Floats sum{};
      for (int64_t c = 0; c < weights.columns; c += kLanes) sum += kept(c) * slopes[r].Load(c);
      const float mean = SumOf(sum);
      for (int64_t c = 0; c < weights.columns; c += kLanes) {
        const Floats whole = Read<Floats>(weight + c), dropped = kept(c);
        Write(slope + c, (dropped * Read<Floats>(slope + c) - whole * mean) * factor);
        Write(weight + c, dropped);
      }
    }
  }
};

}  // namespace t2t
