// The mask of ProbDropBlock's causal form. It is made a row at a time, while that row is in cache.
#pragma once

#include <optional>

#include "../../rates.h"
#include "../causal/blocks.h"
#include "../runs.h"
#include "plane.h"

namespace structdrop {

// For each plane call `begin`, and then `draw_row` for each row in turn.
class RowMask {
 public:
  RowMask(const AttentionJob& job, const BlockDraw& draw)
      : job_(job),
        method_(draw.method),
        odds_(draw.method),
        words_(words_in(job.keys)),
        block_(std::min(draw.rows.after + 1, job.queries)),
        passes_(passes_along(job.keys, draw.columns)),
        along_row_(1, job.keys, passes_),
        visible_(words_),
        random_(round_up(job.keys, kGroup * kLanes) / 2),
        buffers_(2 * along_row_.buffer_size()),
        history_(EarlierSeeds::memory_for(words_, block_)) {
    for (int lane = 0; lane < kLanes; ++lane) lane_groups_[lane] = group_of_lane(lane);
  }

  void begin() { earlier_.emplace(words_, block_, history_.data()); }

  // Stores the row's mask and scale, and returns the scale. The row's first `keys` probabilities are
  // `weights * factor`, and the rest are 0.
  float draw_row(const AttentionPlane& plane, int64_t row, const float* weights, int64_t keys, float factor) {
    const bool real = plane.is_real(row);
    if (!real) keys = 0;  // a padded query has no seeds, and loses nothing
    const int64_t count = find_visible(weights, keys, factor), used = words_in(keys);

    // The row sums to 1, so its mean is 1 / count.
    uint32_t* bits = buffers_.data() + along_row_.margin();
    draw_seeds(plane.index, row, weights, keys, factor * static_cast<float>(count), bits);
    std::fill(bits + used, bits + words_, 0);
    earlier_->join(bits, 1);
    const uint32_t* blocks = along_row_.grow(bits, bits + along_row_.buffer_size());

    uint32_t* mask = plane.mask + row * words_;
    int64_t dropped = 0;
    for (int64_t word = 0; word < used; ++word) {
      mask[word] = blocks[word] | odds_.everything;
      dropped += __builtin_popcount(mask[word] & visible_[word]);
    }
    std::fill(mask + used, mask + words_, 0);
    const bool rescales = count && is_counted(method_.rescale);
    return *job_.scale.at<float>(plane.sample, plane.head, row) =
               rescales ? scale_of<float>(method_.rescale, count, dropped, 0) : 1;
  }

 private:
  // Sets the bit of each key that the query sees, and returns how many there are.
  int64_t find_visible(const float* weights, int64_t keys, float factor) {
    uint32_t* visible = visible_.data();
    int64_t total = 0;
    for_words(keys, [&](int64_t word, int length) SD_LAMBDA {
      uint32_t bits = 0;
      for_vectors(length, [&](int bit, int count) SD_LAMBDA {
        const Floats probabilities = load(weights + word * kWord + bit, count) * factor;
        bits |= bits_at_least(probabilities, Floats{} + kLeastVisible) << bit;
      });
      total += __builtin_popcount(visible[word] = bits);
    });
    return total;
  }

  // Saliency is `weights * factor`.
  void draw_seeds(int64_t plane, int64_t row, const float* weights, int64_t keys, float factor,
                  uint32_t* seeds) {
    const uint64_t key = *method_.key;
    uint32_t* random = random_.data();
    const Words groups = load(lane_groups_), rows = Words{} + static_cast<uint32_t>(row);
    for (int64_t i = 0; i < keys; i += kGroup * kLanes) {
      Words drawn[4];
      draw_row_words(key, static_cast<uint32_t>(i / kGroup) + groups, rows, plane, Words{}, drawn);
      store_groups(random + i / 2, drawn);
    }
    const float threshold = odds_.threshold, bound = static_cast<float>(method_.max_saliency);
    find_seeds(random, keys, seeds, [=](int64_t i, int count) SD_LAMBDA {
      return at_most(bound, load(weights + i, count) * factor) * threshold;
    });
  }

  const AttentionJob& job_;
  const Method& method_;
  const Odds odds_;
  const int64_t words_, block_;  // the words in a row, and the rows in a block
  const std::vector<Pass> passes_;
  const Dilation along_row_;
  std::vector<uint32_t> visible_, random_, buffers_, history_;
  std::optional<EarlierSeeds> earlier_;
  uint32_t lane_groups_[kLanes];
};

}  // namespace structdrop
