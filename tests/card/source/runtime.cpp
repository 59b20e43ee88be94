// The functions of the CUDA runtime that torch calls. Preloading the library puts them in front of the real ones.
//
// All work is done by the time a call returns, so streams and events have nothing to wait for.
#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "machine.h"

extern "C" {
int architecture = 80;
int capturing = 0;  // Whether streams claim that a graph is being captured. None ever is.
}

namespace {

constexpr size_t GAP = 512;  // the alignment of torch's allocator, and the least distance between two tensors
constexpr size_t MEMORY_BYTES = size_t(16) << 30;
using Clock = std::chrono::steady_clock;

std::mutex& lock = *new std::mutex;  // Neither is ever destroyed, since tensors may outlive this library's statics.
std::map<uint64_t, uint64_t>& storages = *new std::map<uint64_t, uint64_t>;

template <class T, class Value>
cudaError_t answer(T* result, Value value) {
  *result = T(value);
  return cudaSuccess;
}

Clock::time_point& time_of(cudaEvent_t event) { return *reinterpret_cast<Clock::time_point*>(event); }

}  // namespace

std::pair<uint64_t, uint64_t> storage_before(uint64_t address) {
  const std::lock_guard guard(lock);
  auto after = storages.upper_bound(address);
  if (after == storages.begin()) return {0, 0};
  return *--after;
}

extern "C" {

// Torch's caching is switched off, so each tensor comes from here. The simulator thus knows its bounds.
cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (!(*data = aligned_alloc(GAP, (bytes / GAP + 2) * GAP))) return cudaErrorMemoryAllocation;
  memset(*data, POISON, bytes);
  const std::lock_guard guard(lock);
  storages[uint64_t(*data)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  const std::lock_guard guard(lock);
  storages.erase(uint64_t(data));
  free(data);
  return cudaSuccess;
}

uint64_t allocated_bytes() {
  const std::lock_guard guard(lock);
  uint64_t total = 0;
  for (const auto& [start, bytes] : storages) total += bytes;
  return total;
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return cudaMalloc(data, bytes); }
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) { return answer(unused, *total = MEMORY_BYTES); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void*) {
  return answer(found, cudaPointerAttributes{});
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  memset(to, value, bytes);
  return cudaSuccess;
}

// The one device.

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  snprintf(device->name, sizeof device->name, "simulated sm_%d", architecture);
  device->major = architecture / 10;
  device->minor = architecture % 10;
  device->totalGlobalMem = MEMORY_BYTES;
  device->multiProcessorCount = 108;
  device->warpSize = 32;
  device->maxThreadsPerBlock = 1024;
  device->maxThreadsPerMultiProcessor = 2048;
  device->regsPerMultiprocessor = 65536;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = shared_limit;
  device->sharedMemPerMultiprocessor = shared_limit + 1024;
  device->maxGridSize[0] = 0x7FFFFFFF;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->l2CacheSize = 40 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrComputeCapabilityMajor) return answer(value, architecture / 10);
  return answer(value, attribute == cudaDevAttrComputeCapabilityMinor ? architecture % 10 : 1);
}

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* index) { return answer(index, 0); }
cudaError_t cudaSetDevice(int index) { return index ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

// Torch launches a kernel of its own only if torch_kernels.py has missed it.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  fputs("the simulated card lacks one of torch's own kernels\n", stderr);
  abort();
}

// Streams.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  static std::atomic<uintptr_t> last_handle = 0x1000;
  return answer(stream, last_handle += 64);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) { return answer(status, capturing); }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }

// An event holds the host's time.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, new Clock::time_point); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return answer(&time_of(event), Clock::now()); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  return answer(milliseconds, std::chrono::duration<float, std::milli>(time_of(to) - time_of(from)).count());
}
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &time_of(event);
  return cudaSuccess;
}

// The functions of the driver with which torch looks for a card. driver.cpp has Triton's.

int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return answer(count, 1); }
int cuDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, 1);
}
}
