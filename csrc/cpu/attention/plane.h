// One plane of a job: its tensors, what is added to its scores, and its mask.
#pragma once

#include <cmath>

#include "job.h"
#include "matrix.h"

namespace structdrop {

// Planes are worked on in bands of queries and tiles of keys. A band holds whole blocks of a product, and
// begins on a word of the mask whatever the number of keys.
constexpr int64_t kBand = 96, kTile = 64;

// Lower scores than these, from their row's peak, get a weight of 0, since subnormal products would be slow.
// Forward's lies below the logarithm of kLeastVisible. Backward multiplies by gradients, which may be tiny.
constexpr float kLeastForwardScore = -70, kLeastBackwardScore = -60;

// exp(x) for x up to 0, within 2e-7. Below `least` it is 0.
SD_INLINE Floats exponential(Floats x, float least) {
  // Adding this rounds to a whole number n, and leaves the exponent of 2^n in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const Floats r = x - n * 0x1.62ep-1f - n * 0x1.0bfbe8p-15f;  // ln 2, in two parts
  // The polynomial of least relative error, for |r| up to ln 2 / 2.
  const Floats power =
      1 + r * (0.9999997f + r * (0.4999915f + r * (0.16667636f + r * (0.04189793f + r * 0.008290315f))));
  return x < least ? Floats{} : power * Floats(Words(rounded) << 23);
}

// Which keys of a plane are hidden. A thread has one, which each of its planes fills.
struct HiddenKeys {
  explicit HiddenKeys(const AttentionJob& job) : padding(1, job.keys), from(job.queries) {}

  Buffer padding;             // for each key, minus infinity if it is padding, and otherwise 0
  std::vector<int64_t> from;  // for each query, a key from which on it sees none
};

class AttentionPlane {
 public:
  AttentionPlane(const AttentionJob& job, int64_t index, HiddenKeys& hidden)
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
        row_bits_(job.by_rows ? round_up(job.keys, kWord) : job.keys),
        causal_(job.causal),
        bias_(job.bias.data ? of(job.bias) : Matrix{}),
        real_(job.real ? job.real + sample * job.keys : nullptr),
        log_sums_(job.log_sums + index * (bias_.data ? 2 : 1) * job.queries),
        padding_(hidden.padding.data),
        hidden_from_(hidden.from.data()) {
    int64_t real_end = 0;
    for (int64_t column = 0; column < round_up(keys_, kWord); ++column) {
      const bool seen = column < keys_ && is_real(column);
      hidden.padding.data[column] = seen ? 0 : -INFINITY;
      if (seen) real_end = column + 1;
    }
    for (int64_t row = 0; row < queries_; ++row) {
      int64_t end = causal_ ? std::min(real_end, row + 1) : real_end;
      while (bias_.data && end >= kLanes && hides_all(load(bias_.at(row) + end - kLanes))) end -= kLanes;
      hidden.from[row] = end;
    }
  }

  Matrix of(const View& view, int64_t group = 1) const {
    return {view.at<float>(sample, head / group), view.step};
  }

  bool is_real(int64_t token) const { return !real_ || real_[token]; }

  // How many of the first keys these rows need. All later ones are hidden from them.
  int64_t keys_seen(int64_t first_row, int64_t rows) const {
    return *std::max_element(hidden_from_ + first_row, hidden_from_ + first_row + rows);
  }

  // A vector of products becomes scores: the bias is added, and hidden keys get minus infinity.
  SD_INLINE Floats scores(Floats products, int64_t row, int64_t column) const {
    products += load(padding_ + column);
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
    const int64_t bit = row * row_bits_ + column, last_word = (queries_ * row_bits_ - 1) >> 5;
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
    return exponential(logarithms, kLeastBackwardScore);
  }

  const int64_t index, sample, head;
  const Matrix query, key, value, out;
  uint32_t* const mask;

 private:
  static SD_INLINE bool hides_all(Floats bias) {
    return bits_at_least(Floats{} - INFINITY, bias) == lowest(kLanes);
  }

  const int64_t queries_, keys_;
  const int64_t row_bits_;  // from one row's mask to the next
  const bool causal_;
  const Matrix bias_;
  const bool* const real_;
  float* const log_sums_;
  const float* const padding_;
  const int64_t* const hidden_from_;
};

}  // namespace structdrop
