// The few functions of the CUDA runtime that the module calls, with the limits that the real ones enforce. A call to
// any other function fails to link, so nothing that allocates or waits, and would break graph capture, can slip in.
#include <cuda_runtime_api.h>

#include <map>
#include <vector>

#include "cuda/params.h"
#include "machine.h"

namespace {

using emulator::settings;

std::vector<emulator::Launch> launches;
// The shared memory that each kernel has opted in to, by device and function. It outlasts emulator_reset, because the
// module remembers its opt-ins for the life of the process.
std::map<std::pair<int64_t, const void*>, size_t> shared_opt_ins;
int opt_in_count = 0;
std::string last_fault;
using Interceptor = void (*)(const void* params, size_t bytes);
Interceptor interceptor = nullptr;

cudaError_t fail(std::string why) {
  last_fault = std::move(why);
  return cudaErrorLaunchFailure;
}

}  // namespace

extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorLaunchFailure) return last_fault.c_str();
  last_fault = "emulated error " + std::to_string(error);
  return last_fault.c_str();
}

cudaError_t cudaGetDevice(int* device) {
  *device = int(settings.current_device);
  return cudaError_t(settings.error);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= settings.device_count) return cudaErrorInvalidDevice;
  settings.current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = int(settings.multiprocessors);
  return attribute == cudaDevAttrMultiProcessorCount ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = int(settings.architecture);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  if (value > settings.shared_limit) return fail("more shared memory than the device has");
  shared_opt_ins[{settings.current_device, function}] = value;
  ++opt_in_count;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  const auto opt_in = shared_opt_ins.find({settings.current_device, function});
  if (grid.y * grid.z * block.y * block.z != 1) return fail("the emulator runs only one-dimensional launches");
  if (grid.x < 1 || grid.x > 0x7FFFFFFF || block.x < 1 || block.x > 1024) return fail("an invalid grid or block size");
  if (int64_t(shared_bytes) > settings.shared_limit) return fail("more shared memory than the device has");
  if (shared_bytes > (opt_in == shared_opt_ins.end() ? 48 * 1024 : opt_in->second)) {
    return fail("more shared memory than the kernel has asked for");
  }
  launches.push_back({reinterpret_cast<intptr_t>(function), grid.x, block.x, int64_t(shared_bytes),
                      reinterpret_cast<intptr_t>(stream), settings.current_device, 0, 0});
  if (interceptor) {
    interceptor(arguments[0], sizeof(fastmc::gpu::Params));
    return cudaSuccess;
  }
  const std::string fault = emulator::run_grid(launches.back(), arguments[0]);
  return fault.empty() ? cudaSuccess : fail(fault);
}

// The tests call the remaining functions through ctypes.
#pragma GCC visibility push(default)

emulator::Settings* emulator_reset() {
  launches.clear();
  interceptor = nullptr;
  return &(settings = {});
}

// Until the next reset, each launch hands its Params to this function, and no kernel runs.
void emulator_intercept(Interceptor function) { interceptor = function; }

// Returns how often cudaFuncSetAttribute has succeeded.
int emulator_opt_in_count() { return opt_in_count; }

int emulator_bank_conflicts() { return emulator::bank_conflicts; }

// Returns a launch since the last reset, or null if there have not been that many.
const emulator::Launch* emulator_launch(size_t index) { return index < launches.size() ? &launches[index] : nullptr; }

#pragma GCC visibility pop
}
