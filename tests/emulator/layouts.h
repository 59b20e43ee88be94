// The fragment layouts of mma.m16n8k16 and ldmatrix, which say which lane holds which element of a matrix.
// cute_check.cpp compares them with CuTe's.
//
// `element` counts through a lane's registers, and through each register from its low half to its high half.
#pragma once

namespace emulator {

struct Cell {
  int row, column;
};

// A is [16,16].
constexpr Cell mma_a(int lane, int element) {
  return {lane / 4 + element / 2 % 2 * 8, lane % 4 * 2 + element % 2 + element / 4 * 8};
}

// B is [16,8].
constexpr Cell mma_b(int lane, int element) { return {lane % 4 * 2 + element % 2 + element / 2 * 8, lane / 4}; }

// C is [16,8].
constexpr Cell mma_c(int lane, int element) { return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2}; }

// In ldmatrix.x4, `row` is the lane that gives the address, and `column` counts elements from there.
constexpr Cell ldmatrix(int lane, int element, bool transposed) {
  const int matrix = element / 2, across = lane % 4 * 2 + element % 2;
  return transposed ? Cell{8 * matrix + across, lane / 4} : Cell{8 * matrix + lane / 4, across};
}

}  // namespace emulator
