// The steps on tiles that are planar or by rows, with a vector's lanes along a plane.
//
// Each step takes a span of every plane before the next span, which for rows is the order of memory.
// Steps work on copies of the job and the tile. A store might change the originals, for all that the
// compiler knows, so it would read them again for each plane.
#pragma once

#include "../rates.h"
#include "plane.h"
#include "runs.h"
#include "tiles.h"

namespace structdrop {

template <class Plane> class Planar {
 public:
  using T = typename Plane::T;
  using W = Wide<T>;

  Planar(const Job& job, const Tiling& tiling)
      : job_(job),
        input_(job.relu ? job.y : job.x),
        span_(span_for(job, tiling.channels)),
        groups_(divide_up<int64_t>(span_, kGroup)) {
    // Philox runs across a tile's planes too, so that small ones fill its lanes.
    for (int64_t first = 0; first < tiling.channels * groups_; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint32_t index = static_cast<uint32_t>(first) + group_of_lane(lane);
        lane_groups_[first + lane] = index % static_cast<uint32_t>(groups_);
        lane_planes_[first + lane] = index / static_cast<uint32_t>(groups_);
      }
    }
  }

  SD_STEP void inverse_means(const Tile& tile, W* inverses) const {
    const W weight = W{1} / job_.count(tile.sample);
    double means[Tiling::kMostPlanes];
    std::fill_n(means, tile.channels, 0);
    alignas(64) T spare[kSpare];
    for (int64_t first = 0; first < job_.size; first += span_) {
      const uint32_t* padding = padding_of(job_, tile.sample, first);
      for_planes(tile, std::min(span_, job_.size - first), [&](int64_t c, int64_t size) SD_LAMBDA {
        const Plane x(job_, input_, {tile.sample, tile.channel + c, first, size}, spare);
        means[c] += part_of_mean(x, padding, size, weight);
      });
    }
    for (int64_t c = 0; c < tile.channels; ++c) inverses[c] = inverse_mean(static_cast<W>(means[c]));
  }

  // `plane` is the first one's number among the draws. With no `inverses`, all elements are alike.
  template <bool kBounded> SD_STEP void seeds(const Tile tile, uint64_t key, int64_t plane, float threshold,
                                              float bound, const W* inverses, uint32_t* bits) const {
    if (!inverses) return uniform_seeds(tile, key, plane, threshold, bits);
    const Job job = job_;
    const View input = input_;
    alignas(64) uint32_t words[4 * (kMostGroups + 2 * kLanes)];
    alignas(64) T spare[kSpare];
    for (int64_t done = 0; done < tile.size; done += span_) {
      const int64_t first = tile.first + done, size = std::min(span_, tile.size - done);
      draw(tile, key, plane, first, size, words);
      for_planes<!kBounded>(tile, size, [&](int64_t c, int64_t size) SD_LAMBDA {
        const Plane x(job, input, {tile.sample, tile.channel + c, first, size}, spare);
        const W inverse = inverses[c];
        uint32_t* seeds = bits + c * tile.words + done / kWord;
        find_seeds(words + 4 * c * groups_, size, seeds, [=](int64_t i, int count) SD_LAMBDA {
          const Floats saliency = convert<float>(magnitude(x.read(i, count)) * inverse);
          return (kBounded ? at_most(bound, saliency) : saliency) * threshold;
        });
      });
    }
    clear_padding(tile, bits);
  }

  // Stores the mask, and counts what it drops from each plane. If `gated`, it joins the bits that are there.
  SD_STEP void keep_mask(const Tile tile, const uint32_t* bits, uint32_t everything, bool gated,
                         int64_t* dropped) const {
    const View masks = job_.mask;
    const uint32_t last = within_plane(tile.word + tile.words - 1, job_.size);
    const uint32_t* padding = padding_of(job_, tile.sample, tile.first);
    const int64_t step = Plane::kStrided ? masks.step : 1;
    for (int64_t c = 0; c < tile.channels; ++c, bits += tile.words) {
      uint32_t* mask = masks.at<uint32_t>(tile.sample, tile.channel + c, tile.word);
      const auto keep = [=](int64_t w, uint32_t within) SD_LAMBDA {
        const uint32_t word = (bits[w] | everything) & within & ~(padding ? padding[w] : 0);
        mask[w * step] = gated ? mask[w * step] | word : word;
        return __builtin_popcount(word);
      };
      int64_t count = keep(tile.words - 1, last);
      for (int64_t w = 0; w < tile.words - 1; ++w) count += keep(w, ~0u);
      dropped[c] = count;
    }
  }

