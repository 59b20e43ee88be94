// The warp-wide instructions. Each one waits until all 32 lanes have reached it, and then runs once for the warp.
#pragma once

#include <cstdint>

namespace emulator {

void sync_warp();
uint32_t shuffle(uint32_t value, int source_lane);
uint32_t ballot(bool predicate);
void load_matrices(uint32_t* to, const void* row, bool transposed);
void mma(float* c, const uint32_t* a, const uint32_t* b, bool bfloat16);

}  // namespace emulator
