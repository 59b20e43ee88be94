// The elementwise arithmetic of one step of one sample, for each recurrent cell. time_loop.h supplies the two matrix
// products, called the projections: x = W_ih input + b_ih and u = W_hh h + b_hh.
//
// A projection holds one block of hidden_size floats for each gate, end to end as in the weights. A hidden size of 36
// then wastes part of one vector, not part of three. So a vector may run past the end of its block. On a load, the
// extra lanes are ignored. On a store they spoil the start of the next block, which is why backward goes from the last
// vector to the first: it stores that start afterwards.
//
// Forward writes a record of each step for backward. A record is a few slots of `padded_size` floats. The first slot is
// the previous hidden state, so the records also serve as the input for the gradient of W_hh.
//
// Each loop holds one transcendental function. Its dependency chain is then short enough for iterations to overlap.
#pragma once

#include "common/calls.h"
#include "cpu/runtime/records.h"
#include "cpu/vector/maths.h"

namespace fastmc::FASTMC_ISA {

// The buffers for one step of one sample.
struct CellStep {
  int64_t hidden_size, padded_size;  // the second is rounded up to whole vectors
  float* record;
  // The state in forward and its gradient in backward, updated in place. Only an LSTM has a cell state.
  float *hidden, *cell_state;
  // x and u in forward, and their gradients in backward. An LSTM only uses x + u (see kAddsProjections): forward finds
  // that sum in `hidden_proj`, and in backward both pointers are the same buffer.
  float *input_proj, *hidden_proj;
  float gate;  // the attention gate, or 1

  float* slot(int index) const { return record + index * padded_size; }
};

// The GRU and its three gated variants. With a the attention gate and h' the new state:
//
//   r = sigmoid(x_r + u_r),   z = sigmoid(x_z + u_z),   n = tanh(x_n + r * u_n),   h' = h + a * s * (n - h)
//
//   Cell    s (`update_weight`)
//   kDmn    1 - z                 A plain GRU is this cell with a = 1.
//   kAugru  z
//   kAgru   1                     It has no z, and so two blocks instead of three.
//
// Backward:
//
//   dn   = dh' * a * s                              da   = the sum over the units of dh' * (n - h) * s
//   dx_n = dn * (1 - n^2)                           du_n = dx_n * r
//   dx_r = du_r = dx_n * u_n * r * (1 - r)          dh   = dh' - dn, to which the time loop adds du W_hh
//   dx_z = du_z = dh' * (n - h) * a * z * (1 - z), negated for kDmn
template <Cell kCell>
struct GruCell {
  static constexpr bool kHasUpdateGate = kCell != Cell::kAgru, kAddsProjections = false;
  static constexpr int kBlocks = kHasUpdateGate ? 3 : 2;
  // A record holds h, n, u_n, and then r and z end to end.
  enum Slot { kPreviousHidden, kCandidate, kHiddenTerm, kSigmoids, kSlots = kSigmoids + kBlocks - 1 };
  static_assert(kSlots == record_slots(kCell));

  static FASTMC_INLINE Vec update_weight(const CellStep& s, int64_t i) {
    if constexpr (!kHasUpdateGate) return splat(1);
    const Vec update_gate = load(s.slot(kSigmoids) + s.hidden_size + i);
    return kCell == Cell::kAugru ? update_gate : 1 - update_gate;
  }

  static FASTMC_INLINE void compute_gates(const CellStep& s) {
    for (int64_t i = 0; i < (kBlocks - 1) * s.hidden_size; i += kLanes) {
      store(s.slot(kSigmoids) + i, sigmoid(load(s.input_proj + i) + load(s.hidden_proj + i)));
    }
  }

  static FASTMC_INLINE void update_state(const CellStep& s) {
    const int64_t candidate_block = (kBlocks - 1) * s.hidden_size;
    for (int64_t i = 0; i < s.hidden_size; i += kLanes) {
      const Vec previous_h = load(s.hidden + i), hidden_term = load(s.hidden_proj + candidate_block + i);
      const Vec candidate = tanh(load(s.input_proj + candidate_block + i) + load(s.slot(kSigmoids) + i) * hidden_term);
      store(s.slot(kPreviousHidden) + i, previous_h);
      store(s.slot(kCandidate) + i, candidate);
      store(s.slot(kHiddenTerm) + i, hidden_term);
      store(s.hidden + i, previous_h + s.gate * update_weight(s, i) * (candidate - previous_h));
    }
  }

