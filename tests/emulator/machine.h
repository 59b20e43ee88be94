// The interface of the emulated device, which scheduler.cpp implements. device.py mirrors Settings and Launch with
// ctypes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace emulator {

struct Settings {
  int64_t reverse = 0;  // run blocks, warps and lanes from last to first
  int64_t architecture = 80;
  int64_t multiprocessors = 84;
  int64_t shared_limit = 99 * 1024;  // for a block, as on sm_86
  int64_t device_count = 1;
  int64_t current_device = 0;
  int64_t error = 0;  // a cudaError_t for every call into the runtime to return
};

struct Launch {
  int64_t function, blocks, threads, shared_bytes, stream, device;
  int64_t mma_count;     // mma instructions, counted once for each warp
  int64_t bytes_copied;  // bytes that cp.async read from global memory
};

extern Settings settings;
extern int bank_conflicts;  // counts the matrices that ldmatrix could not have read in one pass

// A kernel takes one struct, which `__grid_constant__` turns into a reference.
using KernelFunction = void (*)(const void*);

// Runs a grid and fills in the launch's counts. Returns a description of the first fault, or an empty string.
std::string run_grid(Launch& launch, const void* argument);

// Everything below is for the emulated thread that is running.

struct Index {
  unsigned x;
};
extern Index thread_index, block_index;

// Abandons the launch.
[[noreturn]] void fault(const char* what);

void block_barrier();

// Waits until every lane of the warp has made this call with the same `operation`, which then runs once
// on all their `operands`.
using WarpOperation = void (*)(void* const* operands);
void warp_collective(WarpOperation operation, void* operands);

void* shared_memory();
// Faults unless `address` starts 16 aligned bytes within the block's shared memory.
void check_shared_vector(const void* address);
// These are cp.async, which writes zeros if `from` is null, and its wait.
void start_copy(void* to, const void* from);
void complete_copies();
Launch& current_launch();

}  // namespace emulator
