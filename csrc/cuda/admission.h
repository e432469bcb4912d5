// Keeps a kernel from running until structdrop/_backends/first_use.py has admitted it.
#pragma once

#include "../job.h"

namespace structdrop {

inline void anchor() {}

// A kernel's number is its distance from the anchor, which is the same wherever this binary is loaded.
template <class Kernel> void require_admitted(const int64_t* admitted, Kernel kernel) {
  if (!admitted) return;
  const int64_t number = reinterpret_cast<intptr_t>(kernel) - reinterpret_cast<intptr_t>(&anchor);
  for (; *admitted != number; ++admitted)
    if (!*admitted) throw NotAdmitted{number};
}

}  // namespace structdrop
