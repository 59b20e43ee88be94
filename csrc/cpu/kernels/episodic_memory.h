// Each pass, with c a fact, q the question and m the memory:
//   score = out(tanh(terms(c, q) + terms(c, m) + facts(c)))
//   terms(c, p) = product(c * p) + distance(|c - p|) + own(p) + match(c . bilinear(p))
//   episode = the last state of a GRU over the facts, gated by the scores' sigmoid or softmax
//   m = update(m, episode)
// Each name is a linear layer, most of them column blocks of the gate's weight. DMN+ has no facts,
// own or match.
//
// Stories never interact, so a thread takes a small group of them through all the passes while its
// rows are in the cache. What no pass changes is worked out once: the GRU's input projection, and the
// terms without m. Backward replays a group's passes, and needs nothing saved.
#pragma once

#include "cpu/kernels/time_loop.h"

namespace fastmc::FASTMC_ISA {

// The layers are numbered. The question and the memory each have a layer for every Term, so the layer for the memory's
// distance is kMemory + kDistance. From kUpdate on come a GRU cell's two layers, or in DMN+ three for each pass: on
// the memory, on the episode and on the question.
enum Term { kProduct, kDistance, kOwn, kMatch, kTerms };
enum Layer { kQuestion = 0, kMemory = kTerms, kFacts = 2 * kTerms, kBilinear, kOut, kInput, kState, kUpdate };

struct EpisodesPlan {
  EpisodesPlan(const EpisodicMemory& call, Scratch& scratch);

  struct Weights {
    View weight, bias;
  };

  // A layer's tensors in `holder`, which is the call or its gradients. A variant may lack the layer.
  Weights weights(const EpisodicMemory& holder, int64_t layer) const;
  bool has(int64_t layer) const { return weights(call, layer).weight.present(); }
  WeightUse use_of(int64_t layer) const;

  // Packs the weights that repay it. Call this inside `scan.run`.
  void prepare_layers(Scratch& scratch) const;

  const EpisodicMemory& call;
  const bool original;  // the DMN, and not DMN+
  const ScanInputs inputs;
  const ScanPlan scan;
  const int64_t size, layer_count;
  Linear* const layers;
};

// The question or a memory, with a row for each story.
struct Probe {
  Layer layers;
  Matrix value, key;  // key = bilinear(value)
};

// With a row for each fact. `match` is one column.
struct Features {
  Matrix product, distance, match;
};

// What backward needs of one pass.
struct Pass {
  Probe memory;                    // before the pass
  Matrix hidden;                   // [facts, size], after the tanh
  Matrix scores, gates;            // [stories, steps]
  Matrix records;                  // of the GRU's steps, in the order of ScanGroup's rows
  Matrix episode, update_records;  // [stories, *]
};

// One group of stories. Its facts lie story by story, without padding.
class Episodes {
 public:
  Episodes(const EpisodesPlan& plan, const ScanGroup& group, Scratch& scratch);

  // Takes pass `index` from `memory` to `next`. The records are complete only `for_backward`.
  Pass run_pass(int64_t index, Matrix memory, Matrix next, bool for_backward, Scratch& scratch) const;

  Features features_of(const Probe& probe, Scratch& scratch) const;

  // The facts in the order of ScanGroup's rows.
  Matrix facts_by_step(Scratch& scratch) const;

  Positions kept(int64_t story) const { return plan.scan.orders[group.samples[story]].kept(); }

  // Calls visit(story, row) for each fact.
  template <class Visit>
  FASTMC_INLINE void for_each_fact(Visit visit) const {
    for (int64_t story = 0; story < stories; ++story) {
      for (int64_t row = first_fact[story]; row < first_fact[story + 1]; ++row) visit(story, row);
    }
  }

  const EpisodesPlan& plan;
  const ScanGroup& group;
  const int64_t stories, rows, size;
  int64_t* const first_fact;  // by story, then the total
  const Matrix facts;         // [rows, size]
  const Probe question;

 private:
  Probe probe_of(Layer layers, Matrix value, Scratch& scratch) const;
  void add_terms(const Probe& probe, Matrix addend, Matrix to) const;
  void find_gates(const Pass& pass) const;
  template <class CellType>
  void find_episode(const Pass& pass, bool for_backward) const;
  void update(int64_t index, const Pass& pass, Matrix next) const;

  const Matrix fixed_terms_;  // [rows, size]
  const Matrix projected_;    // the GRU's projection of each fact, in the order of ScanGroup's rows
};

}  // namespace fastmc::FASTMC_ISA
