// The calls into the CUDA runtime. Each is checked, and none waits for the device or allocates.
#pragma once

#include <cstdint>

#include "cuda/kernels.h"
#include "cuda/problem.h"

namespace fastmc::gpu {

struct Device {
  int index;
  int architecture;  // of the code that it runs, such as 80, which may be older than the device
  int multiprocessors;
};

// Where launches go.
struct Queue {
  Device device;
  void* stream;
  const char* op;  // that an error names
};

// These throw std::runtime_error with the runtime's reason.
Device probe(int index);
void launch(const Kernel& kernel, int64_t blocks, const Problem& problem, const Queue& queue);

int runtime_version();

}  // namespace fastmc::gpu
