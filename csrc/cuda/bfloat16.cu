#include "cuda/kernel_table.cuh"
#include "cuda/tensor_cores.cuh"

namespace fastmc::gpu {

const KernelTable& bfloat16_kernels() { return kernel_table<TensorCores<__nv_bfloat16>>(); }

}  // namespace fastmc::gpu
