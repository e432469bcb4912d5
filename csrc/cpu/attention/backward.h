// d_query = softmax_scale * d_scores @ key, d_key = softmax_scale * d_scores.T @ query, and
// d_value = W.T @ d_out.
//
// With probabilities P and weights W = P * mask * scale, d_scores = W * dW - P * delta, where a row's delta
// is its sum of W * dW. That equals its sum of out * d_out.
//
// This is attention's backward pass. It works on a tile of keys at a time, and draws no random numbers.
#pragma once

#include "plane.h"

namespace structdrop {

// One thread's buffers, and its work on a plane.
class Backward {
 public:
  Backward(const AttentionJob& job, const AttentionGradients& gradients)
      : job_(job),
        gradients_(gradients),
        hidden_(job),
        deltas_(1, job.queries),
        query_(job.queries, job.channels),
        d_query_(job.queries, job.channels),
        d_out_(job.queries, job.value_channels),
        key_(kTile, job.channels),
        d_key_(kTile, job.channels),
        d_value_(kTile, job.value_channels),
        key_transposed_(job.channels, kTile),
        value_transposed_(job.value_channels, kTile),
        weights_(kBand, kTile),
        d_scores_(kBand, kTile) {}

  void operator()(int64_t index) {
    const AttentionPlane plane(job_, index, hidden_);
    const Matrix d_out = plane.of(gradients_.out);
    for (int64_t row = 0; row < job_.queries; ++row) {
      prefetch_row(d_out, row + kRowsAhead, job_.value_channels);
      prefetch_row(plane.out, row + kRowsAhead, job_.value_channels);
      Floats sums{};
      for_vectors(job_.value_channels, [&](int64_t i, int count) SD_LAMBDA {
        sums += load(d_out.at(row) + i, count) * load(plane.out.at(row) + i, count);
      });
      deltas_.data[row] = sum_lanes(sums);
      // The scale goes into d_out, from where it reaches both dW and the value's gradient.
      copy_scaled(d_out.from(row), d_out_.from(row), 1, job_.value_channels,
                  *job_.scale.at<float>(plane.sample, plane.head, row));
    }
    copy_scaled(plane.query, query_, job_.queries, job_.channels, 1);
    clear(d_query_, job_.queries);

    const int64_t seen = plane.keys_seen(0, job_.queries);
    for (int64_t first = 0; first < job_.keys; first += kTile) {
      const int64_t keys = std::min(kTile, job_.keys - first);
      clear(d_key_, keys);
      clear(d_value_, keys);
      if (first < seen) add_tile(plane, first, std::min(keys, seen - first));
      copy_scaled(d_key_, plane.of(gradients_.key).from(first), keys, job_.channels, job_.softmax_scale);
      copy_scaled(d_value_, plane.of(gradients_.value).from(first), keys, job_.value_channels, 1);
    }
    copy_scaled(d_query_, plane.of(gradients_.query), job_.queries, job_.channels, job_.softmax_scale);
  }

 private:
  void add_tile(const AttentionPlane& plane, int64_t first, int64_t keys) {
    const int64_t channels = job_.channels, value_channels = job_.value_channels;
    copy_scaled(plane.key.from(first), key_, keys, channels, 1);
    copy_transposed(key_, key_transposed_, keys, channels, job_.softmax_scale);
    copy_transposed(plane.value.from(first), value_transposed_, keys, value_channels, 1);
    // A band begins only at a row that may see this tile.
    const auto next_seeing = [&](int64_t row) {
      while (row < job_.queries && plane.keys_seen(row, 1) <= first) ++row;
      return row;
    };
    for (int64_t row = next_seeing(0); row < job_.queries; row = next_seeing(row + kBand)) {
      const int64_t rows = std::min(kBand, job_.queries - row);
      multiply(query_.from(row), key_transposed_, weights_, rows, channels, keys, Write::kReplace);
      multiply(d_out_.from(row), value_transposed_, d_scores_, rows, value_channels, keys, Write::kReplace);
      differentiate_softmax(plane, row, rows, first, keys);
      multiply(weights_.transposed(), d_out_.from(row), d_value_, keys, rows, value_channels, Write::kAdd);
      multiply(d_scores_.transposed(), query_.from(row), d_key_, keys, rows, channels, Write::kAdd);
      multiply(d_scores_, key_, d_query_.from(row), rows, keys, channels, Write::kAdd);
    }
  }

  // From products in `weights_` and dW in `d_scores_`, to P * mask and the scores' gradient.
  void differentiate_softmax(const AttentionPlane plane, int64_t first_row, int64_t rows, int64_t first,
                             int64_t keys) const {
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      float *weights = weights_.at(row - first_row), *d_scores = d_scores_.at(row - first_row);
      const float delta = deltas_.data[row];
      for (int64_t column = 0; column < keys; column += kWord) {
        const uint32_t dropped = plane.dropped(row, first + column);
        for_vectors(kWord, [&](int64_t lane, int) SD_LAMBDA {
          const int64_t i = column + lane;
          const Floats probabilities = plane.probabilities(load(weights + i), row, first + i);
          const Floats kept = zero_bits(dropped >> lane, probabilities);
          store(weights + i, kept);
          store(d_scores + i, kept * load(d_scores + i) - probabilities * delta);
        });
      }
    }
  }

  const AttentionJob& job_;
  const AttentionGradients& gradients_;
  HiddenKeys hidden_;
  Buffer deltas_, query_, d_query_, d_out_;                           // of the whole plane
  Buffer key_, d_key_, d_value_, key_transposed_, value_transposed_;  // of a tile
  Buffer weights_, d_scores_;                                         // of a band of a tile
};

}  // namespace structdrop
