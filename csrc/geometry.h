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

  SD_INLINE explicit Move(Index shift) : offset(-shift >> 5), bits(static_cast<int>(-shift & 31)) {}
  SD_INLINE uint32_t join(uint32_t low, uint32_t high) const {
#ifdef __CUDA_ARCH__
    return __funnelshift_r(low, high, bits);
#else
    return low >> bits | high << 1 << (31 - bits);  // two shifts of `high`, since one of 32 is undefined
#endif
  }
};

// Where the lines of one axis, each `period` bits long, begin within one word.
template <class Index> class Lines {
 public:
  SD_INLINE Lines(Index word, Index period) : period_(period), phase_(word * kWord % period) {
    uint32_t comb = 1;
    for (Index gap = period; gap < kWord; gap *= 2) comb |= comb << gap;
    starts_ = shift_up(comb, period - phase_);
  }

  // The bits that a move by `shift` fills from their own line.
  SD_INLINE uint32_t reached(Index shift) const {
    if (shift >= period_ || -shift >= period_) return 0;
    return shift > 0 ? ~heads(shift) : heads(period_ + shift);
  }

  // The same, from no nearer to its ends than a margin. That is at least the shift, and under half a line.
  SD_INLINE uint32_t reached(Index shift, Index margin) const {
    return margin ? heads(period_ - margin + shift) & ~heads(margin + shift) : reached(shift);
  }

 private:
  // The bits that are among the first `count` of their line.
  SD_INLINE uint32_t heads(Index count) const {
    return lowest(count - phase_) | (shift_up(starts_, count) - starts_);
  }

  Index period_, phase_;
  uint32_t starts_;
};

}  // namespace structdrop
