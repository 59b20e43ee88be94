// Instantiates every kernel for one kind of arithmetic. Masks, offsets, dropout and layouts are run-time options.
#pragma once

#include <cstddef>
#include <utility>

#include "cuda/backward.cuh"
#include "cuda/decode.cuh"
#include "cuda/forward.cuh"
#include "cuda/tiling.cuh"

namespace fastmc::gpu {

template <Role kRole, class T>
using BlockFor = std::conditional_t<
    kRole == kDecode, Decode<T>,
    std::conditional_t<kRole == kForward || kRole == kTallForward, Forward<T>,
                       std::conditional_t<kRole == kQueryGrad || kRole == kTallQueryGrad, QueryGrad<T>, KeyGrad<T>>>>;

// Without the bound of one block, ptxas spills a few registers to fit more of them.
template <class Math, Role kRole, int kWidth>
__global__ void __launch_bounds__(Tiling<Math, kRole, kWidth>::kThreads, 1)
    attention(const Problem __grid_constant__ problem) {
  using T = Tiling<Math, kRole, kWidth>;
  if constexpr (T::kCompiled) {
    using Block = BlockFor<kRole, T>;
    const Tile tile = Block::tile(problem);
    if (tile.place.first >= tile.end) return;
    Block(problem, *static_cast<typename Block::Shared*>(ptx::shared_memory()), tile).run();
  } else {
    __trap();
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
    // Tensor cores need no scratch for the products themselves.
    const int spare = Math::kTensorCores ? int(sizeof(Shared::scratch)) : 0;
    const int least = int(sizeof(Shared)) - spare;
    return {reinterpret_cast<const void*>(attention<Math, kRole, kWidth>), T::kThreads, T::kRows, least,
            T::kTall ? least : least + spare};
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
