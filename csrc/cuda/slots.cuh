// The steps of the causal form on one word's elements, which one thread takes together.
#pragma once

#include "steps.cuh"

namespace structdrop {

template <class V> SD_DEVICE V lesser(V a, V b) { return a < b ? a : b; }

// The elements of one word of mask, and bits that go with them. Its size is an odd number of 16-byte
// accesses, so adjacent slots begin in different banks of shared memory.
template <class T> struct Slot {
  using W = Wide<T>;

  Packed<T, kGroup> groups[kWord / kGroup];
  uint32_t counted;  // the elements that count in a row's mean and scale
  uint32_t seeds;    // those of the row, and of the earlier ones whose blocks reach it
  uint32_t dropped;

  // Calls body(first, x) with each group that has any of the first `size` elements, and the number of the
  // first element in it.
  template <class Index, class Body> SD_DEVICE void for_groups(Index size, Body body) const {
    const int end = static_cast<int>(lesser<Index>(size, kWord));
    const Packed<T, kGroup>* group = groups;
#pragma unroll 1
    for (int first = 0; first < end; first += kGroup) {
      W x[kGroup];
      group++->unpack(x);
      body(first, x);
    }
  }

  // Zeroes the elements of `zeroed`, leaves those of `passed`, and scales the others.
  template <class Index> SD_DEVICE void apply(Index size, uint32_t zeroed, uint32_t passed, W scale) {
    Packed<T, kGroup>* group = groups;
    for_groups(size, [&](int, auto& x) {
      for (int k = 0; k < kGroup; ++k) x[k] = zeroed >> k & 1 ? 0 : passed >> k & 1 ? x[k] : x[k] * scale;
      *group++ = Packed<T, kGroup>::pack(x);
      zeroed >>= kGroup, passed >>= kGroup;
    });
  }
};

// The elements of a word that its own seeds drop. `shift` moves bits the way that blocks run, for `reach`.
template <class Shift> SD_DEVICE uint32_t smear(uint32_t seeds, int reach, Shift shift) {
#pragma unroll 1
  for (int grown = 0; grown < reach; grown = 2 * grown + 1)
    seeds |= shift(seeds, lesser(grown + 1, reach - grown));
  return seeds;
}

template <class Index> SD_DEVICE uint32_t smear_up(uint32_t seeds, Index reach) {
  return smear(seeds, lesser<Index>(reach, kWord - 1),
               [](uint32_t bits, int count) { return bits << count; });
}

template <class Index> SD_DEVICE uint32_t smear_down(uint32_t seeds, Index reach) {
  return smear(seeds, lesser<Index>(reach, kWord - 1),
               [](uint32_t bits, int count) { return bits >> count; });
}

}  // namespace structdrop
