// The tile sizes of each kernel, and the vocabulary that all the kernels share.
//
// A thread block owns a tile of rows, which stays in shared memory, and streams the other sequence past it in chunks.
// These are FlashAttention's M and N blocks. The rows are queries and the chunks are keys and values, except in the
// kernel for dK and dV, where it is the other way round. A warp computes one score tile at a time: its own rows against
// one chunk.
//
// Throughout the kernels, the template parameter `T` is a `Tiling`.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/kernels.h"

namespace fastmc::gpu {

struct TileShape {
  int warps = 0;       // in a block; 0 if there is no such kernel
  int warp_rows = 0;   // rows that one warp owns
  int chunk_size = 0;  // positions in a chunk
  // The number of warps that own the same rows. In decoding they divide each chunk among them, and otherwise the
  // columns of the result.
  int warps_per_row = 1;
};

// Each entry is {warps, warp_rows, chunk_size, warps_per_row}.
//
// These tiles fit the 99 KB of shared memory of sm_86. Up to width 64, two blocks fit, unless the call has a tensor of
// the scores' shape. At width 256, the dK and dV accumulators of 16 whole rows would need every register, so two warps
// share them.
// clang-format off
constexpr TileShape kTensorCoreShapes[kRoleCount][kWidthCount] = {
    // width 32      64              128             256
    {{4, 16, 64},    {4, 16, 64},    {4, 16, 32},    {4, 16, 16}},     // kForward
    {{4, 16, 64},    {4, 16, 64},    {4, 16, 32},    {2, 16, 16}},     // kQueryGrad
    {{4, 16, 64},    {4, 16, 32},    {4, 16, 32},    {4, 16, 16, 2}},  // kKeyGrad
    {{},             {4, 32, 64},    {4, 32, 32},    {}},              // kTallForward
    {{},             {4, 32, 32},    {},             {}},              // kTallQueryGrad
    {{},             {4, 32, 32},    {},             {}},              // kTallKeyGrad
    {{4, 16, 64, 4}, {4, 16, 64, 4}, {4, 16, 64, 4}, {2, 16, 32, 2}},  // kDecode
};

// These tiles fit the 64 KB of sm_75.
constexpr TileShape kFmaShapes[kRoleCount][kWidthCount] = {
    // width 32      64              128             256
    {{4, 16, 64},    {4, 16, 32},    {4, 8, 32},     {4, 4, 16}},      // kForward
    {{4, 16, 32},    {4, 16, 32},    {4, 8, 16},     {4, 4, 8}},       // kQueryGrad
    {{4, 16, 32},    {4, 16, 32},    {4, 8, 16},     {4, 4, 8}},       // kKeyGrad
    {}, {}, {},                                                        // no tall kernels
    {{4, 4, 64, 4},  {4, 4, 64, 4},  {4, 4, 32, 4},  {2, 4, 16, 2}},   // kDecode
};
// clang-format on

template <class Math>
constexpr TileShape shape_of(Role role, int width) {
  int index = 0;
  while (kWidths[index] != width) ++index;
  return (Math::kTensorCores ? kTensorCoreShapes : kFmaShapes)[role][index];
}

// The compile-time sizes and types of one kernel. `MathType` is TensorCores or Fma.
template <class MathType, Role kRole, int kPaddedWidth>
struct Tiling {
  using Math = MathType;
  using Element = typename Math::Element;
  // The tensor-core kernels are compiled as stubs for architectures before sm_80.
  static constexpr bool kCompiled = ptx::kAmpere || !Math::kTensorCores;
  static constexpr bool kTall = kRole == kTallForward || kRole == kTallQueryGrad || kRole == kTallKeyGrad;

  static constexpr TileShape kShape = shape_of<Math>(kRole, kPaddedWidth);
  static constexpr int kWidth = kPaddedWidth, kStages = Math::kStages;
  static constexpr int kWarps = kShape.warps, kThreads = kWarps * kWarpSize, kWarpsPerRow = kShape.warps_per_row;
  static constexpr int kWarpRows = kShape.warp_rows, kBlockRows = kWarps / kWarpsPerRow * kWarpRows;
  static constexpr int kChunkSize = kShape.chunk_size;
  // A warp's score tile is [kWarpRows,kWarpChunkSize], and its part of the result is [kWarpRows,kWarpWidth].
  static constexpr int kWarpChunkSize = kRole == kDecode ? kChunkSize / kWarpsPerRow : kChunkSize;
  static constexpr int kWarpWidth = kRole == kDecode ? kWidth : kWidth / kWarpsPerRow;

  using Scores = typename Math::template Scores<kWarpRows, kWarpChunkSize>;
  using Accumulator = typename Math::template Accumulator<kWarpRows, kWarpWidth>;
  using WarpScratch = Scratch<kWarpRows, kWarpChunkSize>;

  static constexpr int kVectorSize = 16 / sizeof(Element);  // elements in one 16-byte load
  // One row of a tile in shared memory. Index it through Math::at, because it may be swizzled.
  using Row = Element[kWidth + Math::kRowPadding];

  static FASTMC_DEVICE int first_warp_row() { return warp() / kWarpsPerRow * kWarpRows; }
  // Returns this warp's index among those that own the same rows.
  static FASTMC_DEVICE int warp_in_row() { return warp() % kWarpsPerRow; }
};

}  // namespace fastmc::gpu
