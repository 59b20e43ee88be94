// The size of the records that the recurrent time loop saves for backward, one for each kept step. Python allocates the
// saved tensor from these numbers, and recurrent/cell.h says what a record holds.
#pragma once

#include <stddef.h>

#include <cstdint>

namespace fastmc {

// The number of floats in a cache line, which is also the longest vector. The saved tensor starts with a header of one
// line. Python rounds each slot up to whole lines, which is enough for every instruction set.
constexpr int64_t kRecordLine = 16;

struct CellSummary {
  const char* name = nullptr;
  int record_slots = 0;  // A slot holds one float for each hidden unit.
};

}  // namespace fastmc
