// The draws that the rows of a run share, and the seeds that they give in each row.
#pragma once

#include <vector>

#include "../../per_token.h"
#include "../runs.h"

namespace structdrop {

// One thread's limits, as per_token.h defines them, for a row of each of `heads` adjacent planes.
template <class T> class RunDraws {
 public:
  using W = Wide<T>;

  RunDraws(const Method& method, int64_t heads, int64_t row)
      : key_(*method.key),
        limit_(method, Seeding(method)),
        heads_(heads),
        groups_(divide_up<int64_t>(row, kGroup)),
        counters_(divide_up<int64_t>(heads * groups_, kLanes)),
        limits_((counters_.size() + 1) * kGroup) {
    // Philox runs across the heads, so that short rows fill its lanes.
    for (size_t i = 0; i < counters_.size(); ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint32_t index = static_cast<uint32_t>(i * kLanes) + group_of_lane(lane);
        counters_[i].group[lane] = index % static_cast<uint32_t>(groups_);
        counters_[i].head[lane] = index / static_cast<uint32_t>(groups_);
      }
    }
  }

  // Works out the limits of a run, as far as element `size` of the last head. `plane` is the first head's.
  SD_STEP void draw(uint64_t plane, int64_t run, int64_t size) {
    const uint64_t key = key_;
    const SaliencyLimit limit = limit_;
    const Counters* counters = counters_.data();
    float* const limits = limits_.data()->lanes;
    float* const odd_limits = limits + half();
    const int64_t vectors = divide_up<int64_t>((heads_ - 1) * groups_ * kGroup + size, kLanes * kGroup);
    for (int64_t i = 0; i < vectors; ++i) {
      Words words[4];
      alignas(64) uint32_t random[4 * kLanes];
      draw_row_words(key, load(counters[i].group), Words{} + static_cast<uint32_t>(run), plane,
                     load(counters[i].head), words);
      store_groups(random, words);
      if constexpr (kInPairs) std::memcpy(words, random, sizeof words);
#pragma GCC unroll 8
      for (int k = 0; k < kGroup; ++k) {
        if constexpr (kInPairs) {
          store((k % 2 ? odd_limits : limits) + (4 * i + k / 2) * kLanes, limit(float_draw(words, k)));
        } else {
          store(limits + (kGroup * i + k) * kLanes, limit(load_draws(random + k * kLanes / 2)));
        }
      }
    }
  }

  // Finds the seeds of rows. It is small, so that a loop can keep a copy in registers.
  class Seeds {
   public:
    explicit Seeds(const RunDraws& draws)
        : limits_(draws.limits_.data()->lanes), half_(draws.half()), head_(draws.groups_ * kGroup) {}

    // Sets the bit of each seed among the first `size` elements of a head's row. Meanwhile it fetches
    // the elements that lie `ahead` of them, unless that is 0.
    SD_INLINE void find(int64_t head, const T* x, int64_t size, W mean, uint32_t* bits,
                        int64_t ahead = 0) const {
      const float* limits = limits_ + head * (kInPairs ? head_ / 2 : head_);
      const uint32_t possible = can_seed(mean);
      mean = normal_mean(mean);
      for_words(size, [&](int64_t word, int length) SD_LAMBDA {
        if (ahead) prefetch_word(x + ahead + word * kWord);
        bits[word] = possible & in_word(limits, x, word * kWord, length, mean);
      });
    }

   private:
    // A seed is an element whose limit * mean - |x| is negative.
    SD_INLINE uint32_t in_word(const float* limits, const T* x, int64_t first, int length, W mean) const {
      constexpr int kStep = kInPairs ? 2 * kLanes : kLanes;
      std::conditional_t<kInPairs, Halves, Floats> excess[kWord / kStep] = {};
#pragma GCC unroll 8
      for (int bit = 0; bit < kWord; bit += kStep) {
        if (bit >= length) break;
        const int64_t i = first + bit;
        const int count = std::min(length - bit, kStep);
        if constexpr (kInPairs) {
          // A bfloat16 is above a float exactly if it is above that float's high half.
          const Words even = Words(load(limits + i / 2) * mean),
                      odd = Words(load(limits + half_ + i / 2) * mean);
          excess[bit / kStep] = high_halves(even, odd) - (load_halves(&x[i].bits, count) & 0x7FFF);
        } else {
          excess[bit / kStep] =
              convert<float>(convert<W>(load(limits + i)) * mean - magnitude(load(x + i, count)));
        }
      }
      return sign_bits(excess);
    }

    const float* limits_;
    int64_t half_, head_;
  };

 private:
  // bfloat16 is tested two to a word, so the limits of all even elements come first, and then the odd ones'.
  static constexpr bool kInPairs = std::is_same_v<T, BFloat16>;

  // One vector of Philox's counters.
  struct Counters {
    uint32_t group[kLanes], head[kLanes];
  };

  struct alignas(sizeof(Floats)) Limits {
    float lanes[kLanes];
  };

  SD_INLINE int64_t half() const { return limits_.size() * kLanes / 2; }

  uint64_t key_;
  SaliencyLimit limit_;
  int64_t heads_, groups_;  // `groups_` are in a row
  std::vector<Counters> counters_;
  std::vector<Limits> limits_;  // with spare zeros, since a row's last vector may reach past its end
};

}  // namespace structdrop
