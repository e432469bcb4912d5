// How a job is cut into tiles, and shared among threads.
#pragma once

#include "../geometry.h"
#include "simd.h"
#include "threads.h"

namespace structdrop {

// Some planes of one sample, from mask word `word` on.
struct Tile {
  int64_t sample, channel, channels, word, words;
  int64_t first, size;  // the elements that those words cover

  int64_t plane(const Job& job) const { return sample * job.channels + channel; }
};

constexpr int kMostNarrowChannels = 31;

// Whether the job is interleaved, with so few channels that a plane in each lane would leave many lanes
// empty.
inline bool is_narrow(const Job& job) {
  return job.interleaved && job.channels <= kMostNarrowChannels && job.channels % kLanes;
}

class Tiling {
 public:
  // A planar tile of this many elements stays in the first-level cache from one step to the next.
  static constexpr int64_t kPlanarElements = 4096;

  static constexpr int64_t kMostPlanes = kPlanarElements / kWord;

  Tiling(const Job& job, bool whole_planes) : job_(job) {
    const int64_t plane_words = words_in(job.size);
    threads = threads_for(job.samples * job.channels * job.size, job.executor.threads);
    // Where channels alternate, memory streams best through all of them. Cut them only to give threads work.
    const int64_t strips = whole_planes ? divide_up<int64_t>(threads, job.samples) : 1;
    if (job.row || is_narrow(job)) {
      channels = job.row ? std::min(divide_up(job.channels, strips), kMostPlanes) : job.channels;
      // Several rows at least, so that few are cut.
      words = whole_planes ? plane_words
                           : std::min(std::max(kMostPlanes / channels, words_in(8 * job.row)), plane_words);
    } else if (job.interleaved) {
      channels = divide_up<int64_t>(job.channels, strips * kLanes) * kLanes;
      words = whole_planes ? plane_words : std::clamp<int64_t>(1024 / channels, 1, plane_words);
    } else {
      words = whole_planes ? plane_words : std::min(plane_words, kPlanarElements / kWord);
      channels = std::clamp<int64_t>(kPlanarElements / (words * kWord), 1, job.channels);
    }
  }

  // Calls body(tile, thread) for every tile. Each thread gets one run of them, in the order of memory.
  template <class Body> void for_each(Body body) const {
    const int64_t plane_words = words_in(job_.size);
    const int64_t strips = divide_up(job_.channels, channels), spans = divide_up(plane_words, words);
    in_parallel(threads, job_.samples * strips * spans, [&](int64_t index, int thread) {
      const int64_t channel = index / spans % strips * channels, word = index % spans * words;
      const int64_t first = word * kWord;
      body(Tile{index / spans / strips, channel, std::min(channels, job_.channels - channel), word,
                std::min(words, plane_words - word), first, std::min(words * kWord, job_.size - first)},
           thread);
    });
  }

  int threads;
  int64_t channels, words;  // of the largest tile; interleaved channels are whole vectors, unless narrow

 private:
  const Job& job_;
};

}  // namespace structdrop
