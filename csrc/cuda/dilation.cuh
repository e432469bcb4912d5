// One pass of dilation. The host works out all that does not depend on the word.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "team.cuh"

namespace structdrop {

// A thread dilates two adjacent words at once. They share their loads, and those of the pass's numbers.
// Each shift then needs three adjacent words of the plane. No bit is taken from beyond its line, so anything
// can stand for a word outside the plane.
using AdjacentWords = uint32_t[3];

// A plane in shared memory, where its neighbours or the buffer's guards can be read.
struct SharedPlane {
  Bits bits;
  int words;

  SD_DEVICE void fetch(int word, AdjacentWords& three) const {
    const uint32_t from = word + kGuardWords, last = words - 1 + kGuardWords;
    for (int j = 0; j < 3; ++j)
      three[j] = (bits.words - kGuardWords)[static_cast<int>(from < last ? from : last) + j];
  }
};

template <class Index> struct GlobalPlane {
  const uint32_t* first;
  Index step, words;

  SD_DEVICE void fetch(Index word, AdjacentWords& three) const {
    for (int j = 0; j < 3; ++j) {
      const std::make_unsigned_t<Index> from = word + j, last = words - 1;
      three[j] = first[(from < last ? from : last) * step];
    }
  }
};

// Where the lines of one axis begin within a word.
template <class Index> struct LineStarts {
  Index phase;    // how far into its line the word begins
  uint32_t bits;  // set for each later line
};

// The bits of every line that come before a place in it, or those from that place on.
template <class Index> class LinePart {
 public:
  LinePart() = default;
  static SD_INLINE LinePart before(Index executor) { return {executor, ~0u, lowest(executor)}; }
  static SD_INLINE LinePart from(Index executor) { return {executor, 0, 0 - lowest(executor)}; }

  // The part's bits in one word. A shift gives those of the line in which the word begins. For each later
  // line, the product then sets a run of `place` bits among zeros, or clears one among ones.
  SD_DEVICE uint32_t in(const LineStarts<Index>& starts) const {
    Index head = executor_ - starts.phase;
    if (sizeof(Index) > sizeof(int) && head > kWord) head = kWord;
    return shift_in(head_, tail_, head > 0 ? static_cast<int>(head) : 0) + starts.bits * run_;
  }

  SD_DEVICE Index executor() const { return executor_; }

 private:
  SD_INLINE LinePart(Index executor, uint32_t head, uint32_t run)
      : executor_(executor), head_(head), tail_(~head), run_(run) {}

  Index executor_;
  uint32_t head_, tail_, run_;
};

template <class Index> class Dilation {
 public:
  Dilation() = default;

  explicit Dilation(const Pass& pass)
      : margin_(static_cast<Index>(pass.margin)),
        comb_(0),
        count_(0),
        period_(static_cast<Index>(pass.period)),
        divisor_(period_),
        shifts_{} {
    for (int64_t bit = 0; bit < kWord; bit += period_) comb_ |= 1u << bit;
    for (int i = 0; i < pass.count; ++i) {
      if (std::abs(pass.shifts[i]) >= pass.period) continue;  // it takes every bit out of its line
      const Index shift = static_cast<Index>(pass.shifts[i]);
      shifts_[count_++] = {Move<Index>(shift),
                           shift + margin_ < 0 ? Part::before(period_ + shift) : Part::from(shift + margin_)};
    }
  }

  // Calls take(i, bits) with word i of the team's tile after the pass, for each that the thread owns.
  // `source` is the whole plane. Bits past the plane's end may hold anything, in `source` and in the result.
  template <class Team, class Plane, class Take>
  SD_DEVICE void run(const Team& team, const Plane& source, Take take) const {
    const int words = words_in(team.size);
    team.for_own((words + 1) >> 1, [&](int pair) {
      const Index word = static_cast<Index>(team.first >> 5) + 2 * pair;
      AdjacentWords grown;
      source.fetch(word, grown);
      margin_ ? grow<true>(source, word, grown) : grow<false>(source, word, grown);
      take(2 * pair, grown[0]);
      if (2 * pair + 1 < words) take(2 * pair + 1, grown[1]);
    });
  }

 private:
  using Part = LinePart<Index>;

  // `filled` is the part of each line that the move fills from that same line. With margins, it is cut to the
  // length that lies between them.
  struct alignas(8) Shift {
    Move<Index> move;
    Part filled;
  };

  SD_DEVICE LineStarts<Index> starts_in(Index word) const {
    const Index phase = word * kWord % divisor_, next = period_ - phase;
    return {phase, sizeof(Index) > sizeof(int) ? shift_up(comb_, next) : shift_in(0, comb_, next)};
  }

  template <bool kMargins, class Plane>
  SD_DEVICE void grow(const Plane& source, Index word, AdjacentWords& grown) const {
    const LineStarts<Index> starts[] = {starts_in(word), starts_in(word + 1)};
    const auto filled = [&](const Part& part, int j) {
      const uint32_t bits = part.in(starts[j]);
      return kMargins ? bits & Part::before(part.executor() + period_ - 2 * margin_).in(starts[j]) : bits;
    };
    for (int j = 0; kMargins && j < 2; ++j) grown[j] &= filled(Part::from(margin_), j);
#pragma unroll 1
    for (int i = count_ - 1; i >= 0; --i) {
      const Shift shift = shifts_[i];
      AdjacentWords from;
      source.fetch(word + shift.move.offset, from);
      for (int j = 0; j < 2; ++j) grown[j] |= shift.move.join(from[j], from[j + 1]) & filled(shift.filled, j);
    }
  }

  Index margin_;
  uint32_t comb_;  // every period-th bit
  int count_;
  Index period_;
  std::conditional_t<sizeof(Index) == 4, Divisor, Index> divisor_;  // the period again
  Shift shifts_[kMostShifts];
};

// The passes of one launch: enough for blocks of 49 on three axes, or of 249 on two.
struct Dilations {
  static constexpr int kMost = 6;
  int count;
  Dilation<int> each[kMost];
};

}  // namespace structdrop
