#include "automata/automata_cpu.h"
#include "common/tf_support.h"

// Inputs 1 to 8 of each op here.
// clang-format off
#define AUTOMATON_INPUTS(Each)                                                        \
  Each(lengths, int64) Each(sources, int64) Each(targets, int64) Each(emissions, int64) \
  Each(weights, float) Each(edge_counts, int64) Each(start, int64) Each(final_weights, float)
// clang-format on
#define AS_INPUT(name, type) .Input(#name ": " #type)
#define ON_HOST(name, type) .HostMemory(#name)

namespace t2t {

// Call it once the scores have given B, T and C.
Automata ReadAutomata(Call& call) {
  const std::vector<int> frames = call.Lengths(1, "lengths", 'T');
  const int64_t* sources = call.Input<int64_t>(2, "sources", "BE");
  const float* finals = call.Input<float>(8, "final_weights", "BS");
  call.RequireNotEmpty('C');
  return CheckAutomata(
      {call['B'], call['S'], call['E'], sources, call.Input<int64_t>(3, "targets", "BE"),
       call.Input<int64_t>(4, "emissions", "BE"), call.Input<float>(5, "weights", "BE"),
       call.Lengths(6, "edge_counts", 'E'), call.Input<int64_t>(7, "start", "B"), finals},
      frames, call['C']);
}

template <bool kOnGpu>
EdgeIndex Placed(Call& call, const EdgeOrder& order, int keys) {
  return {call.Place<kOnGpu>(order.edges), call.Place<kOnGpu>(order.bounds), keys};
}

template <bool kOnGpu>
AutomataBatch Placed(Call& call, const Automata& automata, const EdgeOrder& by_target,
                     const float* scores) {
  return {call['B'],
          call['T'],
          call['C'],
          call['S'],
          call['E'],
          automata.most_frames,
          call.Place<kOnGpu>(automata.headers),
          call.Place<kOnGpu>(automata.edges),
          call.Place<kOnGpu>(automata.finals),
          Placed<kOnGpu>(call, by_target, call['S']),
          {},
          {},
          scores};
}

double Cycles(Call& call) { return 20.0 * call['T'] * (call['E'] + call['S'] + call['C']); }

REGISTER_OP("T2tForwardBackward")
    .Input("scores: float") AUTOMATON_INPUTS(AS_INPUT)
    .Output("log_total: float")
    .Output("posteriors: float")
    .SetShapeFn(Shapes({"BTC", "B"}, {"B", "BTC"}));

template <bool kOnGpu>
class ForwardBackwardOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float* scores = call.Input<float>(0, "scores", "BTC");
    const Automata automata = ReadAutomata(call);
    const EdgeOrder by_target = automata.OrderBy(&Edge::target, call['S']);
    const EdgeOrder by_source = automata.OrderBy(&Edge::source, call['S']);
    const EdgeOrder by_emission = automata.OrderBy(&Edge::emission, call['C']);
    AutomataBatch all = Placed<kOnGpu>(call, automata, by_target, scores);
    all.by_source = Placed<kOnGpu>(call, by_source, call['S']);
    all.by_emission = Placed<kOnGpu>(call, by_emission, call['C']);
    float *log_totals = call.Output<float>(0, "B"), *posteriors = call.Output<float>(1, "BTC");
#ifdef T2T_CUDA
    if (kOnGpu) {
      Wide* scratch = call.Scratch<Wide>(all.batch * BaumWelchScratch(all));
      return BaumWelchOnCuda(all, scratch, log_totals, posteriors, call.stream());
    }
#endif
    call.ForEachSequence<Wide>(Cycles(call), BaumWelchScratch(all), [&](int64_t b, Wide* scratch) {
      log_totals[b] = BaumWelchOnCpu({all, b}, scratch, posteriors + b * all.time * all.classes);
    });
  }
};

T2T_REGISTER_BOTH("T2tForwardBackward", ForwardBackwardOp, AUTOMATON_INPUTS(ON_HOST));

REGISTER_OP("T2tViterbi")
    .Input("scores: float") AUTOMATON_INPUTS(AS_INPUT)
    .Output("best_score: float")
    .Output("path: int64")
    .SetShapeFn(Shapes({"BTC", "B"}, {"B", "BT"}));

template <bool kOnGpu>
class ViterbiOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float* scores = call.Input<float>(0, "scores", "BTC");
    const Automata automata = ReadAutomata(call);
    const EdgeOrder by_target = automata.OrderBy(&Edge::target, call['S']);
    const AutomataBatch all = Placed<kOnGpu>(call, automata, by_target, scores);
    float* best_scores = call.Output<float>(0, "B");
    int64_t* paths = call.Output<int64_t>(1, "BT");
#ifdef T2T_CUDA
    if (kOnGpu) {
      double* scratch = call.Scratch<double>(all.batch * ViterbiScratch(all));
      return ViterbiOnCuda(all, scratch, best_scores, paths, call.stream());
    }
#endif
    call.ForEachSequence<double>(
        Cycles(call), ViterbiScratch(all), [&](int64_t b, double* scratch) {
          best_scores[b] = ViterbiOnCpu({all, b}, scratch, paths + b * all.time);
        });
  }
};

T2T_REGISTER_BOTH("T2tViterbi", ViterbiOp, AUTOMATON_INPUTS(ON_HOST));

REGISTER_OP("T2tSegmentalForwardBackward")
    .Input("scores: float") AUTOMATON_INPUTS(AS_INPUT)
    .Output("log_total: float")
    .Output("posteriors: float")
    .SetShapeFn(Shapes({"BTLC", "B"}, {"B", "BTLC"}));

class SegmentalForwardBackwardOp : public Kernel {
 public:
  using Kernel::Kernel;

  void Run(Call& call) const override {
    const float* scores = call.Input<float>(0, "scores", "BTLC");
    const Automata all = ReadAutomata(call);
    float *log_totals = call.Output<float>(0, "B"), *posteriors = call.Output<float>(1, "BTLC");
    if (all.batch == 0) return;
    const int longest = call['L'], classes = call['C'];
    const int64_t size = int64_t{call['T']} * longest * classes;
    const int64_t cells = 2 * (all.most_frames + int64_t{1}) * all.states;
    call.ForEachSequence<double>(5 * Cycles(call) * longest, cells, [&](int b, double* scratch) {
      float* own = posteriors + b * size;
      std::fill_n(own, size, 0.0f);
      log_totals[b] = SegmentalOnCpu(all, b, longest, classes, scores + b * size, scratch, own);
    });
  }
};

T2T_REGISTER_CPU("T2tSegmentalForwardBackward", SegmentalForwardBackwardOp);

}  // namespace t2t
