// y = x * kept * (1 - seed_rate) ** -B, where a seed at t drops t to t + B - 1. An element is a seed if
// draw < seed_rate * min(|x| / running_mean|x|, max_saliency).
//
// This is the causal form of "NCL", in which a sequence is a plane, and a token is one element.
//
// A plane is swept a chunk at a time. Chunks begin at fixed places, and each one's sum is taken on its own,
// so the running mean has the same bits wherever a thread begins, and however long the plane is.
#pragma once

#include <limits>

#include "../../rates.h"
#include "../runs.h"

namespace structdrop {

template <class T> class SignalSweep {
 public:
  using W = Wide<T>;

  SignalSweep(const CausalJob& job, const Method& method, int)
      : job_(job), method_(method), seeding_(method) {
    *job.scale.at<W>(0, 0) = signal_scale<T>(job, method, seeding_);
    for (int lane = 0; lane < kLanes; ++lane) lane_groups_[lane] = group_of_lane(lane);
    // Each shift doubles the blocks, and the last one only completes them.
    const int within_word = static_cast<int>(std::min<int64_t>(job.later_rows, kWord - 1));
    for (int reached = 0; reached < within_word; reached += shifts_[shift_count_++])
      shifts_[shift_count_] = std::min(reached + 1, within_word - reached);
  }

  int64_t sequences() const { return job_.samples * job_.channels; }
  int64_t length() const { return divide_up(job_.rows, kChunk); }

  // Does the chunks of one plane from `begin` up to `end`. It sums all earlier ones again, and draws again
  // the seeds that reach these.
  void sweep(int64_t plane, int64_t begin, int64_t end, int) const {
    const int64_t sample = plane / job_.channels, channel = plane % job_.channels;
    const W scale = *job_.scale.at<W>(0, 0);
    Past past{};
    for (int64_t first = 0; first < end * kChunk; first += kChunk) {
      const Chunk chunk{
          first,
          std::min(kChunk, job_.rows - first),
          job_.x.at<T>(sample, channel) + first,
          job_.y.at<T>(sample, channel) + first,
          job_.padding ? job_.padding + sample * words_in(job_.rows) + first / kWord : nullptr,
      };
      if (first + kChunk + job_.later_rows > begin * kChunk) {
        alignas(64) uint32_t random[kChunk / 2];
        uint32_t bits[kChunk / kWord];
        draw(chunk, plane, random);
        chunk.padding ? seeds<true>(chunk, past, random, bits) : seeds<false>(chunk, past, random, bits);
        const bool own = first >= begin * kChunk;
        uint32_t* mask = own ? job_.mask.at<uint32_t>(sample, channel) + first / kWord : bits;
        grow(chunk, bits, mask, past);
        if (own) apply_run(chunk.x, chunk.y, chunk.size, mask, chunk.padding, scale);
      }
      if (first + kChunk < end * kChunk) add_to_past(chunk, past);
    }
  }

 private:
  static constexpr int64_t kChunk = 512;

  struct Chunk {
    int64_t first, size;
    const T* x;
    T* y;
    const uint32_t* padding;  // if any

    // Zero for padding.
    template <bool kPadded> SD_INLINE Vector<W> if_real(int64_t i, Vector<W> v) const {
      return kPadded ? zero_bits(padding[i >> 5] >> (i & (kWord - 1)), v) : v;
    }
  };

  // What a chunk needs to know of the elements before it.
  struct Past {
    double sum;       // of the real ones' magnitudes
    int64_t count;    // of the real ones
    int64_t dropped;  // up to where their blocks reach

    // The next chunk's running sums are taken with this weight. They cannot overflow with it, and a smaller
    // one would make small values underflow.
    SD_INLINE W weight() const { return 0.5 / std::max<double>(kChunk, sum / std::numeric_limits<W>::max()); }
  };

  SD_STEP void draw(const Chunk chunk, int64_t plane, uint32_t* random) const {
    const uint64_t key = *method_.key, number = method_.draws_for(plane);
    for (int64_t i = 0; i < chunk.size; i += kLanes * kGroup) {
      Words words[4];
      draw_words(key, (chunk.first + i) / kGroup, load(lane_groups_), number, Words{}, words);
      store_groups(random + i / 2, words);
      // Philox leaves memory idle, so fetch meanwhile what comes later.
      prefetch_groups(chunk.x + 2 * kChunk + i);
      prefetch_groups(chunk.y + kChunk + i);
    }
  }

  template <bool kPadded>
  SD_STEP void seeds(const Chunk chunk, const Past& past, const uint32_t* random, uint32_t* bits) const {
    const float threshold = seeding_.threshold, bound = static_cast<float>(method_.max_saliency);
    const W weight = past.weight();
    const Vector<W> ones = Vector<W>{} + 1, past_sum = ones * static_cast<W>(past.sum * weight),
                    past_count = ones * static_cast<W>(past.count);
    Vector<W> sum{}, counted{};  // of the chunk's earlier vectors, in every lane
    find_seeds(random, chunk.size, bits, [&](int64_t i, int count) SD_LAMBDA {
      const Vector<W> own = chunk.template if_real<kPadded>(i, magnitude(load(chunk.x + i, count)) * weight);
      const Vector<W> sums = running_sums(own);
      const Vector<W> counts =
          kPadded ? running_sums(chunk.template if_real<true>(i, ones)) : convert<W>(lane_numbers()) + 1;
      // A sum that is zero or not finite gives 0 or NaN, and neither is a seed.
      const Vector<W> saliency = own / (past_sum + (sum + sums)) * (past_count + (counted + counts));
      sum += last_lane(sums);
      counted += kPadded ? last_lane(counts) : ones * kLanes;
      return at_most(bound, convert<float>(saliency)) * threshold;
    });
  }

  SD_STEP void grow(const Chunk chunk, const uint32_t* seeds, uint32_t* mask, Past& past) const {
    constexpr int kWords = kChunk / kWord;
    const int64_t words = words_in(chunk.size), block = job_.later_rows + 1;
    uint32_t blocks[kWords] = {};
    std::copy_n(seeds, words, blocks);
    for (int i = 0; i < shift_count_; ++i)
      for (uint32_t& word : blocks) word |= word << shifts_[i];
    int64_t dropped = past.dropped;
    for (int64_t w = 0; w < words; ++w) {
      const int64_t first = chunk.first + w * kWord;
      const uint32_t from_earlier = (uint64_t{1} << std::clamp<int64_t>(dropped - first, 0, kWord)) - 1;
      const int64_t last_seed = first + kWord - 1 - __builtin_clz(seeds[w] | 1);
      dropped = std::max(dropped, (last_seed + block) & -int64_t{seeds[w] != 0});
      mask[w] = (blocks[w] | from_earlier | seeding_.everything) & ~(chunk.padding ? chunk.padding[w] : 0);
    }
    mask[words - 1] &= within_plane(words - 1, chunk.size);
    past.dropped = dropped;
  }

  // For a whole chunk.
  SD_STEP static void add_to_past(const Chunk chunk, Past& past) {
    const W weight = W{1} / kChunk;
    const auto part = [=](int64_t i, int) SD_LAMBDA { return magnitude(load(chunk.x + i)) * weight; };
    const auto real_part = [=](int64_t i, int)
                               SD_LAMBDA { return chunk.template if_real<true>(i, part(i, 0)); };
    past.sum +=
        static_cast<double>(chunk.padding ? sum_over(kChunk, real_part) : sum_over(kChunk, part)) * kChunk;
    past.count += kChunk;
    if (chunk.padding)
      for (int w = 0; w < kChunk / kWord; ++w) past.count -= __builtin_popcount(chunk.padding[w]);
  }

  const CausalJob job_;
  const Method method_;
  const Seeding seeding_;
  uint32_t lane_groups_[kLanes];
  int shifts_[5], shift_count_ = 0;  // which grow a seed within its word
};

}  // namespace structdrop
