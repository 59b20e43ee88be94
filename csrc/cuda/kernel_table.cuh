// The kernels' entry point, and its instantiation for every role and width. Each .cu file includes this for one kind of
// arithmetic. Masks, offsets, dropout and layouts are run-time options, so they add no instantiations.
#pragma once

#include <cstddef>
#include <utility>

#include "cuda/backward.cuh"
#include "cuda/decode.cuh"
#include "cuda/forward.cuh"
#include "cuda/tiling.cuh"

namespace fastmc::gpu {

// The class that implements a role.
template <Role kRole, class T>
using BlockFor = std::conditional_t<
    kRole == kDecode, Decode<T>,
    std::conditional_t<kRole == kForward || kRole == kTallForward, Forward<T>,
                       std::conditional_t<kRole == kQueryGrad || kRole == kTallQueryGrad, QueryGrad<T>, KeyGrad<T>>>>;

// The second launch bound asks for only one block on a multiprocessor. Without it, ptxas spills a few registers to fit
// more blocks.
template <class Math, Role kRole, int kWidth>
__global__ void __launch_bounds__(Tiling<Math, kRole, kWidth>::kThreads, 1)
    attention(const Params __grid_constant__ params) {
  using T = Tiling<Math, kRole, kWidth>;
  if constexpr (T::kCompiled) {
    using Block = BlockFor<kRole, T>;
    const Tile tile = Block::tile(params);
    if (tile.origin.first >= tile.end) return;
    Block(params, *static_cast<typename Block::Shared*>(ptx::shared_memory()), tile).run();
  } else {
    __trap();  // the host never launches a tensor-core kernel before sm_80
  }
}

template <class Math, Role kRole, int kWidth>
Kernel kernel_for() {
  if constexpr (shape_of<Math>(kRole, kWidth).warps == 0) {
    return {};
  } else {
    using T = Tiling<Math, kRole, kWidth>;
    using Shared = typename BlockFor<kRole, T>::Shared;
    static_assert(sizeof(Shared) <= (Math::kTensorCores ? 99 : 64) * 1024);
    static_assert(offsetof(Shared, scratch) + sizeof(Shared::scratch) == sizeof(Shared), "scratch must come last");
    // On tensor cores, scratch serves only tensors of the scores' shape, so other calls are launched without it.
    const int optional_bytes = Math::kTensorCores ? int(sizeof(Shared::scratch)) : 0;
    const int required_bytes = int(sizeof(Shared)) - optional_bytes;
    return {reinterpret_cast<const void*>(attention<Math, kRole, kWidth>), T::kThreads, T::kBlockRows, required_bytes,
            T::kTall ? required_bytes : required_bytes + optional_bytes};
  }
}

template <class Math, int... kIndex>
KernelTable kernel_table(std::integer_sequence<int, kIndex...>) {
  return {kernel_for<Math, Role(kIndex % kRoleCount), kWidths[kIndex / kRoleCount]>()...};
}

template <class Math>
const KernelTable& kernel_table() {
  static const KernelTable table = kernel_table<Math>(std::make_integer_sequence<int, kWidthCount * kRoleCount>());
  return table;
}

}  // namespace fastmc::gpu