  // Sets y to relu(x + residual), and the gate to its zeros. If `masked`, the gate gets the mask's bits too.
  SD_STEP static void rectify(const Job job, const Tile tile, bool masked) {
    if (Plane::kPadded) return;  // no such job has a ReLU
    for_planes(tile, tile.size, [&](int64_t c, int64_t size) SD_LAMBDA {
      c += tile.channel;
      const T *x = job.x.at<T>(tile.sample, c, tile.first), *residual = job.residual_of(x);
      T* y = job.y.at<T>(tile.sample, c, tile.first);
      const uint32_t* mask = job.mask.at<uint32_t>(tile.sample, c, tile.word);
      uint32_t* gate = job.gate.at<uint32_t>(tile.sample, c, tile.word);
      for_words(size, [=](int64_t word, int length) SD_LAMBDA {
        uint32_t zeros = 0;
        for_vectors(length, [&](int bit, int count) SD_LAMBDA {
          const int64_t i = word * kWord + bit;
          zeros |= bits_of_zeros(rectify_vector(load(x + i, count), residual, y, i, count)) << bit;
        });
        gate[word] = (zeros & lowest(length)) | (masked ? mask[word] : 0);
      });
    });
  }

  SD_STEP static void apply_mask(const Job job, const Tile tile) {
    if (Plane::kPadded && job.row) return apply_mask_by_rows(job, tile);
    const T* x = job.x.at<T>(tile.sample, tile.channel, tile.first);
    T* y = job.y.at<T>(tile.sample, tile.channel, tile.first);
    const uint32_t* mask = job.mask.at<uint32_t>(tile.sample, tile.channel, tile.word);
    const uint32_t* padding = padding_of(job, tile.sample, tile.first);
    const W* scales = job.scale.at<W>(tile.sample, tile.channel);
    for_planes(tile, tile.size, [&](int64_t c, int64_t size) SD_LAMBDA {
      apply_run(x + c * job.x.channel, y + c * job.y.channel, size, mask + c * job.mask.channel, padding,
                scales[c * job.scale.channel]);
    });
  }

  // `apply_mask`, with an epilogue.
  template <Epilogue kEpilogue> SD_STEP static void apply_with(const Job job, const Tile tile) {
    if (Plane::kPadded) return;  // no such job has an epilogue
    for_planes(tile, tile.size, [&](int64_t c, int64_t size) SD_LAMBDA {
      c += tile.channel;
      const T *x = job.x.at<T>(tile.sample, c, tile.first), *residual = job.residual_of(x);
      T *y = job.y.at<T>(tile.sample, c, tile.first), *passed = job.passed_of(y);
      const uint32_t* mask = job.mask.at<uint32_t>(tile.sample, c, tile.word);
      uint32_t* gate = job.gate.at<uint32_t>(tile.sample, c, tile.word);
      const W scale = *job.scale.at<W>(tile.sample, c);
      for_words(size, [=](int64_t word, int length) SD_LAMBDA {
        const int64_t first = word * kWord;
        const uint32_t dropped = mask[word];
        if constexpr (kEpilogue == Epilogue::kGate) {
          const uint32_t closed = gate[word];
          apply_word(x + first, passed + first, length, closed, W{1});
          apply_word(x + first, y + first, length, closed | dropped, scale);
        } else {
          uint32_t zeros = 0;
          for_vectors(length, [&](int bit, int count) SD_LAMBDA {
            const auto masked = rounded(zero_bits(dropped, load(x + first + bit, count) * scale, bit), T{});
            zeros |= bits_of_zeros(rectify_vector(masked, residual, y, first + bit, count)) << bit;
          });
          gate[word] = zeros & lowest(length);
        }
      });
    });
  }

