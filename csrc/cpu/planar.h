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
    for (int64_t first = 0; first < job_.size; first += span_)
      for_planes(tile, std::min(span_, job_.size - first), [&](int64_t c, int64_t size) SD_LAMBDA {
        means[c] += part_of_mean(input(tile, c), first, size, weight);
      });
    for (int64_t c = 0; c < tile.channels; ++c) inverses[c] = inverse_mean(static_cast<W>(means[c]));
  }

  // `plane` is the first one's number among the draws. With no `inverses`, all elements are alike.
  template <bool kBounded> SD_STEP void seeds(const Tile tile, uint64_t key, int64_t plane, float threshold,
                                              float bound, const W* inverses, uint32_t* bits) const {
    const Job job = job_;
    const View input = input_;
    alignas(64) uint32_t words[4 * (kMostGroups + 2 * kLanes)];
    for (int64_t done = 0; done < tile.size; done += span_) {
      const int64_t first = tile.first + done, size = std::min(span_, tile.size - done);
      draw(tile, key, plane, first / kGroup, (tile.channels - 1) * groups_ + divide_up<int64_t>(size, kGroup),
           words);
      for_planes<!kBounded>(tile, size, [&](int64_t c, int64_t size) SD_LAMBDA {
        const Plane x(job, input, tile.sample, tile.channel + c);
        uint32_t* seeds = bits + c * tile.words + done / kWord;
        if (kBounded || inverses) {
          const W inverse = inverses[c];
          find_seeds(words + 4 * c * groups_, size, seeds, [=](int64_t i, int count) SD_LAMBDA {
            const Floats saliency = convert<float>(magnitude(x.read(first + i, count)) * inverse);
            return (kBounded ? at_most(bound, saliency) : saliency) * threshold;
          });
        } else {
          find_seeds(words + 4 * c * groups_, size, seeds,
                     [=](int64_t, int) SD_LAMBDA { return Floats{} + threshold; });
        }
        if (Plane::kPadded)
          for (int64_t i = 0; i < size; i += kWord) seeds[i / kWord] &= ~x.padding(first + i);
      });
    }
  }

  // Stores the mask, and counts what it drops from each plane. If `gated`, it joins the bits that are there.
  SD_STEP void keep_mask(const Tile tile, const uint32_t* bits, uint32_t everything, bool gated,
                         int64_t* dropped) const {
    const View masks = job_.mask;
    const uint32_t last = within_plane(tile.word + tile.words - 1, job_.size);
    const Plane x = input(tile, 0);
    const int64_t step = Plane::kStrided ? masks.step : 1;
    for (int64_t c = 0; c < tile.channels; ++c, bits += tile.words) {
      uint32_t* mask = masks.at<uint32_t>(tile.sample, tile.channel + c, tile.word);
      const auto keep = [=](int64_t w, uint32_t within) SD_LAMBDA {
        const uint32_t word = (bits[w] | everything) & within & ~x.padding(tile.first + w * kWord);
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
          zeros |= bits_of_zeros(rectify_vector(x, residual, y, word * kWord + bit, count)) << bit;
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
    const uint32_t* padding =
        Plane::kPadded ? job.padding + tile.sample * words_in(job.size) + tile.word : nullptr;
    const W* scales = job.scale.at<W>(tile.sample, tile.channel);
    for_planes(tile, tile.size, [&](int64_t c, int64_t size) SD_LAMBDA {
      apply_run(x + c * job.x.channel, y + c * job.y.channel, size, mask + c * job.mask.channel, padding,
                scales[c * job.scale.channel]);
    });
  }

 private:
  static constexpr int64_t kMostGroups = Tiling::kPlanarElements / kGroup;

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
    const uint32_t* padding = job.padding ? job.padding + tile.sample * words_in(job.size) : nullptr;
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

  SD_INLINE Plane input(const Tile& tile, int64_t c) const {
    return {job_, input_, tile.sample, tile.channel + c};
  }

  static SD_INLINE W part_of_mean(const Plane& x, int64_t first, int64_t size, W weight) {
    return sum_over(size, [=](int64_t i, int count) SD_LAMBDA {
      const Vector<W> all = magnitude(x.read(first + i, count));
      return (Plane::kPadded ? zero_bits(x.padding(first + i), all) : all) * weight;
    });
  }

  SD_STEP void draw(const Tile& tile, uint64_t key, int64_t plane, int64_t group, int64_t groups,
                    uint32_t* to) const {
    for (int64_t i = 0; i < groups; i += kLanes) {
      Words words[4];
      draw_words(key, group, load(lane_groups_ + i), plane, load(lane_planes_ + i), words);
      store_groups(to + 4 * i, words);
      // Philox leaves memory idle, so fetch meanwhile what comes next: this tile of y, and the next of x.
      if (job_.y.data && !job_.row && !Plane::kStrided) {
        const int64_t element = (group + i) * kGroup;
        prefetch_groups(job_.y.at<T>(tile.sample, tile.channel, element));
        const T* next = job_.x.at<T>(tile.sample, tile.channel, element + tile.channels * tile.size);
        prefetch_groups(next);
        if (job_.residual) prefetch_groups(job_.residual_of(next));
      }
    }
    // The last vector of a plane may read on past its words.
    store(to + 4 * divide_up<int64_t>(groups, kLanes) * kLanes, Words{});
  }

  const Job& job_;
  const View input_;             // after a ReLU, that is y
  const int64_t span_, groups_;  // how much of a plane is drawn at once
  uint32_t lane_groups_[kMostGroups + kLanes], lane_planes_[kMostGroups + kLanes];
};

}  // namespace structdrop
