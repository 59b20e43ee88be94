// Transparent huge pages for very large outputs. The allocator maps such a tensor afresh on every call, and faulting it
// in 4 KB at a time takes longer than the kernel that fills it. Many systems use huge pages only after madvise.
#pragma once

#include <sys/mman.h>

#include "common/view.h"

namespace fastmc {

// Requests huge pages for a dense tensor that is about to be written. If the system refuses, only speed is lost.
inline void ask_for_huge_pages(const View& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kMinBytes = 32 << 20;  // glibc reuses smaller blocks
  uintptr_t bytes = item_size(tensor.dtype);
  for (int i = 0; i < tensor.rank; ++i) bytes *= tensor.size[i];
  if (bytes < kMinBytes) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastmc
