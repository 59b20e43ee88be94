#include "cuda/fma.cuh"
#include "cuda/kernel_table.cuh"

namespace fastmc::gpu {

const KernelTable& fma_kernels() { return kernel_table<Fma>(); }

}  // namespace fastmc::gpu
