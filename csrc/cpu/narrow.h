// The steps on interleaved tiles whose few channels fill vectors badly, as an RGB image's do.
//
// A mask is made as for planar tiles, from elements gathered along each plane. It is applied in the order of
// memory, where a vector holds several positions of every channel.
#pragma once

#include "interleaved.h"
#include "planar.h"

namespace structdrop {

template <class T> class Narrow : public Planar<StridedPlane<T>> {
 public:
  using W = Wide<T>;
  using Planar<StridedPlane<T>>::Planar;

  static void rectify(const Job& job, const Tile& tile, bool masked) {
    Interleaved<T>::rectify(job, tile, masked);
  }

  template <Epilogue kEpilogue> static void apply_with(const Job& job, const Tile& tile) {
    Interleaved<T>::template apply_with<kEpilogue>(job, tile);
  }

  SD_STEP static void apply_mask(const Job job, const Tile tile) {
    const int channels = static_cast<int>(job.channels);
    // A slice of the channels has gaps between its positions.
    if (job.x.step != channels || job.y.step != channels) return Interleaved<T>::apply_mask(job, tile);

    // For each of the elements that one word of every plane covers: its bit in that word.
    uint32_t bits[kWord * kMostNarrowChannels + kLanes];
    for (int i = 0; i < kWord; ++i) store_repeated(bits + i * channels, 1u << i, channels);
    // These go round the channels, so that a vector can be loaded from any channel on.
    W scales[kMostNarrowChannels + kLanes];
    uint32_t words[kMostNarrowChannels + kLanes];
    go_round(scales, job.scale.at<W>(tile.sample, 0), job.scale.channel, channels);

    const int turn = kLanes % channels;
    for (int64_t done = 0; done < tile.size; done += kWord) {
      const int64_t first = tile.first + done;
      go_round(words, job.mask.at<uint32_t>(tile.sample, 0, first / kWord), job.mask.channel, channels);
      const T* x = job.x.at<T>(tile.sample, 0, first);
      T* y = job.y.at<T>(tile.sample, 0, first);
      int channel = 0;  // of the vector's first lane
      for_vectors(std::min<int64_t>(kWord, tile.size - done) * channels, [&](int64_t i, int count) SD_LAMBDA {
        const Words dropped = load(words + channel) & load(bits + i, count);
        store(y + i, zero_where(dropped, load(x + i, count) * load(scales + channel)), count);
        channel += channel + turn < channels ? turn : turn - channels;
      });
    }
  }

 private:
  // It may write on up to a whole number of vectors.
  static SD_INLINE void store_repeated(uint32_t* to, uint32_t value, int count) {
    for (int i = 0; i < count; i += kLanes) store(to + i, Words{} + value);
  }

  // Each channel's value, and then a vector's worth of the same again.
  template <class Value>
  static SD_INLINE void go_round(Value* to, const Value* from, int64_t stride, int channels) {
    for (int i = 0, c = 0; i < channels + kLanes; ++i, c = c + 1 < channels ? c + 1 : 0)
      to[i] = from[c * stride];
  }
};

}  // namespace structdrop
