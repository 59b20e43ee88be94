// The calls into the CUDA runtime. Each one's status is checked. None waits for the device or allocates, so all the
// launches can be captured in a CUDA graph.
#pragma once

#include <cstdint>

#include "cuda/kernels.h"
#include "cuda/params.h"

namespace fastmc::gpu {

struct Device {
  int index;
  int architecture;  // of the compiled code that the device runs, such as 80; the device itself may be newer
  int multiprocessors;
};

// The device and stream that a call's kernels are launched on.
struct LaunchContext {
  Device device;
  void* stream;
  const char* op;  // the op's name, for error messages
};

// These throw std::runtime_error with the runtime's reason.
Device probe(int index);
void launch(const Kernel& kernel, int64_t blocks, const Params& params, const LaunchContext& context);

int runtime_version();

}  // namespace fastmc::gpu
