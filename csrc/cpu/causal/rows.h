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
        everything_(Seeding(method).everything),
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
      uint32_t* blocks = along_rows_.grow(bits, bits + along_rows_.buffer_size());
      if (everything_ || job_.real) override_blocks(band, blocks);
      job_.attention ? apply<true>(band, blocks, seen_[thread]) : apply<false>(band, blocks, nullptr);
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

  // Calls body(index in the band, head, x, y, size) for the rows of tokens `first` to `end` of the band.
  // Heads of 32 and 64, which are short and common, get code with no inner loop.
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
    job_.row == 64 ? each(64) : job_.row == 32 ? each(32) : each(job_.row);
  }

  SD_STEP void means(const Band band, W* means) const {
    const W weight = W{1} / job_.row;
    for_rows(band, 0, band.tokens, [=](int64_t row, int64_t, const T* x, T*, int64_t size) SD_LAMBDA {
      means[row] = sum_magnitudes(x, size, weight);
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
    const int64_t next_band = band.tokens * job_.x.step;
    for (int64_t token = 0, end; token < band.tokens; token = end) {
      if (band.first + token == next.token) {
        draws.draw(method_.draws_for(band.sample * job_.channels + band.channel), next.number, job_.row);
        next.token = ++next.number * job_.run - next.phase;
      }
      end = std::min(band.tokens, next.token - band.first);
      for_rows(band, token, end, [=](int64_t row, int64_t head, const T* x, T*, int64_t size) SD_LAMBDA {
        seeds.find(head, x, size, means[row], bits + row * words_in(size), next_band);
      });
    }
    if (band.padding)
      for (int64_t row = 0, words = words_; row < band.tokens; ++row)
        for (int64_t w = 0; w < words; ++w) bits[row * words + w] &= ~band.padding[w];
  }

  // At p == 1 every element is dropped, and padding never is.
  SD_STEP void override_blocks(const Band band, uint32_t* blocks) const {
    const int64_t words = words_, heads = heads_, size = job_.row;
    const uint32_t everything = everything_;
    for (int64_t token = 0; token < band.tokens; ++token, blocks += heads * words) {
      if (!job_.is_real(band.sample, band.first + token)) {
        std::fill_n(blocks, heads * words, 0);
      } else if (everything || band.padding) {
        for (uint32_t* row = blocks; row < blocks + heads * words; row += words)
          for (int64_t w = 0; w < words; ++w)
            row[w] = (row[w] | everything) & within_plane(w, size) & ~(band.padding ? band.padding[w] : 0);
      }
    }
  }

  // Stores each row's mask, scale and output.
  template <bool kAttention>
  SD_STEP void apply(const Band band, const uint32_t* blocks, const uint32_t* seen) const {
    std::copy_n(blocks, band.tokens * heads_ * words_, start<uint32_t>(job_.mask, band));
    W* scales = start<W>(job_.scale, band);
    const Rescale rescale = method_.rescale;
    const int64_t next_band = band.tokens * job_.y.step;
    for_rows(band, 0, band.tokens, [=](int64_t row, int64_t, const T* x, T* y, int64_t size) SD_LAMBDA {
      const int64_t first = row * words_in(size);
      int64_t count = kAttention ? 0 : size, dropped = 0;
      for (int64_t w = first; w < first + words_in(size); ++w) {
        if (kAttention) count += __builtin_popcount(seen[w]);
        dropped += __builtin_popcount(kAttention ? blocks[w] & seen[w] : blocks[w]);
      }
      const W scale = scales[row] = row_scale<W>(rescale, count, dropped);
      for_words(size, [=](int64_t word, int length) SD_LAMBDA {
        const int64_t i = word * kWord;
        const uint32_t padding = kAttention && band.padding ? band.padding[word] : 0;
        prefetch_word(y + next_band + i);
        apply_word(x + i, y + i, length, blocks[first + word], padding, scale);
      });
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
