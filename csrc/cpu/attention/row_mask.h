// The mask of ProbDropBlock's per-token form. It is made a row at a time, while that row is in cache.
#pragma once

#include "../causal/run_draws.h"
#include "../dilation.h"
#include "plane.h"

namespace structdrop {

// For each plane call `begin`, and then `draw_row` for each row in turn.
class RowMask {
 public:
  RowMask(const AttentionJob& job, const BlockDraw& draw)
      : job_(job),
        method_(draw.method),
        everything_(Seeding(draw.method).everything),
        words_(words_in(job.keys)),
        run_(draw.run),
        along_row_(1, job.keys, draw.passes),
        draws_(draw.method, 1, job.keys),
        visible_(words_),
        buffers_(2 * along_row_.buffer_size()) {}

  void begin(const AttentionPlane& plane) {
    phase_ = phase_of(*method_.key, method_.first_sample + plane.sample, run_);
    run_end_ = 0;
  }

  // Stores the row's mask and scale, and returns the scale. The row's first `keys` probabilities are
  // `weights * factor`, and the rest are 0.
  float draw_row(const AttentionPlane& plane, int64_t row, const float* weights, int64_t keys, float factor) {
    const bool real = plane.is_real(row);
    if (!real) keys = 0;  // a padded query has no seeds, and loses nothing
    const int64_t count = find_visible(weights, keys, factor), used = words_in(keys);

    // A later row of a run may see more keys than its draws cover.
    if (row >= run_end_ || keys > keys_drawn_) {
      const int64_t run = (row + phase_) / run_;
      draws_.draw(method_.draws_for(plane.index), run, keys);
      run_end_ = (run + 1) * run_ - phase_;
      keys_drawn_ = keys;
    }
    // The probabilities sum to 1, so their mean is 1 / count.
    uint32_t* bits = buffers_.data() + along_row_.margin();
    RunDraws<float>::Seeds(draws_).find(0, weights, keys, 1 / (factor * static_cast<float>(count)), bits);
    std::fill(bits + used, bits + words_, 0);
    const uint32_t* blocks = along_row_.grow(bits, bits + along_row_.buffer_size());

    uint32_t* mask = plane.mask + row * words_;
    int64_t dropped = 0;
    for (int64_t word = 0; word < used; ++word) {
      mask[word] = blocks[word] | everything_;
      dropped += __builtin_popcount(mask[word] & visible_[word]);
    }
    std::fill(mask + used, mask + words_, 0);
    return *job_.scale.at<float>(plane.sample, plane.head, row) =
               row_scale<float>(method_.rescale, count, dropped);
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

  const AttentionJob& job_;
  const Method& method_;
  const uint32_t everything_;
  const int64_t words_;  // in a row
  const int run_;
  const Dilation along_row_;
  RunDraws<float> draws_;
  std::vector<uint32_t> visible_, buffers_;
  int64_t phase_ = 0;                     // of the plane's sample
  int64_t run_end_ = 0, keys_drawn_ = 0;  // the rows and keys that `draws_` serves end here
};

}  // namespace structdrop
