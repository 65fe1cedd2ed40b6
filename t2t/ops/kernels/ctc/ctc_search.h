// Prefix beam search over CTC outputs (Hannun et al., 2014).
#pragma once

#include <map>

#include "common/common.h"

namespace t2t {

class CtcPrefixSearch {
 public:
  CtcPrefixSearch(int classes, int blank, int beam_size, bool label_loop)
      : classes_(classes), blank_(blank), beam_size_(beam_size), label_loop_(label_loop) {}

  // Takes one frame of log-probabilities.
  void Advance(const float* frame) {
    // A prefix in the beam can also be reached from its parent, if that is in the beam too.
    std::map<int, int> place_of_node;
    for (size_t i = 0; i < beam_.size(); ++i) place_of_node[beam_[i].node] = i;
    std::vector<char> is_in_beam(beam_.size() * classes_);
    std::vector<Prefix> next;
    for (const Prefix& prefix : beam_) {
      const auto [parent, last] = nodes_[prefix.node];
      double in_label = label_loop_ && last >= 0 ? prefix.in_label + frame[last] : -INFINITY;
      if (const auto found = place_of_node.find(parent); found != place_of_node.end()) {
        in_label = LogAdd(in_label, Entering(beam_[found->second], last) + frame[last]);
        is_in_beam[int64_t{found->second} * classes_ + last] = true;
      }
      const double in_blank = prefix.total + frame[blank_];
      Offer(next, {prefix.node, -1, in_blank, in_label, LogAdd(in_blank, in_label)});
    }
    for (size_t i = 0; i < beam_.size(); ++i) {
      for (int c = 0; c < classes_; ++c) {
        if (c == blank_ || is_in_beam[i * classes_ + c]) continue;
        const double score = Entering(beam_[i], c) + frame[c];
        Offer(next, {beam_[i].node, c, -INFINITY, score, score});
      }
    }
    std::sort_heap(next.begin(), next.end(), IsBetter);
    for (Prefix& prefix : next) {
      if (prefix.appended < 0) continue;
      const auto [child, is_new] =
          children_.try_emplace({prefix.node, prefix.appended}, nodes_.size());
      if (is_new) nodes_.push_back(child->first);
      prefix.node = child->second;
    }
    beam_ = std::move(next);
  }

  // Writes the labels of the prefix at `rank` and returns their number. A missing one is empty.
  int Read(size_t rank, int64_t* labels, float* score) const {
    *score = rank < beam_.size() ? beam_[rank].total : -INFINITY;
    int count = 0;
    for (int node = rank < beam_.size() ? beam_[rank].node : 0; node; node = nodes_[node].first) {
      labels[count++] = nodes_[node].second;
    }
    std::reverse(labels, labels + count);
    return count;
  }

 private:
  struct Prefix {
    int node, appended;  // The labels up to that node, and then `appended` unless it is negative.
    double in_blank, in_label, total;  // By what the last frame held.
  };

  static bool IsBetter(const Prefix& a, const Prefix& b) { return a.total > b.total; }

  // The paths from which `label` can begin.
  double Entering(const Prefix& prefix, int label) const {
    return label_loop_ && label == nodes_[prefix.node].second ? prefix.in_blank : prefix.total;
  }

  // Keeps the best in a heap with the worst on top. NaN never enters it.
  void Offer(std::vector<Prefix>& heap, const Prefix& prefix) const {
    const bool is_full = heap.size() == beam_size_;
    if (!(prefix.total > (is_full ? heap.front().total : -INFINITY))) return;
    if (is_full) {
      std::pop_heap(heap.begin(), heap.end(), IsBetter);
      heap.pop_back();
    }
    heap.push_back(prefix);
    std::push_heap(heap.begin(), heap.end(), IsBetter);
  }

  int classes_, blank_;
  size_t beam_size_;
  bool label_loop_;
  std::vector<std::pair<int, int>> nodes_{{-1, -1}};  // Each one's parent and last label.
  std::map<std::pair<int, int>, int> children_;
  std::vector<Prefix> beam_{{0, -1, 0.0, -INFINITY, 0.0}};
};

}  // namespace t2t
