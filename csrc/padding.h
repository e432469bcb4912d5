// What an attention mask means for a sample's planes: which elements are padding, and the seed rate.
#pragma once

#include <cmath>

#include "geometry.h"

namespace structdrop {

// Sums over a sample's real tokens: of 1, and for each axis of how many real tokens' blocks reach it.
struct Census {
  int64_t real, reaching[2];
};

SD_INLINE void count_token(const PaddingJob& job, int64_t sample, int64_t token, Census& census) {
  const bool* real = job.real + sample * job.tokens;
  if (!real[token]) return;
  ++census.real;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t first = token - job.reaches[axis].after, last = token + job.reaches[axis].before;
    for (int64_t seed = first < 0 ? 0 : first; seed <= last && seed < job.tokens; ++seed)
      census.reaching[axis] += real[seed];
  }
}

SD_INLINE void store_count_and_rate(const PaddingJob& job, int64_t sample, const Census& census) {
  const double real = static_cast<double>(census.real), p = job.p.value();
  const double across = job.square ? census.reaching[1] / real : job.row_cover;
  job.counts[sample] = census.real * (job.square ? census.real : job.row);
  job.seed_rates[sample] =
      job.fraction && census.real ? 1 - pow(1 - p, real / (census.reaching[0] * across)) : p;
}

// A word is filled a run at a time, one for each row that it meets.
SD_INLINE void store_padding(const PaddingJob& job, int64_t sample, int64_t word) {
  const bool* real = job.real + sample * job.tokens;
  const int64_t size = job.tokens * job.row;
  int64_t token = word * kWord / job.row, column = word * kWord - token * job.row;
  uint32_t bits = 0;
  for (int bit = 0; bit < kWord && token < job.tokens; ++token, column = 0) {
    const int run = static_cast<int>(job.row - column < kWord - bit ? job.row - column : kWord - bit);
    if (!real[token]) {
      bits |= lowest(run) << bit;
    } else if (job.square) {
      for (int i = 0; i < run; ++i) bits |= uint32_t{!real[column + i]} << (bit + i);
    }
    bit += run;
  }
  job.padding[sample * words_in(size) + word] = bits;
}

}  // namespace structdrop
