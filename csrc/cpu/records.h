// The size of what the time loop saves for its backward pass. Python allocates by these numbers.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace fastmc {

// Floats in a cache line, and in the widest vector. The saved tensor starts with a header of one line, and each
// slot of a record is a whole number of lines at most.
constexpr int64_t kRecordLine = 16;

// How many vectors of the hidden size a cell records at each step.
constexpr int record_slots(Cell cell) { return cell == Cell::kLstm ? 6 : cell == Cell::kAgru ? 4 : 5; }

}  // namespace fastmc
