// Joins the splits of a decoded cache. A block takes one query of one head, and a thread one column.
#include "cuda/kernels.h"
#include "cuda/partials.cuh"

namespace fastmc::gpu {

constexpr int kMergeThreads = 128;

__global__ void __launch_bounds__(kMergeThreads) merge_splits(const Problem __grid_constant__ problem) {
  const int row = int(blockIdx.x), query = row % problem.queries, matrix = row / problem.queries;
  const int pitch = kPartialHeader + problem.output.columns;
  const float* parts = problem.partials + int64_t(row) * problem.splits.value * pitch;
  for (int column = int(threadIdx.x); column < problem.output.columns; column += kMergeThreads) {
    const Partial joined(parts, problem.splits.value, pitch, column, problem.unit);
    joined.finish(problem, matrix / problem.heads, matrix % problem.heads, query, column);
  }
}

Kernel merge_kernel() { return {reinterpret_cast<const void*>(merge_splits), kMergeThreads, 1}; }

}  // namespace fastmc::gpu
