// The mask of a block layer that works on whole planes. It is made a band at a time, so that only a band's
// seeds are held, and ProbDropBlock's are drawn while that band's probabilities are in cache.
#pragma once

#include "../../rates.h"
#include "../dilation.h"
#include "../runs.h"
#include "plane.h"

namespace structdrop {

// A band, and the rows on either side of it whose blocks reach it. All threads share one.
struct Window {
  Window(const AttentionPlanes& planes, const BlockDraw& draw)
      : rows_above(round_up(draw.rows.after, kWord)),
        words(words_in(std::min(rows_above + kBand + draw.rows.before, planes.queries) * planes.keys)),
        dilation(1, words * kWord, draw.passes) {}

  const int64_t rows_above;  // rounded up, so that a window begins on a word
  const int64_t words;
  const Dilation dilation;
};

// For each plane call `begin`. Then, for each band in turn, draw its seeds and call `finish_band`.
class PlaneMask {
 public:
  PlaneMask(const AttentionPlanes& planes, const BlockDraw& draw, const Window& window)
      : planes_(planes),
        draw_(draw),
        window_(window),
        size_(planes.queries * planes.keys),
        seeds_(window.words),
        buffers_(2 * window.dilation.buffer_size()) {
    for (int lane = 0; lane < kLanes; ++lane) lane_groups_[lane] = group_of_lane(lane);
  }

  void begin(int64_t plane) {
    const int64_t sample = plane / planes_.heads;
    const Seeding seeding(draw_.method, draw_.padding ? sample : 0);
    threshold_ = seeding.threshold;
    everything_ = seeding.everything;
    plane_ = plane;
    mask_ = planes_.mask.at<uint32_t>(sample, plane % planes_.heads);
    padding_ = draw_.padding ? draw_.padding + sample * words_in(size_) : nullptr;
    first_word_ = 0;
    std::fill(seeds_.begin(), seeds_.end(), 0);
    draw_.dropped[plane] = 0;
  }

  // The saliency of the row's first `keys` elements is `weights * factor`, and that of the rest is 0.
  void draw_salient_seeds(int64_t row, const float* weights, int64_t keys, float factor) {
    const float threshold = threshold_, bound = static_cast<float>(draw_.method.max_saliency);
    draw_seeds(row * planes_.keys, keys,
               [=](int64_t i) SD_LAMBDA { return at_most(bound, load(weights + i) * factor) * threshold; });
  }

  void draw_uniform_seeds(int64_t first_row, int64_t rows) {
    const Floats threshold = Floats{} + threshold_;
    draw_seeds(first_row * planes_.keys, rows * planes_.keys, [=](int64_t) SD_LAMBDA { return threshold; });
  }

  // Stores the mask of a band, and moves the window on. Every row whose blocks reach it must have its seeds.
  void finish_band(int64_t first_row, int64_t rows) {
    const int64_t keys = planes_.keys, end_row = first_row + rows;
    uint32_t* bits = buffers_.data() + window_.dilation.margin();
    std::copy(seeds_.begin(), seeds_.end(), bits);
    const uint32_t* grown = window_.dilation.grow(bits, bits + window_.dilation.buffer_size());
    int64_t dropped = 0;
    for (int64_t word = first_row * keys / kWord; word < words_in(end_row * keys); ++word) {
      mask_[word] = (grown[word - first_word_] | everything_) & within_plane(word, size_) & real(word);
      dropped += __builtin_popcount(mask_[word]);
    }
    draw_.dropped[plane_] += dropped;

    const int64_t moved = std::max<int64_t>(end_row - window_.rows_above, 0) * keys / kWord - first_word_;
    if (moved) std::fill(std::copy(seeds_.begin() + moved, seeds_.end(), seeds_.begin()), seeds_.end(), 0);
    first_word_ += moved;
  }

 private:
  static constexpr int64_t kRun = 2048;  // how many elements are drawn at once

  SD_INLINE uint32_t real(int64_t word) const { return padding_ ? ~padding_[word] : ~0u; }

  // For `count` elements from `first` on. chance(i) is the vector of thresholds from the i-th of them on.
  template <class Chance> SD_INLINE void draw_seeds(int64_t first, int64_t count, Chance chance) {
    const uint64_t key = *draw_.method.key, plane = draw_.method.draws_for(plane_);
    alignas(64) uint32_t random[kRun / 2], found[kRun / kWord];
    // Groups and words run on from row to row. So draw whole words, and discard the bits of other rows.
    for (int64_t start = first / kWord * kWord, end = first + count; start < end; start += kRun) {
      const int64_t words = words_in(std::min(kRun, end - start));
      for (int64_t i = 0; i < words * kWord; i += kGroup * kLanes) {
        Words drawn[4];
        draw_words(key, (start + i) / kGroup, load(lane_groups_), plane, Words{}, drawn);
        store_groups(random + i / 2, drawn);
      }
      find_seeds(random, words * kWord, found,
                 [=](int64_t i, int) SD_LAMBDA { return chance(start - first + i); });
      found[0] &= ~lowest(first - start);
      found[words - 1] &= within_plane(words - 1, end - start);
      for (int64_t i = 0, word = start / kWord; i < words; ++i, ++word)
        seeds_[word - first_word_] |= found[i] & real(word);
    }
  }

  const AttentionPlanes& planes_;
  const BlockDraw& draw_;
  const Window& window_;
  const int64_t size_;
  std::vector<uint32_t> seeds_, buffers_;  // of the window
  uint32_t lane_groups_[kLanes];

  int64_t plane_ = 0, first_word_ = 0;  // where the window is
  uint32_t* mask_ = nullptr;
  const uint32_t* padding_ = nullptr;
  float threshold_ = 0;
  uint32_t everything_ = 0;
};

// One thread's work on the masks of DropBlock or BatchDropBlock, which need no probabilities.
class UniformMasks {
 public:
  UniformMasks(const AttentionPlanes& planes, const BlockDraw& draw, const Window& window)
      : queries_(planes.queries), rows_ahead_(draw.rows.before), mask_(planes, draw, window) {}

  void operator()(int64_t plane) {
    mask_.begin(plane);
    for (int64_t first_row = 0, drawn = 0; first_row < queries_; first_row += kBand) {
      const int64_t needed = std::min(first_row + kBand + rows_ahead_, queries_);
      mask_.draw_uniform_seeds(drawn, needed - drawn);
      drawn = needed;
      mask_.finish_band(first_row, std::min(kBand, queries_ - first_row));
    }
  }

 private:
  const int64_t queries_, rows_ahead_;
  PlaneMask mask_;
};

}  // namespace structdrop
