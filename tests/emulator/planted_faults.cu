// A small kernel that is right unless a fault is switched on, to show that the emulator notices each.
//
// It copies 256 floats to shared memory and writes them out reversed, so each warp reads the other's
// copies. Then it does the same for the next 256, in the same buffer.
#include <cuda_runtime_api.h>

#include <string_view>

#include "cuda/ptx.cuh"

namespace {

namespace ptx = fastmc::gpu::ptx;

constexpr int kThreads = 64, kTile = 4 * kThreads, kRounds = 2;

struct Reversal {
  const float* input;
  float* output;
  std::string_view fault;
};

__global__ void reverse(const Reversal __grid_constant__ task) {
  auto planted = [&](const char* name) { return task.fault == name; };
  float* tile = static_cast<float*>(ptx::shared_memory());
  const int thread = int(threadIdx.x);
  if (planted("early exit") && thread >= 32) return;
  if (planted("divergent shuffle") && thread % 2) __shfl_xor_sync(0xFFFFFFFF, 0, 1);
  for (int round = 0; round < kRounds; ++round) {
    const int shift = planted("misaligned copy") ? 1 : planted("global overrun") ? 4 : 0;
    ptx::copy_async(tile + 4 * thread, task.input + round * kTile + 4 * thread + shift, true);
    if (!planted("missing wait")) ptx::wait_for_copies();
    if (!planted("missing barrier after the copy")) __syncthreads();
    for (int i = 4 * thread; i < 4 * thread + 4; ++i) task.output[round * kTile + i] = tile[kTile - 1 - i];
    if (!planted("missing barrier before reuse")) __syncthreads();
  }
  ptx::wait_for_copies();
  if (planted("second warp reads early")) {  // a race that only one order of the warps loses
    if (thread == 0) tile[0] = task.output[0];
    if (thread == 32) task.output[0] = tile[0];
  }
  if (planted("abandoned copy")) ptx::copy_async(tile + 4 * thread, task.input, true);
  if (planted("shared overrun")) tile[thread + kTile - kThreads + 1] = 0;
}

}  // namespace

// Returns the launch's error, or an empty string.
extern "C" [[gnu::visibility("default")]] const char* run_reversal(const float* input, float* output,
                                                                   const char* fault) {
  Reversal task{input, output, fault};
  size_t shared_bytes = kTile * sizeof(float);
  if (task.fault == "short shared memory") shared_bytes -= 16;
  if (task.fault == "no opt-in") shared_bytes = 48 * 1024 + 1;
  void* arguments[] = {&task};
  const cudaError_t status =
      cudaLaunchKernel(reinterpret_cast<const void*>(reverse), task.fault == "empty grid" ? 0 : 1, kThreads, arguments,
                       shared_bytes, nullptr);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}
