// The causal form of tokens and attention maps.
//
// A sequence is a sample of tokens, with a row for each head, or one attention map, with a row for each
// query. It is swept a band of tokens at a time, in the order of memory, which is that of the masks and
// scales too.
#pragma once

#include "../../rates.h"
#include "../runs.h"
#include "blocks.h"

namespace structdrop {

template <class T> class RowSweep {
 public:
  using W = Wide<T>;

  RowSweep(const CausalJob& job, const Method& method, int threads)
      : job_(job),
        method_(method),
        odds_(method),
        heads_(job.attention ? 1 : job.channels),
        words_(words_in(job.row)),
        groups_(divide_up<int64_t>(job.row, kGroup)),
        block_(std::min(job.later_rows + 1, job.rows)),
        band_tokens_(std::clamp<int64_t>(kBandElements / (heads_ * words_ * kWord), 1, job.rows)),
        band_rows_(band_tokens_ * heads_),
        passes_(passes_along(job.row, job.along_row)),
        along_rows_(band_rows_, job.row, passes_),
        counters_(divide_up<int64_t>(band_rows_ * groups_, kLanes)),
        inverses_(threads, band_rows_),
        random_(threads, (4 * counters_.size() + 1) * kLanes),
        bits_(threads, 2 * along_rows_.buffer_size()),
        seen_(threads, job.attention ? band_rows_ * words_ : 0),
        earlier_(threads, EarlierSeeds::memory_for(heads_ * words_, block_)) {
    // Philox runs across a band's rows, so that short ones fill its lanes.
    for (size_t i = 0; i < counters_.size(); ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint32_t index = static_cast<uint32_t>(i * kLanes) + group_of_lane(lane);
        const uint32_t row = index / static_cast<uint32_t>(groups_);
        counters_[i].group[lane] = index % static_cast<uint32_t>(groups_);
        counters_[i].token[lane] = row / static_cast<uint32_t>(heads_);
        counters_[i].head[lane] = row % static_cast<uint32_t>(heads_);
      }
    }
  }

  int64_t sequences() const { return job_.samples * job_.channels / heads_; }
  int64_t length() const { return job_.rows; }

  // Does the tokens of one sequence from `begin` up to `end`. It draws again the seeds that reach them.
  void sweep(int64_t sequence, int64_t begin, int64_t end, int thread) const {
    const int64_t sample = sequence * heads_ / job_.channels, channel = sequence * heads_ % job_.channels;
    const uint32_t* padding = job_.attention && job_.padding ? job_.padding + sample * words_ : nullptr;
    uint32_t* bits = bits_[thread] + along_rows_.margin();
    EarlierSeeds earlier(heads_ * words_, block_, earlier_[thread]);
    for (int64_t first = std::max<int64_t>(begin - block_ + 1, 0); first < end;) {
      const int64_t tokens = std::min(band_tokens_, (first < begin ? begin : end) - first);
      const Band band{sample, channel, first, tokens, padding};
      job_.attention ? inverse_means_of_seen(band, inverses_[thread], seen_[thread])
                     : inverse_means(band, inverses_[thread]);
      draw(band, random_[thread]);
      seeds(band, random_[thread], inverses_[thread], bits);
      earlier.join(bits, tokens);
      if (first >= begin) {
        keep_mask(band, along_rows_.grow(bits, bits + along_rows_.buffer_size()), seen_[thread]);
        apply_mask(band);
      }
      first += tokens;
    }
  }

 private:
  // With its draws and its output, a band of this many elements stays in the first-level cache.
  static constexpr int64_t kBandElements = 2048;

  struct Band {
    int64_t sample, channel, first, tokens;
    const uint32_t* padding;  // of its keys, if any
  };

  // One vector of Philox's counters, from the start of a band.
  struct Counters {
    uint32_t group[kLanes], token[kLanes], head[kLanes];
  };

  template <class Element> static SD_INLINE Element* start(const View& view, const Band& band) {
    return view.at<Element>(band.sample, band.channel, band.first);
  }

  SD_INLINE bool is_real(const Band& band, int64_t token) const {
    return !job_.real || job_.real[band.sample * job_.rows + band.first + token];
  }

  // Calls body(index in the band, token in the band, x, y, size) for each row. Heads of 64, the commonest,
  // get code with no inner loop.
  template <class Body> SD_INLINE void for_rows(const Band& band, Body body) const {
    const int64_t heads = heads_, tokens = band.tokens, x_step = job_.x.step, y_step = job_.y.step;
    const T* x = start<T>(job_.x, band);
    T* y = start<T>(job_.y, band);
    const auto each = [=](int64_t size) SD_LAMBDA {
      for (int64_t token = 0, row = 0; token < tokens; ++token)
        for (int64_t head = 0; head < heads; ++head, ++row)
          body(row, token, x + token * x_step + head * size, y + token * y_step + head * size, size);
    };
    job_.row == 64 ? each(64) : each(job_.row);
  }

