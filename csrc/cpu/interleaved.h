// The steps on interleaved tiles, with a plane in each of a vector's lanes.
#pragma once

#include "../rates.h"
#include "tiles.h"

namespace structdrop {

template <class T> class Interleaved {
 public:
  using W = Wide<T>;

  Interleaved(const Job& job, const Tiling& tiling)
      : job_(job), input_(job.relu ? job.y : job.x), width_(tiling.channels) {}

  // `inverses` has room for two rows. The second holds short sums, whose rounding errors stay small.
  SD_STEP void inverse_means(const Tile& tile, W* inverses) const {
    constexpr int64_t kRun = 512;
    const W weight = W{1} / job_.size;
    W* sums = inverses + width_;
    std::fill_n(inverses, width_, 0);
    for (int64_t first = 0; first < job_.size; first += kRun) {
      std::fill_n(sums, width_, 0);
      for (int64_t i = first; i < std::min(first + kRun, job_.size); ++i) {
        const T* x = input_.at<T>(tile.sample, tile.channel, i);
        for_vectors(tile.channels, [=](int64_t c, int count) SD_LAMBDA {
          store(sums + c, load(sums + c) + magnitude(load(x + c, count)) * weight);
        });
      }
      for (int64_t c = 0; c < width_; ++c) inverses[c] += sums[c];
    }
    for (int64_t c = 0; c < width_; ++c) inverses[c] = inverse_mean(inverses[c]);
  }

  // `plane` is the first one's number among the draws. With no `inverses`, all elements are alike.
  template <bool kBounded> SD_STEP void seeds(const Tile& tile, uint64_t key, int64_t plane, float threshold,
                                              float bound, const W* inverses, uint32_t* bits) const {
    std::fill_n(bits, tile.words * width_, 0);
    for (int64_t first = 0; first < tile.size; first += kGroup) {
      if (kBounded || inverses) {
        // The elements that a last group lacks repeat its last one. Their seeds are never kept.
        const T* rows[kGroup];
        for (int k = 0; k < kGroup; ++k)
          rows[k] = input_.at<T>(tile.sample, tile.channel, std::min(first + k, tile.size - 1));
        seed_group(tile, key, plane, first, bits, [&](int k, int64_t c, int count) SD_LAMBDA {
          const Floats saliency = convert<float>(magnitude(load(rows[k] + c, count)) * load(inverses + c));
          return (kBounded ? at_most(bound, saliency) : saliency) * threshold;
        });
      } else {
        seed_group(tile, key, plane, first, bits,
                   [=](int, int64_t, int) SD_LAMBDA { return Floats{} + threshold; });
      }
    }
  }

  // Stores the mask, and counts what it drops from each plane. If `gated`, it joins the bits that are there.
  SD_STEP void keep_mask(const Tile& tile, const uint32_t* bits, uint32_t everything, bool gated,
                         int64_t* dropped) const {
    const int64_t channels = tile.channels;
    std::fill_n(dropped, channels, 0);
    for (int64_t w = 0; w < tile.words; ++w, bits += width_) {
      uint32_t* mask = job_.mask.at<uint32_t>(tile.sample, tile.channel, tile.word + w);
      const uint32_t within = within_plane(tile.word + w, job_.size);
      for (int64_t c = 0; c < channels; ++c) {
        const uint32_t word = (bits[c] | everything) & within;
        mask[c] = gated ? mask[c] | word : word;
        dropped[c] += __builtin_popcount(word);
      }
    }
  }

  // Sets y to relu(x + residual), and the gate to its zeros. If `masked`, the gate gets the mask's bits too.
  SD_STEP static void rectify(const Job job, const Tile tile, bool masked) {
    for (int64_t i = tile.first; i < tile.first + tile.size; ++i) {
      const T *x = job.x.at<T>(tile.sample, tile.channel, i), *residual = job.residual_of(x);
      T* y = job.y.at<T>(tile.sample, tile.channel, i);
      uint32_t* gate = job.gate.at<uint32_t>(tile.sample, tile.channel, i / kWord);
      const uint32_t bit = 1u << i % kWord;
      if (bit == 1) {  // each word then gains a bit from each of its rows
        const uint32_t* mask = job.mask.at<uint32_t>(tile.sample, tile.channel, i / kWord);
        for (int64_t c = 0; c < tile.channels; ++c) gate[c] = masked ? mask[c * job.mask.channel] : 0;
      }
      for_vectors(tile.channels, [=](int64_t c, int count) SD_LAMBDA {
        note_zeros(rectify_vector(load(x + c, count), residual, y, c, count), gate + c, bit, count);
      });
    }
  }

  static void apply_mask(const Job& job, const Tile& tile) { apply_with<Epilogue::kNone>(job, tile); }

  template <Epilogue kEpilogue> SD_STEP static void apply_with(const Job& job, const Tile& tile) {
    const W* scales = job.scale.at<W>(tile.sample, tile.channel);
    const bool own_masks = job.mask.channel, own_scales = job.scale.channel;
    const Vector<W> one_scale = Vector<W>{} + *scales;
    const int64_t rows_ahead = divide_up<int64_t>(2048 / sizeof(T), tile.channels);
    const int64_t x_ahead = rows_ahead * job.x.step, y_ahead = rows_ahead * job.y.step;
    for (int64_t i = tile.first; i < tile.first + tile.size; ++i) {
      const T *x = job.x.at<T>(tile.sample, tile.channel, i), *residual = job.residual_of(x);
      T *y = job.y.at<T>(tile.sample, tile.channel, i), *passed = job.passed_of(y);
      const uint32_t* mask = job.mask.at<uint32_t>(tile.sample, tile.channel, i / kWord);
      uint32_t* gate = job.gate.at<uint32_t>(tile.sample, tile.channel, i / kWord);
      const uint32_t bit = 1u << i % kWord;
      if (kEpilogue == Epilogue::kAddRelu && bit == 1) std::fill_n(gate, tile.channels, 0);
      const Words one_mask = Words{} + *mask;
      for_vectors(tile.channels, [=](int64_t c, int count) SD_LAMBDA {
        // Wide elements wait on memory here. Narrow ones wait on their conversions, and would only lose.
        if (sizeof(T) > 2) {
          __builtin_prefetch(x + x_ahead + c);
          __builtin_prefetch(y + y_ahead + c);
          if (kEpilogue == Epilogue::kAddRelu) __builtin_prefetch(residual + x_ahead + c);
          if (kEpilogue == Epilogue::kGate) __builtin_prefetch(passed + y_ahead + c);
        }
        const Words words = own_masks ? load(mask + c, count) : one_mask;
        const Vector<W> scale = own_scales ? load(scales + c, count) : one_scale;
        Vector<W> v = load(x + c, count);
        if constexpr (kEpilogue == Epilogue::kGate) {
          v = zero_where(load(gate + c, count) & bit, v);
          store(passed + c, v, count);
        }
        v = zero_where(words & bit, v * scale);
        if constexpr (kEpilogue == Epilogue::kAddRelu)
          note_zeros(rectify_vector(rounded(v, T{}), residual, y, c, count), gate + c, bit, count);
        else
          store(y + c, v, count);
      });
    }
  }

 private:
  // Sets `bit` in the word of each lane that is zero.
  static SD_INLINE void note_zeros(Vector<W> v, uint32_t* gate, uint32_t bit, int count) {
    store(gate, load(gate, count) | (lanes_of_zeros(v) & bit), count);
  }

  template <class Chance> SD_INLINE void seed_group(const Tile& tile, uint64_t key, int64_t plane,
                                                    int64_t first, uint32_t* bits, Chance chance) const {
    uint32_t* seeds = bits + first / kWord * width_;
    const int64_t group = (tile.first + first) / kGroup;
    // Philox leaves memory idle, so fetch meanwhile the same rows of the next sample, if they lie end to end.
    // A larger sample would leave the cache again before its turn.
    constexpr int64_t kMostFetched = (2 << 20) / sizeof(T);
    const bool fetches = job_.y.data && job_.x.step == tile.channels && tile.size == job_.size &&
                         job_.x.sample <= kMostFetched;
    const T* next = job_.x.at<T>(tile.sample + 1, tile.channel, first);
    // An epilogue reads this sample's residual first.
    const T* next_residual = job_.residual_of(job_.relu ? next : next - job_.x.sample);
    for_vectors(tile.channels, [&](int64_t c, int count) SD_LAMBDA {
      if (fetches) prefetch_groups(next + c * kGroup);
      if (fetches && next_residual) prefetch_groups(next_residual + c * kGroup);
      Words words[4], byte{};
      draw_words(key, group, Words{}, plane + c, lane_numbers(), words);
#pragma GCC unroll 8
      for (int k = 0; k < kGroup; ++k) byte |= Words(float_draw(words, k) < chance(k, c, count)) & 1u << k;
      store(seeds + c, load(seeds + c) | byte << first % kWord);
    });
  }

  const Job& job_;
  const View input_;     // after a ReLU, that is y
  const int64_t width_;  // of a row of bits or inverses
};

}  // namespace structdrop
