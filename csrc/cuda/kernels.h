// The compiled kernels, as the host sees them.
#pragma once

#include <array>
#include <iterator>

namespace fastmc::gpu {

// A tall kernel gives each warp twice the rows, which halves its reads of shared memory on long sequences.
// That leaves it no registers for tensors of the scores' shape.
enum Role { kForward, kQueryGrad, kKeyGrad, kTallForward, kTallQueryGrad, kTallKeyGrad, kDecode, kRoleCount };

// Heads are padded with zeros to the next of these, in shared memory alone.
constexpr int kWidths[] = {32, 64, 128, 256};
constexpr int kWidthCount = int(std::size(kWidths));

struct Kernel {
  const void* function = nullptr;  // takes a Problem; null if the role has no kernel at this width
  int threads = 0;
  int rows = 0;  // that a block owns
  int shared_bytes = 0;
  int most_shared_bytes = 0;  // with a tensor of the scores' shape
};

using KernelTable = std::array<std::array<Kernel, kRoleCount>, kWidthCount>;

const KernelTable& float16_kernels();
const KernelTable& bfloat16_kernels();
const KernelTable& fma_kernels();  // for any dtype
Kernel merge_kernel();

}  // namespace fastmc::gpu