  SD_STEP void inverse_means(const Band band, W* inverses) const {
    const W weight = W{1} / job_.row;
    for_rows(band, [=](int64_t row, int64_t, const T* x, T*, int64_t size) SD_LAMBDA {
      inverses[row] = sum_over(
          size, [=](int64_t i, int count) SD_LAMBDA { return magnitude(load(x + i, count)) * weight; });
    });
    invert(band, inverses);
  }

  // For attention. `seen` gets a bit for each key that a query sees.
  SD_STEP void inverse_means_of_seen(const Band band, W* inverses, uint32_t* seen) const {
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
      inverses[row] = sum_lanes(sum) * (static_cast<W>(job_.row) / static_cast<W>(keys));
    }
    invert(band, inverses);
  }

  // Turns means into their inverses, and into 0, which gives no seeds, for padding.
  SD_INLINE void invert(const Band& band, W* means) const {
    for (int64_t row = 0; row < band.tokens * heads_; ++row) means[row] = inverse_mean(means[row]);
    for (int64_t token = 0; token < band.tokens; ++token)
      if (!is_real(band, token)) std::fill_n(means + token * heads_, heads_, 0);
  }

  SD_STEP void draw(const Band band, uint32_t* random) const {
    const uint64_t key = *method_.key, plane = method_.draws_for(band.sample * job_.channels + band.channel);
    const int64_t vectors = divide_up<int64_t>(band.tokens * heads_ * groups_, kLanes);
    const Counters* counters = counters_.data();
    const T *next_x = start<T>(job_.x, band) + band.tokens * job_.x.step, *y = start<T>(job_.y, band);
    for (int64_t i = 0; i < vectors; ++i) {
      Words words[4];
      draw_row_words(key, load(counters[i].group),
                     static_cast<uint32_t>(band.first) + load(counters[i].token), plane,
                     load(counters[i].head), words);
      store_groups(random + 4 * kLanes * i, words);
      // Philox leaves memory idle, so fetch meanwhile what comes next.
      prefetch_groups(y + i * kLanes * kGroup);
      prefetch_groups(next_x + i * kLanes * kGroup);
    }
  }

  SD_STEP void seeds(const Band band, const uint32_t* random, const W* inverses, uint32_t* bits) const {
    const float threshold = odds_.threshold, bound = static_cast<float>(method_.max_saliency);
    const int64_t words = words_, groups = groups_;
    for_rows(band, [=](int64_t row, int64_t, const T* x, T*, int64_t size) SD_LAMBDA {
      const W inverse = inverses[row];
      find_seeds(random + 4 * row * groups, size, bits + row * words, [=](int64_t i, int count) SD_LAMBDA {
        return at_most(bound, convert<float>(magnitude(load(x + i, count)) * inverse)) * threshold;
      });
    });
    if (band.padding)
      for (int64_t row = 0; row < band.tokens; ++row)
        for (int64_t w = 0; w < words; ++w) bits[row * words + w] &= ~band.padding[w];
  }

  // Stores each row's mask and scale.
  SD_STEP void keep_mask(const Band band, const uint32_t* bits, const uint32_t* seen) const {
    const int64_t words = words_, heads = heads_, size = job_.row;
    const uint32_t everything = odds_.everything, last = within_plane(words - 1, size);
    const bool attention = job_.attention, rescales = method_.rescale != Rescale::kNone;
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
        *scale++ = rescales && count ? scale_of<W>(Rescale::kPlane, count, dropped, 0) : 1;
      }
    }
  }

  SD_STEP void apply_mask(const Band band) const {
    const uint32_t* mask = start<uint32_t>(job_.mask, band);
    const W* scales = start<W>(job_.scale, band);
    for_rows(band, [=](int64_t row, int64_t, const T* x, T* y, int64_t size) SD_LAMBDA {
      apply_run(x, y, size, mask + row * words_in(size), band.padding, scales[row]);
    });
  }

  const CausalJob job_;
  const Method method_;
  const Odds odds_;
  const int64_t heads_;           // rows for each token
  const int64_t words_, groups_;  // in a row
  const int64_t block_;           // tokens
  const int64_t band_tokens_, band_rows_;
  const std::vector<Pass> passes_;
  const Dilation along_rows_;
  std::vector<Counters> counters_;
  const Scratch<W> inverses_;
  const Scratch<uint32_t> random_, bits_, seen_, earlier_;
};

}  // namespace structdrop