 private:
  static constexpr int64_t kMostGroups = Tiling::kPlanarElements / kGroup;
  static constexpr int64_t kSpare = Plane::kPadded ? Tiling::kPlanarElements : 1;  // room to gather a span

  // A sample's words of padding from element `first` on, or null.
  static SD_INLINE const uint32_t* padding_of(const Job& job, int64_t sample, int64_t first) {
    return Plane::kPadded && job.padding ? job.padding + sample * words_in(job.size) + (first >> 5) : nullptr;
  }

  static int64_t span_for(const Job& job, int64_t planes) {
    return std::min(job.size, Tiling::kMostPlanes / planes * kWord);
  }

  // Calls body(c, size) for each plane. Maps of 4x4 and 7x7, the last stages of most networks, get code with
  // no inner loop, in the steps that are common.
  template <bool kCommon = true, class Body>
  static SD_INLINE void for_planes(const Tile& tile, int64_t size, Body body) {
    constexpr bool kFlat = kCommon && !Plane::kPadded && !Plane::kStrided;
    if (kFlat && size == 4 * 4)
      for (int64_t c = 0; c < tile.channels; ++c) body(c, 4 * 4);
    else if (kFlat && size == 7 * 7)
      for (int64_t c = 0; c < tile.channels; ++c) body(c, 7 * 7);
    else
      for (int64_t c = 0; c < tile.channels; ++c) body(c, size);
  }

  // A row of every plane, and then the next row. A row may begin anywhere in a word, and is padding as a
  // whole.
  SD_STEP static void apply_mask_by_rows(const Job job, const Tile tile) {
    const uint32_t* padding = padding_of(job, tile.sample, 0);
    const uint32_t* masks = job.mask.at<uint32_t>(tile.sample, tile.channel);
    const W* scales = job.scale.at<W>(tile.sample, tile.channel);
    const int64_t end = tile.first + tile.size;
    for (int64_t row = tile.first / job.row; row * job.row < end; ++row) {
      const int64_t first = std::max(row * job.row, tile.first), column = first - row * job.row;
      const int64_t size = std::min(job.row - column, end - first);
      const bool is_padding = padding && bits_from(padding, first, 1) & 1;
      const T* x = job.x.at<T>(tile.sample, tile.channel, row) + column;
      T* y = job.y.at<T>(tile.sample, tile.channel, row) + column;
      for (int64_t c = 0; c < tile.channels; ++c, x += job.row, y += job.row) {
        const uint32_t* mask = masks + c * job.mask.channel;
        __builtin_prefetch(mask + (first >> 5) + kWord, 0,
                           2);  // too many streams for the processor to follow
        const W scale = is_padding ? 1 : scales[c * job.scale.channel];
        if (first & (kWord - 1)) {
          for_words(size, [=](int64_t word, int length) SD_LAMBDA {
            const int64_t i = word * kWord;
            apply_word(x + i, y + i, length, bits_from(mask, first + i, length), scale);
          });
        } else {
          apply_run(x, y, size, mask + (first >> 5), nullptr, scale);
        }
      }
    }
  }

  // The low `count` bits are those of a string from `first` on.
  static SD_INLINE uint32_t bits_from(const uint32_t* words, int64_t first, int count) {
    return (words[first >> 5] | uint64_t{words[(first + count - 1) >> 5]} << kWord) >> (first & (kWord - 1));
  }

  static SD_INLINE W part_of_mean(const Plane& x, const uint32_t* padding, int64_t size, W weight) {
    const auto part = [=](int64_t i, int count) SD_LAMBDA { return magnitude(x.read(i, count)) * weight; };
    if (!padding) return sum_over(size, part);
    return sum_over(size, [=](int64_t i, int count) SD_LAMBDA {
      return zero_bits(padding[i >> 5] >> (i & (kWord - 1)), part(i, count));
    });
  }

