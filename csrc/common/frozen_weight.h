// A weight [out_features, in_features] that `fastmc.freeze` has packed. fastmc/weights/packing.py writes its memory.
#pragma once

#include <cstdint>
#include <vector>

#include "common/view.h"

namespace fastmc {

enum class WeightFormat { kFloat32, kFloat16, kBFloat16, kInt8 };

// A rectangle of the weight, which is packed by itself. Most weights have one. A kernel that multiplies by blocks of a
// weight's columns needs one for each block.
struct FrozenPart {
  int64_t first_row, rows, first_column, columns;
  // The strips (see cpu/matmul/strips.h), whose columns are the weight's rows. Each starts with kHeaderLines lines that
  // only int8 uses: the rows' scales, and the sums of their integers. Zeros pad the rest to whole tiles.
  static constexpr int64_t kHeaderLines = 2;
  float* strips;
  int64_t strip_stride;
  const float* column_scales;  // for int8
};

struct FrozenWeight {
  WeightFormat format;
  int dtype;  // a number for the dtype that the weight shows in Python, for its signature
  std::vector<FrozenPart> parts;
};

}  // namespace fastmc
