// Grows the seeds of one tile into blocks.
#pragma once

#include "tiles.h"

namespace structdrop {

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

// A tile's bits are rows of words. A planar or narrow tile has a row for each word, plane after plane. Any
// other interleaved one has a row for each word of a plane, and the planes side by side in it.
class Dilation {
 public:
  Dilation(const Job& job, const Tiling& tiling, const std::vector<Pass>& passes)
      : Dilation(tiling.channels, job.interleaved && !is_narrow(job), tiling.words, job.size, passes) {}

  // For whole planes of this size, one after another.
  Dilation(int64_t planes, int64_t size, const std::vector<Pass>& passes)
      : Dilation(planes, false, words_in(size), size, passes) {}

  // A buffer has a spare row at each end, which a move may read and never keeps.
  int64_t margin() const { return width_; }
  int64_t buffer_size() const { return (rows_ + 2) * width_; }

  // Returns whichever of the two buffers the blocks end up in.
  SD_STEP uint32_t* grow(uint32_t* bits, uint32_t* spare) const {
    const uint32_t* reached = reached_.data();
    for (const Pass& pass : passes_) {
      pass.margin ? std::fill_n(spare, rows_ * width_, 0) : std::copy_n(bits, rows_ * width_, spare);
      for (int i = 0; i < pass.count + (pass.margin > 0); ++i, reached += rows_) {
        // With a constant width of 1, the compiler vectorises across rows instead.
        width_ == 1 ? add_moved(bits, spare, shift(pass, i), reached, 1)
                    : add_moved(bits, spare, shift(pass, i), reached, width_);
      }
      std::swap(bits, spare);
    }
    return bits;
  }

 private:
  Dilation(int64_t planes, bool side_by_side, int64_t words, int64_t size, const std::vector<Pass>& passes)
      : passes_(passes), width_(side_by_side ? planes : 1), rows_(words * planes / width_) {
    for (const Pass& pass : passes) {
      const size_t start = reached_.size();
      // A margin must trim the bits that do not move too, which makes them a last shift, of 0.
      const int count = pass.count + (pass.margin > 0);
      reached_.resize(start + count * rows_);
      for (int64_t word = 0; word < words; ++word) {
        const Lines<int64_t> lines(word, pass.period);
        for (int i = 0; i < count; ++i) {
          const uint32_t reached = lines.reached(shift(pass, i), pass.margin) & within_plane(word, size);
          for (int64_t row = word; row < rows_; row += words) reached_[start + i * rows_ + row] = reached;
        }
      }
    }
  }

  static int64_t shift(const Pass& pass, int i) { return i < pass.count ? pass.shifts[i] : 0; }

  SD_INLINE void add_moved(const uint32_t* __restrict from, uint32_t* __restrict to, int64_t shift,
                           const uint32_t* __restrict reached, int64_t width) const {
    const Move<int64_t> move(shift);
    const int64_t end = std::min(rows_, rows_ - move.offset);
    for (int64_t row = std::max<int64_t>(0, -move.offset - 1); row < end; ++row) {
      const uint32_t* low = from + (row + move.offset) * width;
      for (int64_t i = 0; i < width; ++i)
        to[row * width + i] |= move.join(low[i], low[width + i]) & reached[row];
    }
  }

  const std::vector<Pass>& passes_;
  const int64_t width_, rows_;
  std::vector<uint32_t> reached_;  // for each shift and row, the bits that it may fill
};

}  // namespace structdrop
