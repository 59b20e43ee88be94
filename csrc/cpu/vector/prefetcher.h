// Software prefetching that overlaps memory traffic with arithmetic. A kernel queues the rows that it will soon need,
// and the matrix products and transposes on that thread prefetch a little of the queue as they go. Without this, memory
// would be idle during the arithmetic, and the arithmetic units idle during each copy.
//
// There are two queues. Rows of tensors (`add`) are prefetched a few pieces before each register tile. Contiguous spans
// of scratch (`add_span`) are prefetched inside the micro-kernel's loop, a line or less at each iteration.
#pragma once

#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// A thread's products and transposes prefetch from the queues of its most recently created Prefetcher that is still
// alive.
class Prefetcher {
 public:
  static inline thread_local Prefetcher* active = nullptr;

  Prefetcher() : outer_(active) { active = this; }
  ~Prefetcher() { active = outer_; }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  // Queues rows of a tensor. This is only a hint: it ignores scattered rows or columns, and anything once the queue is
  // full.
  void add(const Plane& plane, const Positions& rows, int64_t width) {
    if (!plane || rows.index || rows.count == 0 || plane.column_bytes != item_size(plane.dtype)) return;
    if (ranges_end_ == ranges_ + kCapacity) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(plane.row(rows.first));
    const int64_t bytes = width * plane.column_bytes;
    *ranges_end_++ = plane.row_bytes == bytes ? RowRange{first, 0, bytes * rows.count, 1, 0}
                                              : RowRange{first, plane.row_bytes, bytes, rows.count, 0};
  }

  // Queues rows that a long series of products will need. These are prefetched so gradually that they never stall one.
  void add_span(Matrix matrix, int64_t rows) {
    if (spans_end_ == spans_ + kCapacity) return;
    *spans_end_++ = {reinterpret_cast<uintptr_t>(matrix[0]), reinterpret_cast<uintptr_t>(matrix[rows])};
  }

  // Removes the next `bytes` of the spans from the queue, and returns their address for the caller to prefetch. Returns
  // 0 when none are left.
  FASTMC_INLINE uintptr_t take_span(int64_t bytes) {
    if (next_span_ == spans_end_) return 0;
    const uintptr_t address = next_span_->next;
    next_span_ += (next_span_->next += bytes) >= next_span_->end;
    return address;
  }

  // Prefetches the next `pieces` of the queued rows into the L2 cache. A piece is four cache lines. More than a few
  // pieces at once stall the core.
  FASTMC_INLINE void fetch(int64_t pieces) {
    while (pieces > 0 && next_range_ != ranges_end_) {
      RowRange range = *next_range_;
      for (; pieces > 0 && range.rows > 0; --pieces, ++fetched_pieces_) {
        FASTMC_UNROLL
        for (int byte = 0; byte < kPieceBytes; byte += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(range.row + range.done + byte), 0, 2);
        }
        if ((range.done += kPieceBytes) >= range.bytes) range.done = 0, range.row += range.stride, --range.rows;
      }
      *next_range_ = range;
      next_range_ += range.rows == 0;
    }
  }

  // Prefetches until the first `bytes` of all the queued rows have been requested.
  void fetch_until(int64_t bytes) { fetch(bytes / kPieceBytes - fetched_pieces_); }
  void fetch_all() { fetch(INT64_MAX); }

 private:
  static constexpr int kCapacity = 8, kPieceBytes = 256;

  struct RowRange {
    uintptr_t row;
    int64_t stride, bytes, rows, done;  // `done` counts the bytes of the current row
  };

  struct Span {
    uintptr_t next, end;
  };

  Prefetcher* const outer_;
  Span spans_[kCapacity], *next_span_ = spans_, *spans_end_ = spans_;
  RowRange ranges_[kCapacity], *next_range_ = ranges_, *ranges_end_ = ranges_;
  int64_t fetched_pieces_ = 0;
};

}  // namespace fastmc::FASTMC_ISA
