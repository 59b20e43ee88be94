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

// Makes a device current in this module's own copy of the runtime. Torch's device guard has already chosen the device,
// and restores the previous one later, but on a new thread it may not have told the driver yet.
void select_device(int index) {
  int current = 0;
  check(cudaGetDevice(&current), "finding the current device");
  if (current != index) check(cudaSetDevice(index), "selecting the device");
}

// Opts a kernel in to the most shared memory that it ever needs. This is done once for each kernel and device, because
// the driver remembers it and asking again would slow every launch.
void reserve_shared_memory(const Kernel& kernel, const LaunchContext& context) {
  const int device = context.device.index;
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> reserved;
  const std::lock_guard lock(mutex);
  if (reserved.count({kernel.function, device})) return;
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.max_shared_bytes),
        "reserving shared memory", context.op);
  reserved.insert({kernel.function, device});
}

}  // namespace

Device probe(int index) {
  select_device(index);
  // All kernels are built for the same architectures, so loading the smallest one shows whether they can run.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, merge_kernel().function), "loading the kernels");
  Device device{index, attributes.ptxVersion, 0};
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, index), "querying the device");
  return device;
}

void launch(const Kernel& kernel, int64_t blocks, const Params& params, const LaunchContext& context) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument(std::string(context.op) + ": the call needs " + std::to_string(blocks) +
                                " blocks, but a launch takes fewer than 2**31: split the batch");
  }
  select_device(context.device.index);
  const int shared_bytes = params.has_score_tensor() ? kernel.max_shared_bytes : kernel.shared_bytes;
  if (shared_bytes > kSharedBytesWithoutOptIn) reserve_shared_memory(kernel, context);
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernel(kernel.function, dim3(unsigned(blocks)), dim3(kernel.threads), arguments, shared_bytes,
                         static_cast<cudaStream_t>(context.stream)),
        "launching a kernel", context.op);
}

int runtime_version() { return CUDART_VERSION; }

}  // namespace fastmc::gpu
