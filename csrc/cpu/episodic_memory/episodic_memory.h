// The Dynamic Memory Network's episodic memory. With c a fact, q the question and m the memory, which starts as q, each
// pass computes:
//
//   terms(c, p) = product(c * p) + distance(|c - p|) + vector(p) + match(c . bilinear(p)),   for p = q and p = m
//   hidden      = tanh(terms(c, q) + terms(c, m) + facts(c))
//   score       = out(hidden)
//   episode     = the last state of a gated GRU over the facts
//   m           = update(m, episode)
//
// Each function name but `terms` and `update` is a linear layer. Most are column blocks of the gate's weight, so the
// concatenated features are never built. The variants differ as follows:
//
//   Variant  Gates               GRU cell  update                                       Layers that it lacks
//   DMN      sigmoid(score)      dmn       a GRU cell
//   DMN+     softmax over facts  agru      relu(W [m; episode; q] + b), W for each pass  facts, vector, match, bilinear
//
// Samples never interact, so a thread takes one group of them (see recurrent/sequences.h) through all the passes while
// its rows are in the cache. What no pass changes is computed once: the GRU's input projection, and the terms without
// m. Backward recomputes a group's passes, so nothing is saved. backward.cpp has its formulas.
#pragma once

#include "cpu/recurrent/time_loop.h"

namespace fastmc::FASTMC_ISA {

// All the linear layers lie in one array, indexed by the enums and functions below.
enum Term { kProduct, kDistance, kVector, kMatch, kTermCount };
enum Layer {
  kQuestion = 0,         // the first layer of terms(c, q); see term_layer
  kMemory = kTermCount,  // the first layer of terms(c, m)
  kFacts = 2 * kTermCount,
  kBilinear,
  kOut,
  kGruInput,               // weight_ih of the episode's GRU
  kGruHidden,              // its weight_hh
  kUpdate,                 // the first layer of the memory update; DMN+ indexes these with relu_layer
  kUpdateInput = kUpdate,  // weight_ih of the DMN's update cell
  kUpdateHidden,           // its weight_hh
};
// DMN+ splits each pass's update weight into one layer for each operand.
enum UpdateOperand { kOnMemory, kOnEpisode, kOnQuestion, kUpdateOperands };

// `first` is kQuestion or kMemory.
constexpr int64_t term_layer(int64_t first, Term term) { return first + term; }
constexpr int64_t relu_layer(int64_t pass, UpdateOperand operand) { return kUpdate + kUpdateOperands * pass + operand; }

// The sizes, division and layers of one call.
struct EpisodicProblem {
  EpisodicProblem(const EpisodicMemory& call, Scratch& scratch);

  struct Weights {
    View weight, bias;
  };

  // Returns a layer's weight and bias from `tensors`, which is the call or its gradients. They are absent if the
  // variant lacks the layer.
  Weights weights(const EpisodicMemory& tensors, int64_t layer) const;
  bool has(int64_t layer) const { return weights(call, layer).weight.present(); }
  WeightUse weight_use(int64_t layer) const;

  // Constructs `layers`, packing the weights where that pays. Call this inside `scan.run`.
  void prepare_layers(Scratch& scratch) const;

  const EpisodicMemory& call;
  const bool is_dmn;  // false for DMN+
  const ScanInputs inputs;
  const ScanProblem scan;
  const int64_t hidden_size, layer_count;
  Linear* const layers;
};

// The vector p that the facts are compared with: the question or a memory. It has a row for each sample.
struct Comparand {
  Layer first_layer;        // kQuestion or kMemory
  Matrix value, projected;  // p and bilinear(p)
};

// The inputs of the layers in terms(c, p), with a row for each fact. `match` has one column.
struct Features {
  Matrix product, distance, match;
};

// The intermediate values of one pass, which backward uses.
struct Pass {
  Comparand memory;                // before the pass
  Matrix hidden;                   // [facts, hidden_size], after the tanh
  Matrix scores, gates;            // [samples, steps]
  Matrix records;                  // of the GRU's steps, in the order of ScanGroup's rows
  Matrix episode, update_records;  // [samples, *]
};

// The forward computation for one group of samples. Its matrices hold the kept facts sample by sample, unless a comment
// says that they follow ScanGroup's rows, which go step by step.
class GroupForward {
 public:
  GroupForward(const EpisodicProblem& problem, const ScanGroup& group, Scratch& scratch);

  // Runs pass `index` on `memory`, and writes the new memory to `next`. The GRU's records are stored for every step
  // only if `for_backward` is set.
  Pass run_pass(int64_t index, Matrix memory, Matrix next, bool for_backward, Scratch& scratch) const;

  Features compute_features(const Comparand& comparand, Scratch& scratch) const;

  // Copies the facts in the order of ScanGroup's rows.
  Matrix facts_by_step(Scratch& scratch) const;

  Positions kept(int64_t member) const { return problem.scan.layouts[group.samples[member]].kept(); }

  // Calls visit(member, row) for each fact.
  template <class Visit>
  FASTMC_INLINE void for_each_fact(Visit visit) const {
    for (int64_t member = 0; member < sample_count; ++member) {
      for (int64_t row = first_fact[member]; row < first_fact[member + 1]; ++row) visit(member, row);
    }
  }

  const EpisodicProblem& problem;
  const ScanGroup& group;
  const int64_t sample_count, rows, hidden_size;
  int64_t* const first_fact;  // by member, then the total
  const Matrix facts;         // [rows, hidden_size]
  const Comparand question;

 private:
  Comparand make_comparand(Layer first_layer, Matrix value, Scratch& scratch) const;
  // to = terms(c, p) + addend
  void add_terms(const Comparand& comparand, Matrix addend, Matrix to) const;
  void compute_fact_gates(const Pass& pass) const;
  void compute_episode(const Pass& pass, bool for_backward) const;
  void update_memory(int64_t index, const Pass& pass, Matrix next) const;

  const Matrix fixed_terms_;  // [rows, hidden_size]: terms(c, q) + facts(c) + the gate's bias
  const Matrix input_proj_;   // the GRU's projection of each fact, in the order of ScanGroup's rows
};

}  // namespace fastmc::FASTMC_ISA
