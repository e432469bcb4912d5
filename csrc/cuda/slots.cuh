// One word's elements of a signal, in shared memory. One thread takes them together.
#pragma once

#include "elements.cuh"

namespace structdrop {

template <class T> struct Slot {
  using W = Wide<T>;
  using Group = Packed<T, kGroup>;

  Group groups[kWord / kGroup];
  char gap[kAccess];  // so that adjacent slots begin in different banks

  // Calls body(first, x) with each group that has any of the first `size` elements, and the number of the
  // first element in it. A short body is worth unrolling.
  template <bool kUnrolled = true, class Body> SD_DEVICE void for_groups(int size, Body body) const {
    const int end = lesser(size, kWord);
#pragma unroll kUnrolled ? kWord / kGroup : 1
    for (uint32_t group = 0; group < kWord / kGroup && static_cast<int>(group * kGroup) < end; ++group) {
      W x[kGroup];
      Group{groups[group]}.unpack(x);  // the copy is one access, where each part would be one
      body(group * kGroup, x);
    }
  }

  // The sum of |x| * weight, without the elements of `skipped`.
  SD_DEVICE W sum(int size, uint32_t skipped, W weight) const {
    W sum = 0;
    for_groups(size, [&](int first, auto& x) { add_magnitudes(sum, x, skipped >> first, weight); });
    return sum;
  }

  // As `mask_and_scale`.
  SD_DEVICE void apply(int size, uint32_t zeroed, uint32_t passed, W scale) {
    for_groups(size, [&](int first, auto& x) {
      mask_and_scale(x, zeroed >> first, passed >> first, scale);
      groups[first / kGroup] = Group::pack(x);
    });
  }
};

}  // namespace structdrop
