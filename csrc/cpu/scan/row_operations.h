// The instructions of a traced cell that treat each row by itself. runtime/scan_code.h lists them.
#pragma once

#include "cpu/runtime/scan_code.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// A matrix for each space. Row 0 of each is the first row that an instruction works on.
struct Spaces {
  Matrix at[kSpaceCount];

  Matrix operator[](const ScanOperand& operand) const {
    return operand.space == kNoSpace ? Matrix{} : at[operand.space].from_column(operand.column);
  }
};

inline bool is_row_operation(const ScanInstruction& instruction) {
  return instruction.operation <= ScanOperation::sum_rows;
}

// Runs the instructions from `begin` up to `end` on `rows` rows. Each reads and writes whole vectors, so the assembler
// leaves room after every value.
void run_row_operations(const ScanInstruction* begin, const ScanInstruction* end, const Spaces& spaces, int64_t rows,
                        const int32_t* lists);

}  // namespace fastmc::FASTMC_ISA
