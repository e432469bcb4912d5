// The steps on interleaved tiles, with a plane in each of a vector's lanes.
#pragma once

#include "../rates.h"
#include "tiles.h"

namespace structdrop {

template <class T, bool kRelu> class Interleaved {
 public:
  using W = Wide<T>;

  Interleaved(const Job& job, const Tiling& tiling) : job_(job), width_(tiling.channels) {}

  // `inverses` has room for two rows. The second holds short sums, whose rounding errors stay small.
  void inverse_means(const Tile& tile, W* inverses) const {
    constexpr int64_t kRun = 512;
    const W weight = W{1} / job_.size;
    W* sums = inverses + width_;
    std::fill_n(inverses, width_, 0);
    for (int64_t first = 0; first < job_.size; first += kRun) {
      std::fill_n(sums, width_, 0);
      for (int64_t i = first; i < std::min(first + kRun, job_.size); ++i) {
        const Row x = input(job_, tile, i);
        for_vectors(tile.channels, [=](int64_t c, int count) SD_LAMBDA {
          store(sums + c, load(sums + c) + magnitude(x.read(c, count)) * weight);
        });
      }
      for (int64_t c = 0; c < width_; ++c) inverses[c] += sums[c];
    }
    for (int64_t c = 0; c < width_; ++c) inverses[c] = inverse_mean(inverses[c]);
  }

  // `plane` is the first one's number among the draws. With no `inverses`, all elements are alike.
  void seeds(const Tile& tile, uint64_t key, int64_t plane, float threshold, const W* inverses,
             uint32_t* bits) const {
    std::fill_n(bits, tile.words * width_, 0);
    for (int64_t first = 0; first < tile.size; first += kGroup) {
      if (inverses) {
        // The elements that a last group lacks repeat its last one. Their seeds are never kept.
        Row rows[kGroup];
        for (int k = 0; k < kGroup; ++k)
          rows[k] = input(job_, tile, std::min(first + k, tile.size - 1));
        seed_group(tile, key, plane, first, bits, [&](int k, int64_t c, int count) SD_LAMBDA {
          return convert<float>(magnitude(rows[k].read(c, count)) * load(inverses + c)) * threshold;
        });
      } else {
        seed_group(tile, key, plane, first, bits,
                   [=](int, int64_t, int) SD_LAMBDA { return Floats{} + threshold; });
      }
    }
  }

  // Stores the mask, and counts what it drops from each plane.
  void keep_mask(const Tile& tile, const uint32_t* bits, uint32_t everything, int64_t* dropped) const {
    const int64_t channels = tile.channels;
    std::fill_n(dropped, channels, 0);
    for (int64_t w = 0; w < tile.words; ++w, bits += width_) {
      uint32_t* mask = job_.mask.at<uint32_t>(tile.sample, tile.channel, tile.word + w);
      const uint32_t within = within_plane(tile.word + w, job_.size);
      for (int64_t c = 0; c < channels; ++c) {
        mask[c] = (bits[c] | everything) & within;
        dropped[c] += __builtin_popcount(mask[c]);
      }
    }
  }

  static void apply_mask(const Job& job, const Tile& tile) {
    const W* scales = job.scale.at<W>(tile.sample, tile.channel);
    const bool own_masks = job.mask.channel, own_scales = job.scale.channel;
    const Vector<W> one_scale = Vector<W>{} + *scales;
    const int64_t rows_ahead = divide_up<int64_t>(2048 / sizeof(T), tile.channels);
    const int64_t x_ahead = rows_ahead * job.x.step, y_ahead = rows_ahead * job.y.step;
    for (int64_t i = tile.first; i < tile.first + tile.size; ++i) {
      const Row x = input(job, tile, i);
      T* y = job.y.at<T>(tile.sample, tile.channel, i);
      const uint32_t* mask = job.mask.at<uint32_t>(tile.sample, tile.channel, i / kWord);
      const uint32_t bit = 1u << i % kWord;
      const Words one_mask = Words{} + *mask;
      uint32_t* gate = kRelu ? job.gate.at<uint32_t>(tile.sample, tile.channel, i / kWord) : nullptr;
      for_vectors(tile.channels, [=](int64_t c, int count) SD_LAMBDA {
        // Wide elements wait on memory here. Narrow ones wait on their conversions, and would only lose.
        if (sizeof(T) > 2) {
          __builtin_prefetch(x.x + x_ahead + c);
          if (kRelu && x.residual) __builtin_prefetch(x.residual + x_ahead + c);
          __builtin_prefetch(y + y_ahead + c);
        }
        const Words words = own_masks ? load(mask + c, count) : one_mask;
        const Vector<W> scale = own_scales ? load(scales + c, count) : one_scale;
        const Vector<W> values = x.read(c, count);
        store(y + c, zero_where(words & bit, values * scale), count);
        // A word of the gate begins as the mask's, and gains a bit from each of its 32 rows.
        if (kRelu) {
          const Words so_far = bit == 1 ? words : load(gate + c, count);
          store(gate + c, so_far | (lanes_of_zeros(values) & bit), count);
        }
      });
    }
  }

 private:
  // One element of each of a tile's planes.
  struct Row {
    const T *x, *residual;

    SD_INLINE Vector<W> read(int64_t c, int count) const {
      return kRelu ? load_rectified(x, residual, c, count) : load(x + c, count);
    }
  };

  static SD_INLINE Row input(const Job& job, const Tile& tile, int64_t i) {
    const T* x = job.x.at<T>(tile.sample, tile.channel, i);
    return {x, job.residual_of(x)};
  }

  template <class Chance> SD_INLINE void seed_group(const Tile& tile, uint64_t key, int64_t plane,
                                                    int64_t first, uint32_t* bits, Chance chance) const {
    uint32_t* seeds = bits + first / kWord * width_;
    const int64_t group = (tile.first + first) / kGroup;
    for_vectors(tile.channels, [&](int64_t c, int count) SD_LAMBDA {
      Words words[4], byte{};
      draw_words(key, group, Words{}, plane + c, lane_numbers(), words);
#pragma GCC unroll 8
      for (int k = 0; k < kGroup; ++k)
        byte = convert<float>(draw_of(words, k)) < chance(k, c, count) ? byte | 1u << k : byte;
      store(seeds + c, load(seeds + c) | byte << first % kWord);
    });
  }

  const Job& job_;
  const int64_t width_;  // of a row of bits or inverses
};

}  // namespace structdrop
