// The size of the records that the recurrent time loop saves for backward, one for each kept step. Python allocates the
// saved tensor from these numbers, and kernels/cells.h says what a record holds.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace fastmc {

// The number of floats in a cache line, which is also the longest vector. The saved tensor starts with a header of one
// line. Python rounds each slot up to whole lines, which is enough for every instruction set.
constexpr int64_t kRecordLine = 16;

// The number of slots in a cell's record. A slot holds one float for each hidden unit.
constexpr int record_slots(Cell cell) { return cell == Cell::kLstm ? 6 : cell == Cell::kAgru ? 4 : 5; }

}  // namespace fastmc
