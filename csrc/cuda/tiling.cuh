// How each kernel divides its work.
//
// A block owns some rows, which stay in shared memory, and streams the other sequence past them a step at
// a time. The rows are queries, except in the kernel for the gradients of keys and values.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/kernels.h"

namespace fastmc::gpu {

struct Shape {
  int warps = 0, warp_rows = 0, step = 0;
  // Warps with the same rows. In decoding they divide each step, and otherwise the columns of the result.
  int sharers = 1;
};

// These fit the 99 KB of sm_86. Up to width 64 two blocks do, unless the call has a tensor of the scores' shape.
// At width 256, two accumulators of 16 whole rows would need every register.
// clang-format off
constexpr Shape kTensorCoreShapes[kRoleCount][kWidthCount] = {
    // width 32      64              128             256
    {{4, 16, 64},    {4, 16, 64},    {4, 16, 32},    {4, 16, 16}},     // kForward
    {{4, 16, 64},    {4, 16, 64},    {4, 16, 32},    {2, 16, 16}},     // kQueryGrad
    {{4, 16, 64},    {4, 16, 32},    {4, 16, 32},    {4, 16, 16, 2}},  // kKeyGrad
    {{},             {4, 32, 64},    {4, 32, 32},    {}},              // kTallForward
    {{},             {4, 32, 32},    {},             {}},              // kTallQueryGrad
    {{},             {4, 32, 32},    {},             {}},              // kTallKeyGrad
    {{4, 16, 64, 4}, {4, 16, 64, 4}, {4, 16, 64, 4}, {2, 16, 32, 2}},  // kDecode
};

// These fit the 64 KB of sm_75.
constexpr Shape kFmaShapes[kRoleCount][kWidthCount] = {
    {{4, 16, 64},    {4, 16, 32},    {4, 8, 32},     {4, 4, 16}},      // kForward
    {{4, 16, 32},    {4, 16, 32},    {4, 8, 16},     {4, 4, 8}},       // kQueryGrad
    {{4, 16, 32},    {4, 16, 32},    {4, 8, 16},     {4, 4, 8}},       // kKeyGrad
    {}, {}, {},
    {{4, 4, 64, 4},  {4, 4, 64, 4},  {4, 4, 32, 4},  {2, 4, 16, 2}},   // kDecode
};
// clang-format on

template <class Math>
constexpr Shape shape_of(Role role, int width) {
  int index = 0;
  while (kWidths[index] != width) ++index;
  return (Math::kTensorCores ? kTensorCoreShapes : kFmaShapes)[role][index];
}

// `Math` is TensorCores or Fma.
template <class MathType, Role kRole, int kPaddedWidth>
struct Tiling {
  using Math = MathType;
  using Element = typename Math::Element;
  static constexpr bool kCompiled = ptx::kAmpere || !Math::kTensorCores;
  static constexpr bool kTall = kRole == kTallForward || kRole == kTallQueryGrad || kRole == kTallKeyGrad;

  static constexpr Shape kShape = shape_of<Math>(kRole, kPaddedWidth);
  static constexpr int kWidth = kPaddedWidth, kStages = Math::kStages;
  static constexpr int kWarps = kShape.warps, kThreads = kWarps * kWarpSize, kSharers = kShape.sharers;
  static constexpr int kWarpRows = kShape.warp_rows, kRows = kWarps / kSharers * kWarpRows;
  static constexpr int kStep = kShape.step;
  static constexpr int kWarpStep = kRole == kDecode ? kStep / kSharers : kStep;
  static constexpr int kWarpWidth = kRole == kDecode ? kWidth : kWidth / kSharers;

  using Scores = typename Math::template Scores<kWarpRows, kWarpStep>;
  using Sums = typename Math::template Sums<kWarpRows, kWarpWidth>;
  using WarpScratch = Scratch<kWarpRows, kWarpStep>;

  static constexpr int kVector = 16 / sizeof(Element);
  // A row of a tile. Math::at says where in it a column lies.
  using Row = Element[kWidth + Math::kRowPadding];

  static FASTMC_DEVICE int first_warp_row() { return warp() / kSharers * kWarpRows; }
  static FASTMC_DEVICE int share() { return warp() % kSharers; }
};

}  // namespace fastmc::gpu
