#include "cuda/runtime.h"

#include <cuda_runtime_api.h>

#include <limits>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace fastmc::gpu {
namespace {

constexpr int kSharedBytesWithoutOptIn = 48 * 1024;

void check(cudaError_t status, const char* action, const char* op = nullptr) {
  if (status == cudaSuccess) return;
  const std::string prefix = op ? std::string(op) + ": " : "";
  throw std::runtime_error(prefix + action + " failed: " + cudaGetErrorString(status));
}

// This module has its own copy of the runtime. Torch's guard has chosen the device already, and restores
// the previous one, but on a new thread it may not have told the driver yet.
void select(int index) {
  int current = 0;
  check(cudaGetDevice(&current), "finding the current device");
  if (current != index) check(cudaSetDevice(index), "selecting the device");
}

// Lets a kernel use the most shared memory that it ever needs. The driver remembers that for each device, and
// asking it again would slow every launch.
void reserve_shared_memory(const Kernel& kernel, const Queue& queue) {
  const int device = queue.device.index;
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> reserved;
  const std::lock_guard lock(mutex);
  if (reserved.count({kernel.function, device})) return;
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.most_shared_bytes),
        "reserving shared memory", queue.op);
  reserved.insert({kernel.function, device});
}

}  // namespace

Device probe(int index) {
  select(index);
  // All kernels are built for the same architectures, so the smallest speaks for them.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, merge_kernel().function), "loading the kernels");
  Device device{index, attributes.ptxVersion, 0};
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index), "querying the device");
  return device;
}

void launch(const Kernel& kernel, int64_t blocks, const Problem& problem, const Queue& queue) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument(std::string(queue.op) + ": the call needs " + std::to_string(blocks) +
                                " blocks, but a launch takes fewer than 2**31: split the batch");
  }
  select(queue.device.index);
  const int shared_bytes = problem.has_score_tensor() ? kernel.most_shared_bytes : kernel.shared_bytes;
  if (shared_bytes > kSharedBytesWithoutOptIn) reserve_shared_memory(kernel, queue);
  void* arguments[] = {const_cast<Problem*>(&problem)};
  check(cudaLaunchKernel(kernel.function, dim3(unsigned(blocks)), dim3(kernel.threads), arguments, shared_bytes,
                         static_cast<cudaStream_t>(queue.stream)),
        "launching a kernel", queue.op);
}

int runtime_version() { return CUDART_VERSION; }

}  // namespace fastmc::gpu
