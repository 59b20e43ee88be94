#pragma once

#include "cpu/recurrent/cell.h"

namespace fastmc::FASTMC_ISA {

// The cell of torch's RNN. With p = x + u:
//
//   h' = tanh(p),   dp = dh' * (1 - h'^2)        or        h' = relu(p),   dp = dh' where h' > 0
template <bool kIsRelu>
struct ElmanCell {
  static constexpr bool kAddsProjections = true, kHasCellState = false;
  static constexpr char kMaskName[] = "RNN: mask";
  enum Slot { kPreviousHidden, kNewHidden, kSlots };

  static FASTMC_INLINE void compute_gates(const CellStep&) {}

  static FASTMC_INLINE void update_state(const CellStep& s) {
    for (int64_t i = 0; i < s.hidden_size; i += kLanes) {
      const Vec sum = load(s.hidden_proj + i), hidden = kIsRelu ? max(Vec{}, sum) : tanh(sum);
      store(s.slot(kPreviousHidden) + i, load(s.hidden + i));
      store(s.slot(kNewHidden) + i, hidden);
      store(s.hidden + i, hidden);
    }
  }

  static FASTMC_INLINE Vec backward(const CellStep& s) {
    for (int64_t i = 0; i < s.hidden_size; i += kLanes) {
      const Vec grad = load(s.hidden + i), hidden = load(s.slot(kNewHidden) + i);
      store(s.hidden_proj + i, kIsRelu ? (hidden <= 0 ? Vec{} : grad) : grad * (1 - hidden * hidden));
      store(s.hidden + i, Vec{});
    }
    return Vec{};
  }
};

FASTMC_CELL("rnn_tanh", ElmanCell<false>);
FASTMC_CELL("rnn_relu", ElmanCell<true>);

}  // namespace fastmc::FASTMC_ISA
