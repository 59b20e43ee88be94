// The kernel that merges decoding's splits, by the formula in partials.cuh. A block takes one query of one head, and
// its threads divide the columns.
#include "cuda/kernels.h"
#include "cuda/partials.cuh"

namespace fastmc::gpu {

constexpr int kMergeThreads = 128;

__global__ void __launch_bounds__(kMergeThreads) merge_splits(const Params __grid_constant__ params) {
  const int row = int(blockIdx.x), query = row % params.queries, batch_head = row / params.queries;
  const int pitch = kPartialHeader + params.output.columns;
  const float* parts = params.partials + int64_t(row) * params.splits.value * pitch;
  for (int column = int(threadIdx.x); column < params.output.columns; column += kMergeThreads) {
    const Partial merged(parts, params.splits.value, pitch, column, params.exp2_scale);
    merged.finish(params, batch_head / params.heads, batch_head % params.heads, query, column);
  }
}

Kernel merge_kernel() { return {reinterpret_cast<const void*>(merge_splits), kMergeThreads, 1}; }

}  // namespace fastmc::gpu
