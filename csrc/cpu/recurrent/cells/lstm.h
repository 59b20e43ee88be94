#pragma once

#include "cpu/recurrent/cell.h"

namespace fastmc::FASTMC_ISA {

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
  static constexpr bool kAddsProjections = true, kHasCellState = true;
  static constexpr char kMaskName[] = "LSTM: mask";
  // A record holds h, c, g, o, and then i and f end to end. Backward recomputes c' from them.
  enum Slot { kPreviousHidden, kPreviousCellState, kCandidate, kOutputGate, kSigmoids, kSlots = kSigmoids + 2 };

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

FASTMC_CELL("lstm", LstmCell);

}  // namespace fastmc::FASTMC_ISA
