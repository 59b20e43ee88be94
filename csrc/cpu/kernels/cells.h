// The arithmetic of one step of each recurrent cell, for one sample.
//
// Projections hold their blocks end to end, as the weights do, so that a hidden size of 36 wastes a
// part of one vector and not of three. A vector may therefore run over the end of its block: such
// lanes are never used, and stores go in an order that repairs them.
//
// Forward leaves a record of the step: slots of `padded` floats, the first of them the old state.
// Each loop holds one transcendental, which keeps its chain short enough for iterations to overlap.
#pragma once

#include "common/calls.h"
#include "cpu/kernels/maths.h"
#include "cpu/records.h"

namespace fastmc::FASTMC_ISA {

struct Step {
  int64_t size, padded;
  float* record;
  float *hidden, *memory;  // the state in forward and its gradient in backward; only an LSTM has a memory
  // The projections of the input and of the old state, or their gradients. They are one buffer for
  // a cell that only ever adds them.
  float *from_input, *from_state;
  float gate;

  float* slot(int index) const { return record + index * padded; }
};

// n = tanh(x_n + r * u_n),  h += gate * share * (n - h)
// The share is 1 - z for the DMN, and for a plain GRU, whose gate is 1; z for AUGRU; and 1 for AGRU.
template <Cell kCell>
struct GruCell {
  static constexpr bool kHasUpdate = kCell != Cell::kAgru, kAddsProjections = false;
  static constexpr int kBlocks = kHasUpdate ? 3 : 2;
  enum Slot { kOld, kCandidate, kStateTerm, kSigmoids, kSlots = kSigmoids + kBlocks - 1 };
  static_assert(kSlots == record_slots(kCell));

  static FASTMC_INLINE Vec share(const Step& s, int64_t i) {
    if constexpr (!kHasUpdate) return splat(1);
    const Vec update = load(s.slot(kSigmoids) + s.size + i);
    return kCell == Cell::kAugru ? update : 1 - update;
  }

  static FASTMC_INLINE void open_gates(const Step& s) {
    for (int64_t i = 0; i < (kBlocks - 1) * s.size; i += kLanes) {
      store(s.slot(kSigmoids) + i, sigmoid(load(s.from_input + i) + load(s.from_state + i)));
    }
  }

  static FASTMC_INLINE void advance(const Step& s) {
    const int64_t last = (kBlocks - 1) * s.size;
    for (int64_t i = 0; i < s.size; i += kLanes) {
      const Vec old = load(s.hidden + i), state_term = load(s.from_state + last + i);
      const Vec candidate = tanh(load(s.from_input + last + i) + load(s.slot(kSigmoids) + i) * state_term);
      store(s.slot(kOld) + i, old);
      store(s.slot(kCandidate) + i, candidate);
      store(s.slot(kStateTerm) + i, state_term);
      store(s.hidden + i, old + s.gate * share(s, i) * (candidate - old));
    }
  }

  // Leaves in `hidden` the gradient that bypasses the weights. Summed over its lanes, the result is the gate's.
  static FASTMC_INLINE Vec backward(const Step& s) {
    const int64_t last = (kBlocks - 1) * s.size;
    Vec gate_grad{}, lost{};  // a compensated sum, since its terms mostly cancel
    for (int64_t i = s.padded - kLanes; i >= 0; i -= kLanes) {
      const Vec grad = load(s.hidden + i), candidate = load(s.slot(kCandidate) + i),
                reset = load(s.slot(kSigmoids) + i);
      const Vec part = share(s, i), pull = grad * (candidate - load(s.slot(kOld) + i)) * part;
      const Vec moved = grad * s.gate * part, new_grad = moved * (1 - candidate * candidate);
      const Vec reset_grad = new_grad * load(s.slot(kStateTerm) + i) * reset * (1 - reset);
      const Vec term = (first_lanes(s.size - i) ? pull : Vec{}) + lost, sum = gate_grad + term;
      lost = term - (sum - gate_grad);
      gate_grad = sum;
      store(s.hidden + i, grad - moved);
      store(s.from_input + i, reset_grad);
      store(s.from_state + i, reset_grad);
      if constexpr (kHasUpdate) {
        const Vec update_grad = pull * s.gate * (kCell == Cell::kAugru ? 1 - part : part - 1);
        store(s.from_input + s.size + i, update_grad);
        store(s.from_state + s.size + i, update_grad);
      }
      store(s.from_input + last + i, new_grad);
      store(s.from_state + last + i, new_grad * reset);
    }
    return gate_grad;
  }
};

// c = f * c + i * g,  h = o * tanh(c)
struct LstmCell {
  static constexpr bool kAddsProjections = true;
  static constexpr int kBlocks = 4;
  enum Slot { kOld, kOldMemory, kCandidate, kOutputGate, kSigmoids, kSlots = kSigmoids + 2 };
  static_assert(kSlots == record_slots(Cell::kLstm));

  static FASTMC_INLINE void open_gates(const Step& s) {
    const float* sums = s.from_state;
    for (int64_t i = 0; i < 2 * s.size; i += kLanes) store(s.slot(kSigmoids) + i, sigmoid(load(sums + i)));
    for (int64_t i = 0; i < s.size; i += kLanes) store(s.slot(kCandidate) + i, tanh(load(sums + 2 * s.size + i)));
    for (int64_t i = 0; i < s.size; i += kLanes) store(s.slot(kOutputGate) + i, sigmoid(load(sums + 3 * s.size + i)));
  }

  static FASTMC_INLINE Vec new_memory(const Step& s, int64_t i, Vec old) {
    return load(s.slot(kSigmoids) + s.size + i) * old + load(s.slot(kSigmoids) + i) * load(s.slot(kCandidate) + i);
  }

  static FASTMC_INLINE void advance(const Step& s) {
    for (int64_t i = 0; i < s.size; i += kLanes) {
      const Vec old = load(s.memory + i), memory = new_memory(s, i, old);
      store(s.slot(kOld) + i, load(s.hidden + i));
      store(s.slot(kOldMemory) + i, old);
      store(s.memory + i, memory);
      store(s.hidden + i, load(s.slot(kOutputGate) + i) * tanh(memory));
    }
  }

  static FASTMC_INLINE Vec backward(const Step& s) {
    for (int64_t i = s.padded - kLanes; i >= 0; i -= kLanes) {
      const Vec input_gate = load(s.slot(kSigmoids) + i), forget_gate = load(s.slot(kSigmoids) + s.size + i);
      const Vec candidate = load(s.slot(kCandidate) + i), output_gate = load(s.slot(kOutputGate) + i);
      const Vec old = load(s.slot(kOldMemory) + i), tanh_c = tanh(new_memory(s, i, old)), grad = load(s.hidden + i);
      const Vec memory_grad = load(s.memory + i) + grad * output_gate * (1 - tanh_c * tanh_c);
      store(s.hidden + i, Vec{});
      store(s.memory + i, memory_grad * forget_gate);
      store(s.from_state + i, memory_grad * candidate * input_gate * (1 - input_gate));
      store(s.from_state + s.size + i, memory_grad * old * forget_gate * (1 - forget_gate));
      store(s.from_state + 2 * s.size + i, memory_grad * input_gate * (1 - candidate * candidate));
      store(s.from_state + 3 * s.size + i, grad * tanh_c * output_gate * (1 - output_gate));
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
