// One plane of a job: its tensors, what is added to its scores, and its mask.
#pragma once

#include <cmath>

#include "job.h"
#include "matrix.h"

namespace structdrop {

// Planes are worked on in bands of queries and tiles of keys. A band holds whole blocks of a product, and
// begins on a word of the mask whatever the number of keys.
constexpr int64_t kBand = 96, kTile = 64;

// exp(x) for x up to 0, within 2e-7. Below -60 it is 0, so that no product is subnormal, which would be slow.
SD_INLINE Floats exponential(Floats x) {
  // Adding this rounds to a whole number n, and leaves the exponent of 2^n in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats r = x - n * 0x1.62ep-1f - n * 0x1.0bfbe8p-15f;  // ln 2, in two parts
  // The polynomial of least relative error, for |r| up to ln 2 / 2.
  const Floats power =
      1 + r * (0.9999997f + r * (0.4999915f + r * (0.16667636f + r * (0.04189793f + r * 0.008290315f))));
  return x < -60 ? Floats{} : power * Floats(Words(rounded) << 23);
}

class AttentionPlane {
 public:
  // `hidden` is the plane's to fill, and has room for the keys.
  AttentionPlane(const AttentionJob& job, int64_t index, float* hidden)
      : index(index),
        sample(index / job.heads),
        head(index % job.heads),
        query(of(job.query)),
        key(of(job.key, job.group)),
        value(of(job.value, job.group)),
        out(of(job.out)),
        mask(job.mask.at<uint32_t>(sample, head)),
        queries_(job.queries),
        keys_(job.keys),
        causal_(job.causal),
        bias_(job.bias.data ? of(job.bias) : Matrix{}),
        real_(job.real ? job.real + sample * job.keys : nullptr),
        log_sums_(job.log_sums + index * (bias_.data ? 2 : 1) * job.queries),
        hidden_(hidden) {
    for (int64_t column = 0; column < round_up(keys_, kWord); ++column) {
      const bool seen = column < keys_ && is_real(column);
      hidden[column] = seen ? 0 : -INFINITY;
      if (seen) last_real_key_ = column;
    }
  }

  Matrix of(const View& view, int64_t group = 1) const {
    return {view.at<float>(sample, head / group), view.step};
  }

  bool is_real(int64_t token) const { return !real_ || real_[token]; }

  // No query before `end_row` sees a key from this one on.
  int64_t keys_seen(int64_t end_row) const { return std::min(last_real_key_ + 1, causal_ ? end_row : keys_); }

  // A vector of products becomes scores: the bias is added, and hidden keys get minus infinity.
  SD_INLINE Floats scores(Floats products, int64_t row, int64_t column) const {
    products += load(hidden_ + column);
    if (bias_.data && column < keys_)
      products += load(bias_.at(row) + column, static_cast<int>(std::min<int64_t>(keys_ - column, kLanes)));
    if (causal_ && column + kLanes > row + 1) {
      const auto later = Vector<int32_t>(lane_numbers()) > static_cast<int32_t>(row - column);
      products = later ? Floats{} - INFINITY : products;
    }
    return products;
  }

  // The mask's bits for 32 columns. Those beyond the row's end may be anything.
  SD_INLINE uint32_t dropped(int64_t row, int64_t column) const {
    const int64_t bit = row * keys_ + column, last_word = (queries_ * keys_ - 1) >> 5;
    const uint64_t high = mask[std::min((bit >> 5) + 1, last_word)];
    return static_cast<uint32_t>((high << 32 | mask[bit >> 5]) >> (bit & 31));
  }

  void store_log_sum(int64_t row, float peak, float total) const {
    const float log_total = total == 0 ? INFINITY : std::log(total);
    log_sums_[row] = bias_.data ? peak : peak + log_total;
    if (bias_.data) log_sums_[queries_ + row] = log_total;
  }

  SD_INLINE Floats probabilities(Floats products, int64_t row, int64_t column) const {
    Floats logarithms = scores(products, row, column) - log_sums_[row];
    if (bias_.data) logarithms -= log_sums_[queries_ + row];
    return exponential(logarithms);
  }

  const int64_t index, sample, head;
  const Matrix query, key, value, out;
  uint32_t* const mask;

 private:
  const int64_t queries_, keys_;
  const bool causal_;
  const Matrix bias_;
  const bool* const real_;
  float* const log_sums_;
  const float* const hidden_;
  int64_t last_real_key_ = -1;
};

}  // namespace structdrop
