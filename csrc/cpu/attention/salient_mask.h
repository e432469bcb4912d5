// ProbDropBlock's mask of one plane, made a band at a time while that band's probabilities are in cache.
#pragma once

#include "../../rates.h"
#include "../dilation.h"
#include "plane.h"

namespace structdrop {

// Grows seeds within a window: a band, and the rows on either side of it whose blocks reach it.
class BandDilation {
 public:
  BandDilation(const AttentionJob& job, const SalientDraw& draw)
      : rows_above(round_up(draw.rows.after, kWord)),
        words(words_in(std::min(rows_above + kBand + draw.rows.before, job.queries) * job.keys)),
        window_(window_of(words)),
        dilation(window_, Tiling(window_, true), draw.passes) {}

  const int64_t rows_above;  // rounded up, so that a window begins on a word
  const int64_t words;

 private:
  static Job window_of(int64_t words) {
    Job job{};
    job.place.threads = job.samples = job.channels = 1;
    job.size = words * kWord;
    return job;
  }
  const Job window_;

 public:
  const Dilation dilation;
};

class SalientMask {
 public:
  SalientMask(const AttentionJob& job, const SalientDraw& draw, const BandDilation& band)
      : draw_(draw),
        band_(band),
        keys_(job.keys),
        size_(job.queries * job.keys),
        seeds_(words_in(size_) + band.words),
        window_(2 * band.dilation.buffer_size()),
        random_(round_up(job.keys + kWord, kGroup * kLanes) / 2) {
    for (int lane = 0; lane < kLanes; ++lane) lane_groups_[lane] = group_of_lane(lane);
  }

  void begin(const AttentionPlane& plane, float mean) {
    const double rate = draw_.seed_rate.value(draw_.padding ? plane.sample : 0);
    threshold_ = inverse_mean(mean) * (static_cast<float>(rate) * 4294967296.0f);
    everything_ = draw_.fraction && rate == 1 ? ~0u : 0u;
    std::fill(seeds_.begin(), seeds_.end(), 0);
    draw_.dropped[plane.index] = 0;
  }

  // The row's first `columns` probabilities are `weights * factor`, and the rest are 0.
  void draw_seeds(const AttentionPlane& plane, int64_t row, const float* weights, int64_t columns,
                  float factor) {
    // Groups and words run on from row to row. So begin at the start of a word, and ignore what is early.
    const int64_t word = row * keys_ / kWord, early = row * keys_ % kWord, length = early + columns;
    for (int64_t i = 0; i < length; i += kGroup * kLanes) {
      Words words[4];
      draw_words(*draw_.key, (word * kWord + i) / kGroup, load(lane_groups_), plane.index, Words{}, words);
      store_groups(random_.data() + i / 2, words);
    }
    const float threshold = threshold_ * factor;
    const uint32_t* random = random_.data();
    uint32_t *seeds = seeds_.data() + word, within = ~lowest(early);
    for (int64_t first = 0; first < length; first += kWord, within = ~0u) {
      uint32_t chosen = 0;
      for_vectors(kWord, [&](int64_t i, int) SD_LAMBDA {
        const Floats draws = convert<float>(load_draws(random + (first + i) / 2));
        chosen |= bits_below(draws, load(weights - early + first + i) * threshold) << i;
      });
      *seeds++ |= chosen & within & lowest(length - first);
    }
  }

  // Stores the mask of a band. Every row whose blocks reach it must have its seeds.
  void grow(const AttentionPlane& plane, int64_t first_row, int64_t rows) {
    const int64_t start = std::max<int64_t>(first_row - band_.rows_above, 0) * keys_ / kWord;
    uint32_t* bits = window_.data() + band_.dilation.margin();
    std::copy_n(seeds_.data() + start, band_.words, bits);
    const uint32_t* grown = band_.dilation.grow(bits, bits + band_.dilation.buffer_size());
    const uint32_t* padding = draw_.padding ? draw_.padding + plane.sample * words_in(size_) : nullptr;
    int64_t dropped = 0;
    for (int64_t word = first_row * keys_ / kWord; word < words_in((first_row + rows) * keys_); ++word) {
      const uint32_t droppable = within_plane(word, size_) & ~(padding ? padding[word] : 0);
      dropped += __builtin_popcount(plane.mask[word] = (grown[word - start] | everything_) & droppable);
    }
    draw_.dropped[plane.index] += dropped;
  }

 private:
  const SalientDraw& draw_;
  const BandDilation& band_;
  const int64_t keys_, size_;
  std::vector<uint32_t> seeds_, window_, random_;
  uint32_t lane_groups_[kLanes], everything_ = 0;
  float threshold_ = 0;
};

}  // namespace structdrop
