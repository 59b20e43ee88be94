// A very large tensor is always freshly mapped, and faulting it in 4 KB at a time costs more than the
// kernel that fills it. Many systems give huge pages only to those who ask.
#pragma once

#include <sys/mman.h>

#include "common/view.h"

namespace fastmc {

// For a dense tensor that is about to be written. A refusal is harmless.
inline void ask_for_huge_pages(const View& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kAlwaysMapped = 32 << 20;  // glibc reuses smaller blocks
  uintptr_t bytes = item_size(tensor.dtype);
  for (int i = 0; i < tensor.rank; ++i) bytes *= tensor.size[i];
  if (bytes < kAlwaysMapped) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastmc
