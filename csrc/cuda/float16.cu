#include "cuda/kernel_table.cuh"
#include "cuda/tensor_cores.cuh"

namespace fastmc::gpu {

const KernelTable& float16_kernels() { return kernel_table<TensorCores<__half>>(); }

}  // namespace fastmc::gpu
