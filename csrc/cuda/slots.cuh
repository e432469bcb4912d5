// The steps of the causal form on one word's elements, which one thread takes together.
#pragma once

#include "steps.cuh"

namespace structdrop {

template <class V> SD_DEVICE V lesser(V a, V b) { return a < b ? a : b; }

// A word whose highest bit says whether a probability is kLeastVisible or more. NaN is not.
SD_DEVICE uint32_t sign_if_visible(float x) {
  return __float_as_uint(kLeastVisible * (1 - FLT_EPSILON / 2) - fabsf(x));
}
SD_DEVICE uint32_t sign_if_visible(double x) { return fabs(x) >= kLeastVisible ? ~0u : 0; }

// The elements of one word of mask, and bits that go with them. Its size is an odd number of 16-byte
// accesses, so adjacent slots begin in different banks of shared memory.
template <class T> struct Slot {
  using W = Wide<T>;
  using Group = Packed<T, kGroup>;

  Group groups[kWord / kGroup];
  uint32_t counted;  // the elements that count in a row's mean and scale
  uint32_t seeds;    // those of the row, and of the earlier ones whose blocks reach it
  uint32_t dropped;

  // Calls body(first, x) with each group that has any of the first `size` elements, and the number of the
  // first element in it. A short body is worth unrolling.
  template <bool kUnrolled = true, class Index, class Body>
  SD_DEVICE void for_groups(Index size, Body body) const {
    const int end = static_cast<int>(lesser<Index>(size, kWord));
#pragma unroll kUnrolled ? kWord / kGroup : 1
    for (uint32_t group = 0; group < kWord / kGroup && static_cast<int>(group * kGroup) < end; ++group) {
      W x[kGroup];
      Group{groups[group]}.unpack(x);  // the copy is one access, where each part would be one
      body(group * kGroup, x);
    }
  }

  // The sum of |x| * weight, without the elements of `skipped`.
  template <class Index> SD_DEVICE W sum(Index size, uint32_t skipped, W weight) const {
    W sum = 0;
    for_groups(size, [&](int first, auto& x) {
      for (int k = 0; k < kGroup; ++k)
        if (!(skipped >> (first + k) & 1)) sum += magnitude(x[k]) * weight;
    });
    return sum;
  }

  // A bit for each probability that is not that of a hidden key.
  template <class Index> SD_DEVICE uint32_t visible(Index size) const {
    uint32_t bits = 0;
    for_groups(size, [&](int first, auto& x) {
      uint32_t byte = 0;
      for (int k = kGroup - 1; k >= 0; --k) byte = shift_in(sign_if_visible(x[k]), byte, 1);
      bits |= byte << first;
    });
    return bits;
  }

  // Zeroes the elements of `zeroed`, leaves those of `passed`, and scales the others.
  template <class Index> SD_DEVICE void apply(Index size, uint32_t zeroed, uint32_t passed, W scale) {
    for_groups(size, [&](int first, auto& x) {
      for (int k = 0; k < kGroup; ++k) {
        if (!(passed >> (first + k) & 1)) x[k] *= scale;
        if (zeroed >> (first + k) & 1) x[k] = 0;
      }
      groups[first / kGroup] = Group::pack(x);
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
