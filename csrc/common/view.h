// View is a tensor as the native kernels see it: an address, a dtype, sizes and strides. Python owns the memory.
#pragma once

#include <cstdint>

namespace fastmc {

// kFrozen marks a weight that `fastmc.freeze` has packed, which only the CPU's `Linear` can read. The view's `data` is
// then a FrozenWeight, its strides are 0, and size[2] and size[3] are the row and the column at which it starts.
enum class DType : int32_t { kFloat32, kFloat16, kBFloat16, kBool, kInt64, kInt32, kFrozen };

constexpr int kMaxRank = 4;

// An absent tensor has rank 0. An empty one has its rank and sizes, but may have no address.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int32_t rank = 0;
  int64_t size[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // in elements; 0 where expanded

  constexpr bool present() const { return rank != 0; }
};

constexpr int64_t item_size(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kInt64 ? 8 : dtype == DType::kBool ? 1 : 2;
}

// Returns `count` entries along one dimension, starting at `first`, as torch.narrow does.
static inline View narrow(View view, int dim, int64_t first, int64_t count) {
  if (view.data) view.data = static_cast<char*>(view.data) + first * view.stride[dim] * item_size(view.dtype);
  if (view.dtype == DType::kFrozen) view.size[2 + dim] += first;
  if (view.present()) view.size[dim] = count;
  return view;
}

}  // namespace fastmc
