// Asks Linux for huge pages under a large output.
#pragma once

#include <sys/mman.h>

#include "../job.h"

namespace structdrop {

// glibc maps an allocation of 32 MB afresh each time, and faulting it in 4 KB at a time takes longer than
// all the kernel's work. An output that is not the input spans `bytes` at least. It is only advice.
inline void prepare_output(const View& x, const View& y, uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kMappedAfresh = 32 << 20;
  if (bytes < kMappedAfresh || x.data == y.data) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(y.data), skipped = -address % kHugePage;
  madvise(reinterpret_cast<void*>(address + skipped), (bytes - skipped) & -kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace structdrop
