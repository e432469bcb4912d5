// The per-token form of tokens and attention maps: y = x * mask * count / kept, row by row.
//
// A sequence is a sample of tokens, with a row for each head, or one attention map, with a row for each
// query. It is swept a band of tokens at a time, in the order of memory, which is that of the masks and
// scales too. A band is read before it is written, so y may be x.
#pragma once

#include "../dilation.h"
#include "run_draws.h"

namespace structdrop {

template <class T> class RowSweep {
 public:
  using W = Wide<T>;

  RowSweep(const CausalJob& job, const Method& method, int threads, const std::vector<Pass>& passes)
      : job_(job),
        method_(method),
        everything_(Odds(method).everything),
        heads_(job.attention ? 1 : job.channels),
        words_(words_in(job.row)),
        band_tokens_(std::clamp<int64_t>(kBandElements / (heads_ * words_ * kWord), 1, job.rows)),
        band_rows_(band_tokens_ * heads_),
        along_rows_(band_rows_, job.row, passes),
        draws_(threads, RunDraws<T>(method, heads_, job.row)),
        means_(threads, band_rows_),
        bits_(threads, 2 * along_rows_.buffer_size()),
        seen_(threads, job.attention ? band_rows_ * words_ : 0) {}

  int64_t sequences() const { return job_.samples * job_.channels / heads_; }
  int64_t length() const { return job_.rows; }

  // Does the tokens of one sequence from `begin` up to `end`.
  void sweep(int64_t sequence, int64_t begin, int64_t end, int thread) {
    const int64_t sample = sequence * heads_ / job_.channels, channel = sequence * heads_ % job_.channels;
    const uint32_t* padding = job_.attention && job_.padding ? job_.padding + sample * words_ : nullptr;
    uint32_t* bits = bits_[thread] + along_rows_.margin();
    const int64_t phase = phase_of(*method_.key, method_.first_sample + sample, job_.run);
    NextRun next{(begin + phase) / job_.run, begin, phase};
    for (int64_t first = begin; first < end; first += band_tokens_) {
      const Band band{sample, channel, first, std::min(band_tokens_, end - first), padding};
      job_.attention ? means_of_seen(band, means_[thread], seen_[thread]) : means(band, means_[thread]);
      seeds(band, means_[thread], draws_[thread], next, bits);
      keep_mask(band, along_rows_.grow(bits, bits + along_rows_.buffer_size()), seen_[thread]);
      apply_mask(band);
    }
  }

 private:
  // With its limits and its output, a band of this many elements stays in the first-level cache.
  static constexpr int64_t kBandElements = 2048;

  struct Band {
    int64_t sample, channel, first, tokens;
    const uint32_t* padding;  // of its keys, if any
  };

  // The run that is drawn next, the token at which that is due, and the sample's phase.
  struct NextRun {
    int64_t number, token, phase;
  };

  template <class Element> static SD_INLINE Element* start(const View& view, const Band& band) {
    return view.at<Element>(band.sample, band.channel, band.first);
  }

  SD_INLINE bool is_real(const Band& band, int64_t token) const {
    return !job_.real || job_.real[band.sample * job_.rows + band.first + token];
  }

  // Calls body(index in the band, head, x, y, size) for the rows of tokens `first` to `end` of the band.
  // Heads of 64, the commonest, get code with no inner loop.
  template <class Body>
  SD_INLINE void for_rows(const Band& band, int64_t first, int64_t end, Body body) const {
    const int64_t heads = heads_, x_step = job_.x.step, y_step = job_.y.step;
    const T* x = start<T>(job_.x, band);
    T* y = start<T>(job_.y, band);
    const auto each = [=](int64_t size) SD_LAMBDA {
      for (int64_t token = first, row = first * heads; token < end; ++token)
        for (int64_t head = 0; head < heads; ++head, ++row)
          body(row, head, x + token * x_step + head * size, y + token * y_step + head * size, size);
    };
    job_.row == 64 ? each(64) : each(job_.row);
  }

  SD_STEP void means(const Band band, W* means) const {
    const W weight = W{1} / job_.row;
    for_rows(band, 0, band.tokens, [=](int64_t row, int64_t, const T* x, T*, int64_t size) SD_LAMBDA {
      means[row] = sum_over(
          size, [=](int64_t i, int count) SD_LAMBDA { return magnitude(load(x + i, count)) * weight; });
    });
  }

  // For attention. `seen` gets a bit for each key that a query sees.
  SD_STEP void means_of_seen(const Band band, W* means, uint32_t* seen) const {
    const W weight = W{1} / job_.row;
    for (int64_t row = 0; row < band.tokens; ++row, seen += words_) {
      const T* x = start<T>(job_.x, band) + row * job_.x.step;
      Vector<W> sum{};
      int64_t keys = 0;
      for_words(job_.row, [&](int64_t word, int length) SD_LAMBDA {
        const uint32_t padding = band.padding ? band.padding[word] : 0;
        Vector<W> part{};
        uint32_t bits = 0;
        for_vectors(length, [&](int bit, int count) SD_LAMBDA {
          const Vector<W> real = zero_bits(padding, magnitude(load(x + word * kWord + bit, count)), bit);
          part += real * weight;
          bits |= bits_at_least(real, Vector<W>{} + W{kLeastVisible}) << bit;
        });
        sum += part;
        keys += __builtin_popcount(seen[word] = bits);
      });
      means[row] = sum_lanes(sum) * (static_cast<W>(job_.row) / static_cast<W>(keys));
    }
  }

  SD_STEP void seeds(const Band band, const W* means, RunDraws<T>& draws, NextRun& next,
                     uint32_t* bits) const {
    const typename RunDraws<T>::Seeds seeds(draws);
    const int64_t ahead = band.tokens * job_.x.step;
    for (int64_t token = 0, end; token < band.tokens; token = end) {
      if (band.first + token == next.token) {
        draws.draw(method_.draws_for(band.sample * job_.channels + band.channel), next.number, job_.row);
        next.token = ++next.number * job_.run - next.phase;
      }
      end = std::min(band.tokens, next.token - band.first);
      for_rows(band, token, end, [=](int64_t row, int64_t head, const T* x, T* y, int64_t size) SD_LAMBDA {
        for (int64_t i = 0; i < size; i += 64 / sizeof(T)) {
          __builtin_prefetch(x + ahead + i, 0, 2);
          __builtin_prefetch(y + ahead + i, 0, 2);
        }
        seeds.find(head, x, size, means[row], bits + row * words_in(size));
      });
    }
    if (band.padding)
      for (int64_t row = 0, words = words_; row < band.tokens; ++row)
        for (int64_t w = 0; w < words; ++w) bits[row * words + w] &= ~band.padding[w];
  }

  // Stores each row's mask and scale.
  SD_STEP void keep_mask(const Band band, const uint32_t* bits, const uint32_t* seen) const {
    const int64_t words = words_, heads = heads_, size = job_.row;
    const uint32_t everything = everything_, last = within_plane(words - 1, size);
    const bool attention = job_.attention;
    const Rescale rescale = method_.rescale;
    uint32_t* mask = start<uint32_t>(job_.mask, band);
    W* scale = start<W>(job_.scale, band);
    for (int64_t token = 0; token < band.tokens; ++token) {
      const uint32_t real = is_real(band, token) ? ~0u : 0;
      for (int64_t head = 0; head < heads; ++head, bits += words, mask += words) {
        int64_t count = size, dropped = 0;
        const auto blocks = [=](int64_t w) SD_LAMBDA {
          return (bits[w] | everything) & real & (w == words - 1 ? last : ~0u);
        };
        if (attention) {
          count = 0;
          for (int64_t w = 0; w < words; ++w, ++seen) {
            mask[w] = blocks(w) & ~(band.padding ? band.padding[w] : 0);
            count += __builtin_popcount(*seen);
            dropped += __builtin_popcount(*seen & mask[w]);
          }
        } else {
          for (int64_t w = 0; w < words; ++w) dropped += __builtin_popcount(mask[w] = blocks(w));
        }
        *scale++ = row_scale<W>(rescale, count, dropped);
      }
    }
  }

  SD_STEP void apply_mask(const Band band) const {
    const uint32_t* mask = start<uint32_t>(job_.mask, band);
    const W* scales = start<W>(job_.scale, band);
    for_rows(band, 0, band.tokens, [=](int64_t row, int64_t, const T* x, T* y, int64_t size) SD_LAMBDA {
      apply_run(x, y, size, mask + row * words_in(size), band.padding, scales[row]);
    });
  }

  const CausalJob job_;
  const Method method_;
  const uint32_t everything_;
  const int64_t heads_, words_;  // the rows of a token, and the words of a row
  const int64_t band_tokens_, band_rows_;
  const Dilation along_rows_;
  std::vector<RunDraws<T>> draws_;  // for each thread
  const Scratch<W> means_;
  const Scratch<uint32_t> bits_, seen_;
};

}  // namespace structdrop
