// The calls: one struct for each op, holding its arguments by name. fastmc/backends/calls.py has the same lists of
// fields, and documents their shapes and rules.
//
// A native module exports these lists, and Python refuses to load it unless every name, type and position matches.
// Backward receives the inputs' gradients in a second struct of the same type, with an absent view wherever no gradient
// is wanted.
#pragma once

#include <vector>

#include "common/view.h"

namespace fastmc {

// Each enum is an option that Python passes as a string. `names_of` lists those strings in the order of the values.
enum class Autocast { kOff, kFloat16, kBFloat16 };
enum class BiAttentionMode { kMax, kCoattention };
enum class Causal { kNone, kTopLeft, kBottomRight };
enum class MemoryVariant { kDmn, kDmnPlus };

inline const auto& names_of(Autocast) {
  static constexpr const char* kNames[] = {"off", "float16", "bfloat16"};
  return kNames;
}
inline const auto& names_of(BiAttentionMode) {
  static constexpr const char* kNames[] = {"max", "coattention"};
  return kNames;
}
inline const auto& names_of(Causal) {
  static constexpr const char* kNames[] = {"none", "top_left", "bottom_right"};
  return kNames;
}
inline const auto& names_of(MemoryVariant) {
  static constexpr const char* kNames[] = {"dmn", "dmn+"};
  return kNames;
}

// How far a call lets its matrix products be rounded, in the words of torch.set_float32_matmul_precision. It is not a
// field of the Python call: the CPU module works it out when the call runs.
enum class Precision { kHighest, kHigh, kMedium };

// An option whose values only the kernels know, such as the name of a cell.
struct Name {
  char text[16];
};

using Views = std::vector<View>;

// FASTMC_CALL defines a struct from a list of FIELD(type, name). Its `for_each_field` calls visit(name, member) for
// each field, which is how binding.h reads and describes any call.
#define FASTMC_DECLARE_FIELD(Type, name) Type name{};
#define FASTMC_VISIT_FIELD(Type, name) visit(#name, name);
#define FASTMC_CALL(Call, FIELDS)          \
  struct Call {                            \
    static constexpr char kName[] = #Call; \
    FIELDS(FASTMC_DECLARE_FIELD)           \
    Precision precision{};                 \
    template <class Visit>                 \
    void for_each_field(Visit&& visit) {   \
      FIELDS(FASTMC_VISIT_FIELD)           \
    }                                      \
  }

#define FASTMC_TRILINEAR_SIMILARITY(FIELD) \
  FIELD(View, context)                     \
  FIELD(View, query)                       \
  FIELD(View, weight)                      \
  FIELD(View, bias)                        \
  FIELD(Autocast, autocast)
FASTMC_CALL(TrilinearSimilarity, FASTMC_TRILINEAR_SIMILARITY);

#define FASTMC_BI_ATTENTION(FIELD) \
  FIELD(View, context)             \
  FIELD(View, query)               \
  FIELD(View, weight)              \
  FIELD(View, context_mask)        \
  FIELD(View, query_mask)          \
  FIELD(View, score_context)       \
  FIELD(View, score_query)         \
  FIELD(BiAttentionMode, mode)     \
  FIELD(bool, zero_padding)        \
  FIELD(bool, concat)              \
  FIELD(bool, need_weights)        \
  FIELD(Autocast, autocast)
FASTMC_CALL(BiAttention, FASTMC_BI_ATTENTION);

#define FASTMC_GATED_GRU(FIELD) \
  FIELD(View, input)            \
  FIELD(View, gate)             \
  FIELD(View, weight_ih)        \
  FIELD(View, weight_hh)        \
  FIELD(View, bias_ih)          \
  FIELD(View, bias_hh)          \
  FIELD(View, mask)             \
  FIELD(View, h0)               \
  FIELD(View, batch_sizes)      \
  FIELD(Name, mode)             \
  FIELD(bool, return_states)    \
  FIELD(int64_t, packed_batch)
FASTMC_CALL(GatedGRU, FASTMC_GATED_GRU);

#define FASTMC_RECURRENT(FIELD) \
  FIELD(View, input)            \
  FIELD(View, mask)             \
  FIELD(View, reset)            \
  FIELD(View, batch_sizes)      \
  FIELD(View, h0)               \
  FIELD(View, c0)               \
  FIELD(Views, weights)         \
  FIELD(Name, cell)             \
  FIELD(int64_t, packed_batch)  \
  FIELD(int64_t, layers)        \
  FIELD(bool, bidirectional)    \
  FIELD(bool, bias)             \
  FIELD(int64_t, proj_size)     \
  FIELD(double, dropout)        \
  FIELD(bool, is_training)      \
  FIELD(bool, batch_first)      \
  FIELD(bool, time_major)       \
  FIELD(bool, may_round)
FASTMC_CALL(Recurrent, FASTMC_RECURRENT);

#define FASTMC_RECURRENT_CELL(FIELD) \
  FIELD(View, input)                 \
  FIELD(View, h0)                    \
  FIELD(View, c0)                    \
  FIELD(View, weight_ih)             \
  FIELD(View, weight_hh)             \
  FIELD(View, bias_ih)               \
  FIELD(View, bias_hh)               \
  FIELD(Name, cell)
FASTMC_CALL(RecurrentCell, FASTMC_RECURRENT_CELL);

#define FASTMC_COMPILED_SCAN(FIELD) \
  FIELD(View, state)                \
  FIELD(View, mask)                 \
  FIELD(View, reset)                \
  FIELD(View, code)                 \
  FIELD(Views, operands)            \
  FIELD(int64_t, steps)             \
  FIELD(bool, reverse)
FASTMC_CALL(CompiledScan, FASTMC_COMPILED_SCAN);

#define FASTMC_EPISODIC_MEMORY(FIELD) \
  FIELD(View, facts)                  \
  FIELD(View, question)               \
  FIELD(View, mask)                   \
  FIELD(View, gate_weight)            \
  FIELD(View, gate_bias)              \
  FIELD(View, out_weight)             \
  FIELD(View, out_bias)               \
  FIELD(View, bilinear)               \
  FIELD(View, weight_ih)              \
  FIELD(View, weight_hh)              \
  FIELD(View, bias_ih)                \
  FIELD(View, bias_hh)                \
  FIELD(View, update_weight_ih)       \
  FIELD(View, update_weight_hh)       \
  FIELD(View, update_bias_ih)         \
  FIELD(View, update_bias_hh)         \
  FIELD(int64_t, passes)              \
  FIELD(MemoryVariant, variant)
FASTMC_CALL(EpisodicMemory, FASTMC_EPISODIC_MEMORY);

#define FASTMC_MASKED_ATTENTION(FIELD) \
  FIELD(View, query)                   \
  FIELD(View, key)                     \
  FIELD(View, value)                   \
  FIELD(View, attn_mask)               \
  FIELD(View, key_mask)                \
  FIELD(View, query_mask)              \
  FIELD(View, seed)                    \
  FIELD(double, dropout_p)             \
  FIELD(double, scale)                 \
  FIELD(Causal, causal)                \
  FIELD(bool, need_weights)            \
  FIELD(Causal, align)                 \
  FIELD(int64_t, window_left)          \
  FIELD(int64_t, window_right)
FASTMC_CALL(MaskedAttention, FASTMC_MASKED_ATTENTION);

#define FASTMC_SELF_ATTENTION(FIELD) \
  FIELD(View, input)                 \
  FIELD(View, padding)               \
  FIELD(View, in_weight)             \
  FIELD(View, in_bias)               \
  FIELD(View, out_weight)            \
  FIELD(View, out_bias)              \
  FIELD(int64_t, heads)              \
  FIELD(bool, batch_first)           \
  FIELD(bool, is_causal)             \
  FIELD(bool, need_weights)          \
  FIELD(bool, average_weights)       \
  FIELD(bool, time_major)
FASTMC_CALL(SelfAttention, FASTMC_SELF_ATTENTION);

#define FASTMC_FROZEN_LINEAR(FIELD) \
  FIELD(View, input)                \
  FIELD(View, weight)               \
  FIELD(View, bias)
FASTMC_CALL(FrozenLinear, FASTMC_FROZEN_LINEAR);

#define FASTMC_ENCODER_LAYER(FIELD) \
  FIELD(View, input)                \
  FIELD(View, padding)              \
  FIELD(Views, weights)             \
  FIELD(int64_t, heads)             \
  FIELD(bool, batch_first)          \
  FIELD(bool, is_causal)            \
  FIELD(bool, norm_first)           \
  FIELD(bool, is_gelu)              \
  FIELD(double, first_eps)          \
  FIELD(double, second_eps)         \
  FIELD(bool, skips_padding)
FASTMC_CALL(EncoderLayer, FASTMC_ENCODER_LAYER);

#define FASTMC_VARLEN_ATTN(FIELD) \
  FIELD(View, query)              \
  FIELD(View, key)                \
  FIELD(View, value)              \
  FIELD(View, cu_seq_q)           \
  FIELD(View, cu_seq_k)           \
  FIELD(View, seed)               \
  FIELD(int64_t, max_q)           \
  FIELD(int64_t, max_k)           \
  FIELD(double, dropout_p)        \
  FIELD(double, scale)            \
  FIELD(int64_t, window_left)     \
  FIELD(int64_t, window_right)
FASTMC_CALL(VarlenAttn, FASTMC_VARLEN_ATTN);

#define FASTMC_DROPOUT(FIELD) \
  FIELD(View, input)          \
  FIELD(View, residual)       \
  FIELD(View, seed)           \
  FIELD(double, dropout_p)    \
  FIELD(bool, relu)
FASTMC_CALL(Dropout, FASTMC_DROPOUT);

// The keys that a query may see under the sliding window and causal masking together: from `left` positions before the
// query's place on the diagonal to `right` positions after it.
struct Band {
  static constexpr int64_t kNoLimit = int64_t(1) << 40;  // beyond any length, and safe to add to one

