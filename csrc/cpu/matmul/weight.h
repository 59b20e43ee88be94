// A weight W [out_features, in_features] in some format. A format is a way to store the weight together with the code
// that multiplies by it, and each has one source file in this folder. Everything else sees only the class Weight.
#pragma once

#include <new>

#include "common/frozen_weight.h"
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

  // The same product for the result's columns from `first` on.
  Product from_column(int64_t first) const {
    return {rows, left, result.from_column(first), addend.data ? addend.from_column(first) : addend, is_backwards};
  }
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
const Weight* rounded_weight(const View& weight, Side side, int terms, Scratch& scratch);

// The last step of rounded_weight, for strips that are ready.
const Weight* rounded_strips(int terms, Matrix strips, int64_t columns, int64_t depth, Scratch& scratch);

// These are for a weight that is already packed. They compute the columns for `rows` of the part, whose first is a
// multiple of 16. The first function serves the three floating formats.
const Weight* frozen_float_weight(WeightFormat format, const FrozenPart& part, Positions rows, Scratch& scratch);
const Weight* frozen_int8_weight(const FrozenPart& part, Positions rows, Scratch& scratch);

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

// Calls visit(columns, product) for pieces of one thread's share of `count` columns, with the product moved to each
// piece. `words` is the size of a column. The pieces matter only for a weight that exceeds the cache: see is_backwards.
template <class Visit>
FASTMC_INLINE void for_each_piece_of_share(const Product& product, Share share, int64_t count, int64_t words,
                                           Visit visit) {
  const Positions columns = share_of_columns(share, count);
  const int64_t size = product.is_backwards && exceeds_cache(columns.count * words) ? 128 : count;
  for_each_piece(columns, size, true, [&](const Positions& piece) { visit(piece, product.from_column(piece.first)); });
}

constexpr int64_t kFewRows = 4;  // a product of at most this many rows is bound by memory

}  // namespace fastmc::FASTMC_ISA
