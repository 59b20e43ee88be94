// The table of compiled kernels, from which the host code chooses without including any device code.
#pragma once

#include <array>
#include <iterator>

namespace fastmc::gpu {

// The job of a kernel. A "tall" kernel gives each warp twice as many rows, which halves the reads of shared memory for
// each score. It has no registers left to handle tensors of the scores' shape.
enum Role { kForward, kQueryGrad, kKeyGrad, kTallForward, kTallQueryGrad, kTallKeyGrad, kDecode, kRoleCount };

// Kernels are compiled for these head widths. Other widths are padded with zeros to the next one, in shared memory
// only.
constexpr int kWidths[] = {32, 64, 128, 256};
constexpr int kWidthCount = int(std::size(kWidths));

struct Kernel {
  const void* function = nullptr;  // takes Params; null if the role has no kernel at this width
  int threads = 0;
  int rows = 0;              // the number that one block owns
  int shared_bytes = 0;      // for a call with no tensor of the scores' shape
  int max_shared_bytes = 0;  // for a call with one
};

using KernelTable = std::array<std::array<Kernel, kRoleCount>, kWidthCount>;

const KernelTable& float16_kernels();
const KernelTable& bfloat16_kernels();
const KernelTable& fma_kernels();  // these compute in float32, and read and write any dtype
Kernel merge_kernel();

}  // namespace fastmc::gpu
