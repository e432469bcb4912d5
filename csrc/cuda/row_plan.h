// How the rows of the per-token form are shared among threads. The host works it out.
//
// A team of adjacent threads takes a stretch: the rows of one run in one plane, or some of them if the run
// is long. A thread holds the same few vectors of each row, so it draws once for the whole stretch.
#pragma once

#include <stdexcept>

#include "tiling.h"

namespace structdrop {

constexpr int kMostRowThreads = 512;

// The sums that a team takes over a row. Shared memory begins with a place for each warp's part of each.
enum RowSum { kVisibleSum, kMagnitudeSum, kDroppedSum, kRowSums };
constexpr int kRowSumBytes = kMostRowThreads / kWarp * sizeof(double);

// The strings of bits that a team keeps for a row.
enum RowString { kSeedBits, kDroppedBits, kVisibleBits, kRowStrings };

// Dilation along a row. A window of 64 seeds gives a word of mask, for a block of up to 32. A wider block
// takes several windows.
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
  template <class Index> SD_INLINE uint32_t reached(const uint32_t* seeds, Index words, Index word) const {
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
      for (const Move<int>& step : steps_) low |= step.join(low, high), high |= step.join(high, 0);
      bits |= low;
      if (start == last_) return bits;
    }
  }

 private:
  int first_, last_;  // where windows begin, from the word's first element
  Move<int> steps_[5];
};

struct RowPlan {
  int vectors;          // of 16 bytes, that a thread holds at once
  bool is_long;         // whether a team must go along a row in several rounds
  bool by_vectors;      // whether rows are whole, aligned vectors
  int team, team_log2;  // a power of two within a warp, or else a whole block; the logarithm is rounded up
  int threads, teams;   // in a block
  uint32_t all_teams;
  Divisor channels;
  Divisor stretches, stretches_a_run;  // the most in a plane, and those of a whole run
  Divisor stretch;                     // the rows of a stretch, unless it ends a run or a plane
  int most_rows;                       // in any stretch
  RowDilation dilation;
  int64_t string_words;  // from each of a team's strings of bits to the next
  int strings_offset;    // in shared memory, unless rows are long: then they are in the workspace
  double inverse_row;

  int64_t blocks() const { return divide_up<int64_t>(all_teams, teams); }
  int64_t string_bytes() const {
    return teams * kRowStrings * string_words * sizeof(uint32_t);
  }  // of a block
};

// The threads that hold a row with `vectors` each. A team has a whole group at least.
inline int64_t team_for(int64_t row, int width, int vectors) {
  const int64_t threads = std::max<int64_t>(divide_up<int64_t>(row, vectors * width), kGroup / width);
  return threads <= kWarp ? 1 << ceil_log2(threads) : divide_up<int64_t>(threads, kWarp) * kWarp;
}

// A run is cut so that a long one still gives many teams work.
inline void cut_into_stretches(const CausalJob& job, RowPlan& plan) {
  constexpr int kMostRows = 8;
  const int per_run = divide_up(job.run, kMostRows);
  plan.stretches_a_run = Divisor(per_run);
  plan.stretch = Divisor(divide_up(job.run, per_run));
  plan.most_rows = static_cast<int>(std::min<int64_t>(plan.stretch.value, job.rows));
  // Enough for any phase.
  const int64_t stretches = std::min(job.rows, divide_up<int64_t>(job.rows - 1, job.run) * per_run + 1);
  const int64_t teams = job.samples * job.channels * stretches;
  if (teams > INT_MAX - job.run)
    throw std::length_error("structdrop: the tensor has too many rows for one launch");
  plan.stretches = Divisor(stretches);
  plan.channels = Divisor(job.channels);
  plan.all_teams = static_cast<uint32_t>(teams);
}

template <class T> RowPlan plan_rows(const CausalJob& job) {
  constexpr int kWidth = kAccess / sizeof(T);
  RowPlan plan{};
  // Two vectors a thread or three, whichever leaves fewer of them empty.
  const int64_t with_two = team_for(job.row, kWidth, 2), with_three = team_for(job.row, kWidth, 3);
  plan.is_long = with_three > kMostRowThreads;
  plan.vectors = !plan.is_long && (3 * with_three <= 2 * with_two || with_two > kMostRowThreads) ? 3 : 2;
  plan.team = static_cast<int>(std::min<int64_t>(plan.vectors == 3 ? with_three : with_two, kMostRowThreads));
  plan.team_log2 = ceil_log2(plan.team);
  plan.threads = plan.team > kWarp ? plan.team : SD_THREADS;
  plan.teams = plan.threads / plan.team;
  plan.by_vectors =
      is_aligned<T>(job.x) && is_aligned<T>(job.y) && (job.row | job.x.step | job.y.step) % kWidth == 0;
  cut_into_stretches(job, plan);
  plan.dilation = RowDilation(job.along_row, job.row);
  const int64_t round = plan.team * plan.vectors * kWidth;
  plan.string_words = words_in(divide_up(job.row, round) * round) + 1;
  plan.strings_offset = kRowSums * kRowSumBytes + (plan.by_vectors ? 0 : plan.threads * kAccess);
  plan.inverse_row = 1.0 / job.row;
  return plan;
}

}  // namespace structdrop
