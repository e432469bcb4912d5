// Grows the seeds of one row into blocks, a word at a time.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../geometry.h"

namespace structdrop {

// A window of 64 seeds gives a word of mask, for a block of up to 32. A wider block takes several windows.
class RowDilation {
 public:
  RowDilation() = default;

  RowDilation(Reach reach, int64_t row) : first_(static_cast<int>(-std::min(reach.after, row))) {
    const int before = static_cast<int>(std::min(reach.before, row)),
              within = std::min(before - first_, kWord - 1);
    last_ = before - within;
    // Each step doubles the blocks, and the last one that moves anything only completes them.
    int grown = 0;
    for (Move<int>& step : steps_) {
      step = Move<int>(-std::min(grown + 1, within - grown));
      grown += step.bits;
    }
  }

  // The elements of a word that some block reaches. `seeds` has `words` words, and then one of zeros.
  template <class Index> SD_DEVICE uint32_t reached(const uint32_t* seeds, Index words, Index word) const {
    uint32_t bits = 0;
#pragma unroll 1
    for (int start = first_;; start = start + kWord < last_ ? start + kWord : last_) {
      const Move<int> move(-start);
      uint32_t three[3];
      for (int j = 0; j < 3; ++j) {
        const std::make_unsigned_t<Index> from = word + move.offset + j, zeros = words;
        three[j] = seeds[from < zeros ? from : zeros];
      }
      uint32_t low = move.join(three[0], three[1]), high = move.join(three[1], three[2]);
      for (int i = 0; i < kSteps; ++i) {
        if (i == 3 && !steps_[i].bits) break;  // blocks of up to 8 are complete
        low |= steps_[i].join(low, high), high |= steps_[i].join(high, 0);
      }
      bits |= low;
      if (start == last_) return bits;
    }
  }

 private:
  static constexpr int kSteps = 5;

  int first_, last_;  // where windows begin, from the word's first element
  Move<int> steps_[kSteps];
};

}  // namespace structdrop
