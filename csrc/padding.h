// What an attention mask means for a sample's planes: which elements are padding, and the seed rate.
#pragma once

#include <cmath>

#include "geometry.h"

namespace structdrop {

// How many real tokens a sample has, and on each axis how many pairs of them lie within a block's reach.
struct TokenCounts {
  int64_t real, reaching[2];
};

SD_INLINE void count_token(const PaddingJob& job, int64_t sample, int64_t token, TokenCounts& counts) {
  const bool* real = job.real + sample * job.tokens;
  if (!real[token]) return;
  ++counts.real;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t first = token - job.reaches[axis].after, last = token + job.reaches[axis].before;
    for (int64_t seed = first < 0 ? 0 : first; seed <= last && seed < job.tokens; ++seed)
      counts.reaching[axis] += real[seed];
  }
}

SD_INLINE void store_count_and_rate(const PaddingJob& job, int64_t sample, const TokenCounts& counts) {
  const double real = static_cast<double>(counts.real), p = job.p.value();
  const double across = job.square ? counts.reaching[1] / real : job.row_cover;
  job.counts[sample] = counts.real * (job.square ? counts.real : job.row);
  job.seed_rates[sample] =
      job.fraction && counts.real ? 1 - pow(1 - p, real / (counts.reaching[0] * across)) : p;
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
