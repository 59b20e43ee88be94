#pragma once

#include "cpu/recurrent/cell.h"

namespace fastmc::FASTMC_ISA {

enum class GruKind { kDmn, kAugru, kAgru };

// The GRU and its three gated variants. With a the attention gate and h' the new state:
//
//   r = sigmoid(x_r + u_r),   z = sigmoid(x_z + u_z),   n = tanh(x_n + r * u_n),   h' = h + a * s * (n - h)
//
//   Kind    s (`update_weight`)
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
template <GruKind kKind>
struct GruCell {
  static constexpr bool kHasUpdateGate = kKind != GruKind::kAgru, kAddsProjections = false, kHasCellState = false;
  static constexpr char kMaskName[] = "GRU: mask";
  static constexpr int kBlocks = kHasUpdateGate ? 3 : 2;
  // A record holds h, n, u_n, and then r and z end to end.
  enum Slot { kPreviousHidden, kCandidate, kHiddenTerm, kSigmoids, kSlots = kSigmoids + kBlocks - 1 };

  static FASTMC_INLINE Vec update_weight(const CellStep& s, int64_t i) {
    if constexpr (!kHasUpdateGate) return splat(1);
    const Vec update_gate = load(s.slot(kSigmoids) + s.hidden_size + i);
    return kKind == GruKind::kAugru ? update_gate : 1 - update_gate;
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
        const Vec update_grad = gate_terms * s.gate * (kKind == GruKind::kAugru ? 1 - weight : weight - 1);
        store(s.input_proj + s.hidden_size + i, update_grad);
        store(s.hidden_proj + s.hidden_size + i, update_grad);
      }
      store(s.input_proj + candidate_block + i, preactivation_grad);
      store(s.hidden_proj + candidate_block + i, preactivation_grad * reset_gate);
    }
    return gate_grad;
  }
};

FASTMC_CELL("gru", GruCell<GruKind::kDmn>);
FASTMC_CELL("dmn", GruCell<GruKind::kDmn>);
FASTMC_CELL("augru", GruCell<GruKind::kAugru>);
FASTMC_CELL("agru", GruCell<GruKind::kAgru>);

}  // namespace fastmc::FASTMC_ISA
