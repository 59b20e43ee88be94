// Each op's parameters. fastmc/backends/calls.py gives the shapes and the rules, in the same order.
//
// `fields` lists a struct's members for the Reader. The same struct carries the gradients, with an
// absent view wherever none is wanted.
#pragma once

#include "common/view.h"

namespace fastmc {

enum class BiAttentionMode { kMax, kCoattention };
enum class Cell { kDmn, kAgru, kAugru, kGru, kLstm };
enum class Causal { kNone, kTopLeft, kBottomRight };

struct TrilinearSimilarity {
  View context, query, weight, bias;

  template <class Visit>
  void fields(Visit&& visit) {
    visit(context, query, weight, bias);
  }
};

struct BiAttention {
  View context, query, weight, context_mask, query_mask, score_context, score_query;
  BiAttentionMode mode{};
  bool zero_padding = false, concat = false, need_weights = false;

  template <class Visit>
  void fields(Visit&& visit) {
    visit(context, query, weight, context_mask, query_mask, score_context, score_query, mode, zero_padding, concat,
          need_weights);
  }
};

struct CellWeights {
  View weight_ih, weight_hh, bias_ih, bias_hh;
};

struct GatedGru {
  View input, gate;
  CellWeights weights;
  View mask, h0;
  Cell mode{};
  bool return_states = false;

  template <class Visit>
  void fields(Visit&& visit) {
    visit(input, gate, weights, mask, h0, mode, return_states);
  }
};

struct Recurrent {
  View input, mask, h0, c0;
  CellWeights weights, reverse_weights;
  Cell cell{};

  template <class Visit>
  void fields(Visit&& visit) {
    visit(input, mask, h0, c0, weights, reverse_weights, cell);
  }
};

struct EpisodicMemory {
  View facts, question, mask, gate_weight, gate_bias, out_weight, out_bias, bilinear;
  CellWeights episode, update;
  int64_t passes = 0;

  template <class Visit>
  void fields(Visit&& visit) {
    visit(facts, question, mask, gate_weight, gate_bias, out_weight, out_bias, bilinear, episode, update, passes);
  }
};

struct MaskedAttention {
  View query, key, value, attn_mask, key_mask, query_mask, seed;
  double dropout_p = 0, scale = 0;
  Causal causal{};
  bool need_weights = false;

  template <class Visit>
  void fields(Visit&& visit) {
    visit(query, key, value, attn_mask, key_mask, query_mask, seed, dropout_p, scale, causal, need_weights);
  }
};

// A call's outputs, their gradients or its saved tensors, in order. The rest are absent.
struct Tensors {
  static constexpr int kCapacity = 4;
  View at[kCapacity];
};

}  // namespace fastmc