  // Turns `hidden` from dh' into dh' - dn, and writes dx and du. Returns a vector whose lanes add up to da.
  static FASTMC_INLINE Vec backward(const CellStep& s) {
    const int64_t candidate_block = (kBlocks - 1) * s.hidden_size;
    Vec gate_grad{}, compensation{};  // a Kahan sum, since the terms mostly cancel
    for (int64_t i = s.padded_size - kLanes; i >= 0; i -= kLanes) {
      const Vec grad = load(s.hidden + i), candidate = load(s.slot(kCandidate) + i);
      const Vec reset_gate = load(s.slot(kSigmoids) + i);
      const Vec weight = update_weight(s, i);
      const Vec gate_terms = grad * (candidate - load(s.slot(kPreviousHidden) + i)) * weight;
      const Vec candidate_grad = grad * s.gate * weight;
      const Vec preactivation_grad = candidate_grad * (1 - candidate * candidate);
      const Vec reset_grad = preactivation_grad * load(s.slot(kHiddenTerm) + i) * reset_gate * (1 - reset_gate);
      const Vec term = (first_lanes(s.hidden_size - i) ? gate_terms : Vec{}) + compensation, sum = gate_grad + term;
      compensation = term - (sum - gate_grad);
      gate_grad = sum;
      store(s.hidden + i, grad - candidate_grad);
      store(s.input_proj + i, reset_grad);
      store(s.hidden_proj + i, reset_grad);
      if constexpr (kHasUpdateGate) {
        const Vec update_grad = gate_terms * s.gate * (kCell == Cell::kAugru ? 1 - weight : weight - 1);
        store(s.input_proj + s.hidden_size + i, update_grad);
        store(s.hidden_proj + s.hidden_size + i, update_grad);
      }
      store(s.input_proj + candidate_block + i, preactivation_grad);
      store(s.hidden_proj + candidate_block + i, preactivation_grad * reset_gate);
    }
    return gate_grad;
  }
};

// The LSTM. With p = x + u, whose blocks are in torch's order i, f, g, o:
//
//   i = sigmoid(p_i),   f = sigmoid(p_f),   g = tanh(p_g),   o = sigmoid(p_o)
//   c' = f * c + i * g,   h' = o * tanh(c')
//
// Backward, where e = dc' + dh' * o * (1 - tanh(c')^2) is the whole gradient of c':
//
//   dp_i = e * g * i * (1 - i)      dp_f = e * c * f * (1 - f)             dc = e * f
//   dp_g = e * i * (1 - g^2)        dp_o = dh' * tanh(c') * o * (1 - o)    dh = dp W_hh, which the time loop computes
struct LstmCell {
  static constexpr bool kAddsProjections = true;
  static constexpr int kBlocks = 4;
  // A record holds h, c, g, o, and then i and f end to end. Backward recomputes c' from them.
  enum Slot { kPreviousHidden, kPreviousCellState, kCandidate, kOutputGate, kSigmoids, kSlots = kSigmoids + 2 };
  static_assert(kSlots == record_slots(Cell::kLstm));

  static FASTMC_INLINE void compute_gates(const CellStep& s) {
    const float* preactivations = s.hidden_proj;
    for (int64_t i = 0; i < 2 * s.hidden_size; i += kLanes) {
      store(s.slot(kSigmoids) + i, sigmoid(load(preactivations + i)));
    }
    for (int64_t i = 0; i < s.hidden_size; i += kLanes) {
      store(s.slot(kCandidate) + i, tanh(load(preactivations + 2 * s.hidden_size + i)));
    }
    for (int64_t i = 0; i < s.hidden_size; i += kLanes) {
      store(s.slot(kOutputGate) + i, sigmoid(load(preactivations + 3 * s.hidden_size + i)));
    }
  }

  static FASTMC_INLINE Vec new_cell_state(const CellStep& s, int64_t i, Vec previous_c) {
    return load(s.slot(kSigmoids) + s.hidden_size + i) * previous_c +
           load(s.slot(kSigmoids) + i) * load(s.slot(kCandidate) + i);
  }

  static FASTMC_INLINE void update_state(const CellStep& s) {
    for (int64_t i = 0; i < s.hidden_size; i += kLanes) {
      const Vec previous_c = load(s.cell_state + i), cell_state = new_cell_state(s, i, previous_c);
      store(s.slot(kPreviousHidden) + i, load(s.hidden + i));
      store(s.slot(kPreviousCellState) + i, previous_c);
      store(s.cell_state + i, cell_state);
      store(s.hidden + i, load(s.slot(kOutputGate) + i) * tanh(cell_state));
    }
  }

  static FASTMC_INLINE Vec backward(const CellStep& s) {
    for (int64_t i = s.padded_size - kLanes; i >= 0; i -= kLanes) {
      const Vec input_gate = load(s.slot(kSigmoids) + i), forget_gate = load(s.slot(kSigmoids) + s.hidden_size + i);
      const Vec candidate = load(s.slot(kCandidate) + i), output_gate = load(s.slot(kOutputGate) + i);
      const Vec previous_c = load(s.slot(kPreviousCellState) + i), tanh_c = tanh(new_cell_state(s, i, previous_c));
      const Vec hidden_grad = load(s.hidden + i);
      const Vec cell_state_grad = load(s.cell_state + i) + hidden_grad * output_gate * (1 - tanh_c * tanh_c);
      store(s.hidden + i, Vec{});
      store(s.cell_state + i, cell_state_grad * forget_gate);
      store(s.hidden_proj + i, cell_state_grad * candidate * input_gate * (1 - input_gate));
      store(s.hidden_proj + s.hidden_size + i, cell_state_grad * previous_c * forget_gate * (1 - forget_gate));
      store(s.hidden_proj + 2 * s.hidden_size + i, cell_state_grad * input_gate * (1 - candidate * candidate));
      store(s.hidden_proj + 3 * s.hidden_size + i, hidden_grad * tanh_c * output_gate * (1 - output_gate));
    }
    return Vec{};
  }
};

// Calls use(cell) with the type that implements `kind`.
template <class Use>
FASTMC_INLINE void with_cell(Cell kind, Use use) {
  switch (kind) {
    case Cell::kAgru:
      return use(GruCell<Cell::kAgru>());
    case Cell::kAugru:
      return use(GruCell<Cell::kAugru>());
    case Cell::kLstm:
      return use(LstmCell());
    default:
      return use(GruCell<Cell::kDmn>());
  }
}

}  // namespace fastmc::FASTMC_ISA
