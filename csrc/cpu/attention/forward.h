// out = (P * mask * scale) @ value, where P = softmax(softmax_scale * query @ key.T + bias).
//
// This is attention's forward pass. It works on a band of whole rows at a time.
#pragma once

#include <optional>

#include "plane_mask.h"
#include "row_mask.h"

namespace structdrop {

// One thread's buffers, and its work on a plane.
class Forward {
 public:
  // For a mask that is given.
  explicit Forward(const AttentionJob& job) : Forward(job, 0) {}

  // For ProbDropBlock's per-token form.
  Forward(const AttentionJob& job, const BlockDraw& draw) : Forward(job, 0) { row_mask_.emplace(job, draw); }

  // For its other form.
  Forward(const AttentionJob& job, const BlockDraw& draw, const Window& window)
      : Forward(job, draw.rows.before) {
    plane_mask_.emplace(job, draw, window);
  }

  void operator()(int64_t index) {
    const AttentionPlane plane(job_, index, hidden_);
    const int64_t keys = plane.keys_seen(0, job_.queries);
    for (int64_t first = 0; first < keys; first += kTile)
      copy_transposed(plane.key.from(first), key_tile(first), std::min(kTile, keys - first), job_.channels,
                      job_.softmax_scale);
    copy_scaled(plane.value, values_, keys, job_.value_channels, 1);
    if (!plane_mask_) {
      sweep(plane, 0);
      return;
    }
    // Seeds need the plane's mean. Each row sums to 1, unless it sees no key or holds a NaN. That is rare
    // enough to assume that none does, and sweep again if one did.
    int64_t real_rows = 0;
    for (int64_t row = 0; row < job_.queries; ++row) real_rows += plane.is_real(row);
    const double count = static_cast<double>(real_rows) * (job_.real ? real_rows : job_.keys);
    if (const double mass = sweep(plane, static_cast<float>(real_rows / count)); mass != real_rows)
      sweep(plane, static_cast<float>(mass / count));
  }

 private:
  Forward(const AttentionJob& job, int64_t rows_ahead)
      : job_(job),
        rows_ahead_(rows_ahead),
        hidden_(job),
        queries_(std::min(kBand + rows_ahead, job.queries), job.channels),
        keys_(divide_up(job.keys, kTile) * job.channels, kTile),
        values_(job.keys, job.value_channels),
        weights_(std::min(kBand + rows_ahead, job.queries), job.keys),
        results_(kBand, job.value_channels),
        factors_(kBand + rows_ahead) {}

  Matrix key_tile(int64_t first) const { return keys_.from(first / kTile * job_.channels); }

  // Only `plane_mask_` needs the plane's `mean`, and the result: the sum of the real rows' probabilities.
  double sweep(const AttentionPlane& plane, float mean) {
    if (plane_mask_) plane_mask_->begin(plane.index);
    if (row_mask_) row_mask_->begin(plane);
    double mass = 0;
    for (int64_t first_row = 0; first_row < job_.queries; first_row += kBand) {
      const int64_t rows = std::min(kBand, job_.queries - first_row);
      // Blocks reach into a band from the first rows of the next, so those are weighed in both.
      const int64_t weighed = std::min(rows + rows_ahead_, job_.queries - first_row);
      const int64_t keys = plane.keys_seen(first_row, weighed);
      copy_scaled(plane.query.from(first_row), queries_, weighed, job_.channels, 1);
      for (int64_t first = 0; first < keys; first += kTile)
        multiply(queries_, key_tile(first), weights_.from(0, first), weighed, job_.channels,
                 std::min(kTile, keys - first), Write::kReplace);
      for (int64_t i = 0; i < weighed; ++i) {
        const int64_t row = first_row + i;
        float* weights = weights_.at(i);
        const float total = weigh(plane, row, weights, keys);
        factors_[i] = total == 0 ? 0 : 1 / total;
        if (!plane_mask_) {
          factors_[i] *= row_mask_ ? row_mask_->draw_row(plane, row, weights, keys, factors_[i])
                                   : *job_.scale.at<float>(plane.sample, plane.head);
          drop(plane, row, weights, keys);
        } else if (plane.is_real(row)) {
          plane_mask_->draw_salient_seeds(row, weights, keys, factors_[i] * inverse_mean(mean));
          if (i < rows) mass += total > 0 ? 1 : total;
        }
      }
      if (plane_mask_) {
        plane_mask_->finish_band(first_row, rows);
        for (int64_t i = 0; i < rows; ++i) drop(plane, first_row + i, weights_.at(i), keys);
      }

      clear(results_, rows);
      for (int64_t first = 0; first < keys; first += kTile)
        multiply(weights_.from(0, first), values_.from(first), results_, rows, std::min(kTile, keys - first),
                 job_.value_channels, Write::kAdd);
      for (int64_t i = 0; i < rows; ++i)
        copy_scaled(results_.from(i), plane.out.from(first_row + i), 1, job_.value_channels, factors_[i]);
    }
    return mass;
  }

  // Turns a row of products into exp(score - peak), and returns their sum. `plane` is a copy, since for all
  // that the compiler knows a store might change the original.
  static float weigh(const AttentionPlane plane, int64_t row, float* weights, int64_t keys) {
    // The columns up to a whole block are hidden, but may hold a NaN that an earlier plane left.
    const int64_t end = round_up(keys, kBlockColumns);
    std::fill(weights + keys, weights + end, 0.0f);
    Floats peaks[2] = {Floats{} - FLT_MAX, Floats{} - FLT_MAX};
    for (int64_t first = 0; first < end; first += kBlockColumns)
      for_vectors(kBlockColumns, [&](int64_t i, int) SD_LAMBDA {
        const Floats scores = plane.scores(load(weights + first + i), row, first + i);
        store(weights + first + i, scores);
        peaks[i / kLanes] = scores > peaks[i / kLanes] ? scores : peaks[i / kLanes];
      });
    const Floats both = peaks[0] > peaks[1] ? peaks[0] : peaks[1];
    float peak = both[0];
    for (int lane = 1; lane < kLanes; ++lane) peak = std::max(peak, both[lane]);

    Floats totals[2] = {};
    for (int64_t first = 0; first < end; first += kBlockColumns)
      for_vectors(kBlockColumns, [&](int64_t i, int) SD_LAMBDA {
        const Floats weight = exponential(load(weights + first + i) - peak, kLeastForwardScore);
        store(weights + first + i, weight);
        totals[i / kLanes] += weight;
      });
    const float total = sum_lanes(totals[0] + totals[1]);
    plane.store_log_sum(row, peak, total);
    return total;
  }

  static void drop(const AttentionPlane plane, int64_t row, float* weights, int64_t keys) {
    for (int64_t first = 0; first < keys; first += kWord) {
      const uint32_t dropped = plane.dropped(row, first);
      for_vectors(kWord, [&](int64_t i, int) SD_LAMBDA {
        store(weights + first + i, zero_bits(dropped >> i, load(weights + first + i)));
      });
    }
  }

  const AttentionJob& job_;
  const int64_t rows_ahead_;
  HiddenKeys hidden_;
  Buffer queries_, keys_, values_, weights_, results_;  // `keys_` holds each tile transposed, and scaled
  std::vector<float> factors_;                          // what each row of `results_` is multiplied by
  std::optional<PlaneMask> plane_mask_;
  std::optional<RowMask> row_mask_;
};

}  // namespace structdrop
