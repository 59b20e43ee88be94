// Rows that a thread will soon need, fetched a few lines at a time between the tiles of its products
// and transposes. Memory would otherwise stand idle during the arithmetic, and the arithmetic during
// each copy.
#pragma once

#include "cpu/kernels/rows.h"

namespace fastmc::FASTMC_ISA {

// A thread serves the Lookahead that it made last, for as long as that lives.
class Lookahead {
 public:
  static inline thread_local Lookahead* active = nullptr;

  Lookahead() : outer_(active) { active = this; }
  ~Lookahead() { active = outer_; }
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  // Only a hint: scattered rows or columns are left out, as is whatever exceeds the capacity.
  void add(const Plane& plane, const Positions& rows, int64_t width) {
    if (!plane || rows.index || rows.count == 0 || plane.column_bytes != item_size(plane.dtype)) return;
    if (end_ == runs_ + kCapacity) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(plane.row(rows.first));
    const int64_t bytes = width * plane.column_bytes;
    *end_++ = plane.row_bytes == bytes ? Run{first, 0, bytes * rows.count, 1, 0}
                                       : Run{first, plane.row_bytes, bytes, rows.count, 0};
  }

  // Rows that a long run of products will need. Each term of a product fetches a little, which never stalls it.
  void add_steadily(Matrix matrix, int64_t rows) {
    if (last_span_ == spans_ + kCapacity) return;
    *last_span_++ = {reinterpret_cast<uintptr_t>(matrix[0]), reinterpret_cast<uintptr_t>(matrix[rows])};
  }

  // The address of the next `bytes` of those rows, which the caller fetches. 0 when none are left.
  FASTMC_INLINE uintptr_t take_steady(int64_t bytes) {
    if (span_ == last_span_) return 0;
    const uintptr_t address = span_->next;
    span_ += (span_->next += bytes) >= span_->end;
    return address;
  }

  // Starts to bring `pieces` of four lines into the second-level cache. More than a few at once would stall.
  FASTMC_INLINE void fetch(int64_t pieces) {
    while (pieces > 0 && next_ != end_) {
      Run run = *next_;
      for (; pieces > 0 && run.rows > 0; --pieces, ++fetched_) {
        FASTMC_UNROLL
        for (int byte = 0; byte < kPiece; byte += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(run.row + run.done + byte), 0, 2);
        }
        if ((run.done += kPiece) >= run.bytes) run.done = 0, run.row += run.stride, --run.rows;
      }
      *next_ = run;
      next_ += run.rows == 0;
    }
  }

  // Makes sure that the first `bytes` of all that was added are on their way.
  void reach(int64_t bytes) { fetch(bytes / kPiece - fetched_); }
  void finish() { fetch(INT64_MAX); }

 private:
  static constexpr int kCapacity = 8, kPiece = 256;

  struct Run {
    uintptr_t row;
    int64_t stride, bytes, rows, done;  // `done` counts the bytes of the current row
  };

  struct Span {
    uintptr_t next, end;
  };

  Lookahead* const outer_;
  Span spans_[kCapacity], *span_ = spans_, *last_span_ = spans_;
  Run runs_[kCapacity], *next_ = runs_, *end_ = runs_;
  int64_t fetched_ = 0;
};

}  // namespace fastmc::FASTMC_ISA