  // If true, the diagonal ends at a sample's last kept query and key. Otherwise it starts at query 0 and key 0.
  bool bottom_right;
  int64_t left, right;

  static constexpr int64_t limit(int64_t side) { return side < 0 || side > kNoLimit ? kNoLimit : side; }
};

constexpr Band band_of(const MaskedAttention& call) {
  const bool is_causal = call.causal != Causal::kNone;
  return {(is_causal ? call.causal : call.align) == Causal::kBottomRight, Band::limit(call.window_left),
          is_causal ? 0 : Band::limit(call.window_right)};
}

// Views a variable-length tensor [rows,heads,width] as a batch of one long sample, [1,heads,rows,width]. The masked
// attention kernels can then run it, using the call's offsets to find the real samples.
constexpr View as_one_sample(const View& rows) {
  if (!rows.present()) return rows;
  return {rows.data,
          rows.dtype,
          4,
          {1, rows.size[1], rows.size[0], rows.size[2]},
          {0, rows.stride[1], rows.stride[0], rows.stride[2]}};
}

constexpr MaskedAttention as_one_sample(const VarlenAttn& call) {
  MaskedAttention whole;
  whole.query = as_one_sample(call.query);
  whole.key = as_one_sample(call.key);
  whole.value = as_one_sample(call.value);
  whole.seed = call.seed;
  whole.dropout_p = call.dropout_p;
  whole.scale = call.scale;
  whole.precision = call.precision;
  whole.align = Causal::kBottomRight;
  whole.window_left = call.window_left;
  whole.window_right = call.window_right;
  return whole;
}

// The weights of one recurrent cell. The two functions below pick them out of a call's fields.
struct CellWeights {
  View weight_ih, weight_hh, bias_ih, bias_hh;
};

template <class Call>
constexpr CellWeights cell_weights(const Call& call) {
  return {call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh};
}
constexpr CellWeights update_weights(const EpisodicMemory& call) {
  return {call.update_weight_ih, call.update_weight_hh, call.update_bias_ih, call.update_bias_hh};
}

// A call's outputs, their gradients or its saved tensors, in the order that calls.py gives. Unused entries are absent.
struct Tensors {
  static constexpr int kCapacity = 4;
  View at[kCapacity];

  // The tensor of a list that holds no other.
  constexpr const View& only() const { return at[0]; }
};

// The structs below name the entries of Tensors for the ops with several outputs. They serve the gradients too.

struct BiAttentionOutputs {
  constexpr BiAttentionOutputs(const BiAttention& call, const Tensors& all)
      : concatenated(call.concat ? all.at[0] : View()),
        c2q(call.concat ? View() : all.at[0]),
        q2c(call.concat ? View() : all.at[1]),
        weights(all.at[call.concat ? 1 : 2]) {}

  View concatenated, c2q, q2c, weights;
};

struct EpisodicMemoryOutputs {
  constexpr explicit EpisodicMemoryOutputs(const Tensors& all) : memories(all.at[0]), logits(all.at[1]) {}

  View memories, logits;
};

struct AttentionOutputs {
  constexpr explicit AttentionOutputs(const Tensors& all) : output(all.at[0]), weights(all.at[1]) {}

  View output, weights;
};

constexpr AttentionOutputs as_one_sample(AttentionOutputs outputs) {
  outputs.output = as_one_sample(outputs.output);
  return outputs;
}

}  // namespace fastmc
