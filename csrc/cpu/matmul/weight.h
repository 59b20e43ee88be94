// A weight W [out_features, in_features] in some format. A format is a way to store the weight together with the code
// that multiplies by it, and each has one source file in this folder. Everything else sees only the class Weight.
#pragma once

#include <new>

#include "cpu/runtime/division.h"
#include "cpu/runtime/team.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// One product with a weight: result = left * weight + addend. The addend may be empty, the result itself, or one row
// with a stride of 0.
struct Product {
  int64_t rows;
  Matrix left, result, addend;
  // Set this for every other step of a time loop. A weight that does not fit the cache is then taken from its end, so
  // that each product starts on the part that the previous one left there. It does not change the result.
  bool is_backwards;
};

// A weight lives in scratch memory, so it is never destroyed.
class Weight {
 public:
  // Computes one thread's share of the product's columns. An entry's bits depend on no other row.
  virtual void multiply(const Product& product, Share share) const = 0;

 protected:
  ~Weight() = default;
};

template <class Format, class... Arguments>
const Weight* new_weight(Scratch& scratch, Arguments... arguments) {
  return new (scratch.allocate<Format>(1)) Format(arguments...);
}

// Which product a weight is prepared for.
enum class Side {
  kForward,  // y = x W^T
  kBackward  // dx = dy W
};

// Each format prepares a weight for one call, by packing it or by noting where it lies.
const Weight* float32_weight(const View& weight, Side side, const WeightUse& use, Scratch& scratch);

// Returns one thread's share of `count` columns. Shares end on cache lines, so no two threads write the same line.
inline Positions share_of_columns(Share share, int64_t count) {
  constexpr int64_t kLineFloats = 16;
  const int64_t lines = ceil_div(count, kLineFloats), first = smaller(share.begin(lines) * kLineFloats, count);
  return first_rows(count).slice(first, share.end(lines) * kLineFloats - first);
}

// Cuts `all` into pieces of `size` positions and calls visit(piece) for each, last to first if `backwards`.
template <class Visit>
FASTMC_INLINE void for_each_piece(const Positions& all, int64_t size, bool backwards, Visit visit) {
  const int64_t count = ceil_div(all.count, size);
  for (int64_t i = 0; i < count; ++i) visit(all.slice((backwards ? count - 1 - i : i) * size, size));
}

constexpr int64_t kFewRows = 4;  // a product of at most this many rows is bound by memory

}  // namespace fastmc::FASTMC_ISA