  SD_INLINE void clear_padding(const Tile& tile, uint32_t* bits) const {
    if (const uint32_t* padding = padding_of(job_, tile.sample, tile.first))
      for (int64_t c = 0; c < tile.channels; ++c)
        for (int64_t w = 0; w < tile.words; ++w) bits[c * tile.words + w] &= ~padding[w];
  }

  // Where all elements are alike, a group's draws are compared in the lane that made them, and give a byte.
  SD_STEP void uniform_seeds(const Tile tile, uint64_t key, int64_t plane, float threshold,
                             uint32_t* bits) const {
    const Words limit = Words{} + draws_below(threshold);
    uint8_t bytes[kMostGroups + 2 * kLanes];
    for (int64_t done = 0; done < tile.size; done += span_) {
      const int64_t size = std::min(span_, tile.size - done), groups = groups_;
      const int64_t drawn = for_draws(tile, key, plane, tile.first + done, size,
                                      [&](int64_t group, const Words(&words)[4]) SD_LAMBDA {
                                        store_group_bytes(bytes + group, group_bits_below(words, limit));
                                      });
      // The last word of a plane may read on past its bytes.
      std::fill_n(bytes + drawn, sizeof(uint32_t), 0);
      for_planes(tile, size, [&](int64_t c, int64_t size) SD_LAMBDA {
        uint32_t* seeds = bits + c * tile.words + done / kWord;
        for (int64_t w = 0; w < words_in(size); ++w) seeds[w] = word_from(bytes + c * groups + 4 * w);
      });
    }
    clear_padding(tile, bits);
  }

  static SD_INLINE uint32_t word_from(const uint8_t* bytes) {
    uint32_t word;
    std::memcpy(&word, bytes, sizeof word);
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap32(word);
  }

  SD_STEP void draw(const Tile& tile, uint64_t key, int64_t plane, int64_t first, int64_t size,
                    uint32_t* to) const {
    const int64_t drawn = for_draws(tile, key, plane, first, size,
                                    [=](int64_t group, const Words(&words)[4])
                                        SD_LAMBDA { store_groups(to + 4 * group, words); });
    // The last vector of a plane may read on past its words.
    store(to + 4 * drawn, Words{});
  }

  // Calls body(group, words) for each vector of groups in a span of all the tile's planes. Returns how many
  // groups those vectors hold.
  template <class Body> SD_INLINE int64_t for_draws(const Tile& tile, uint64_t key, int64_t plane,
                                                    int64_t first, int64_t size, Body body) const {
    const int64_t groups = (tile.channels - 1) * groups_ + divide_up<int64_t>(size, kGroup);
    // Philox leaves memory idle, so fetch meanwhile what comes next: this tile of y, and the next of x.
    const bool fetches = job_.y.data && !job_.row && !Plane::kStrided;
    const T* y = fetches ? job_.y.at<T>(tile.sample, tile.channel, first) : nullptr;
    const T* x =
        fetches ? job_.x.at<T>(tile.sample, tile.channel, first + tile.channels * tile.size) : nullptr;
    const T* residual = fetches ? job_.residual_of(x) : nullptr;
    int64_t i = 0;
    for (; i < groups; i += kLanes) {
      Words words[4];
      draw_words(key, first / kGroup, load(lane_groups_ + i), plane, load(lane_planes_ + i), words);
      body(i, words);
      if (fetches) {
        prefetch_groups(y + i * kGroup);
        prefetch_groups(x + i * kGroup);
        if (residual) prefetch_groups(residual + i * kGroup);
      }
    }
    return i;
  }

  const Job& job_;
  const View input_;             // after a ReLU, that is y
  const int64_t span_, groups_;  // how much of a plane is drawn at once
  uint32_t lane_groups_[kMostGroups + kLanes], lane_planes_[kMostGroups + kLanes];
};

}  // namespace structdrop
