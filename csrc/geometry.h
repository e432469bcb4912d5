// Packed masks. A plane is a string of bits in row-major order, 32 to a word.
#pragma once

#include "job.h"

namespace structdrop {

template <class Index> SD_INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// `bits << count` for any count from 0 up, where a plain shift is undefined past 31.
template <class Index> SD_INLINE uint32_t shift_up(uint32_t bits, Index count) {
  return count < kWord ? bits << count : 0;
}

// A word with its lowest `count` bits set, for any count.
template <class Index> SD_INLINE uint32_t lowest(Index count) {
  return shift_up(1u, count > 0 ? count : 0) - 1;
}

// The bits of a word that are elements of the plane.
template <class Index> SD_INLINE uint32_t within_plane(Index word, Index size) {
  return lowest(size - word * kWord);
}

// Moving a string `shift` bits towards its end fills word w from words w + offset and w + offset + 1.
template <class Index> struct Move {
  Index offset;
  int bits;

  Move() = default;
  SD_INLINE explicit Move(Index shift) : offset(-shift >> 5), bits(static_cast<int>(-shift & 31)) {}
  SD_INLINE uint32_t join(uint32_t low, uint32_t high) const {
#ifdef __CUDA_ARCH__
    return __funnelshift_r(low, high, bits);
#else
    return low >> bits | high << 1 << (31 - bits);  // two shifts of `high`, since one of 32 is undefined
#endif
  }
};

}  // namespace structdrop
