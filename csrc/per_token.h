// What the kernels of ProbDropBlock's per-token form share: the phase of the runs, and the test for a seed.
//
// An element is a seed if draw < threshold * min(|x| / mean, max_saliency). The rows of a run share their
// draws, so each draw is turned into a limit once, and a row then only tests limit * mean < |x|.
#pragma once

#include <cmath>

#include "philox.h"
#include "rates.h"

namespace structdrop {

// How many tokens a sample's first run is short of `run`.
SD_INLINE uint32_t phase_of(uint64_t key, int64_t sample, uint32_t run) {
  uint32_t words[4];
  philox_at(key, uint64_t{0xFFFFFFFF} << 32, sample, words);
  return static_cast<uint32_t>(uint64_t{words[0]} * run >> 32);
}

// Turns draws into limits: the saliency above which each makes a seed, or infinity if that is past the bound.
class SaliencyLimit {
 public:
  SD_INLINE SaliencyLimit(const Method& method, const Seeding& seeding)
      : ceiling_(static_cast<float>(method.max_saliency) * seeding.threshold),
        inverse_(1 / (seeding.threshold > FLT_MIN ? seeding.threshold : FLT_MIN)) {}

  // For a float, or a vector of them.
  template <class V> SD_INLINE V operator()(V draw) const {
    return draw < ceiling_ ? draw * inverse_ : V{} + INFINITY;
  }

 private:
  float ceiling_, inverse_;
};

// All ones if a row with this mean can have seeds, and zero if the mean is zero or not finite.
template <class W> SD_INLINE uint32_t can_seed(W mean) { return mean > 0 && mean < INFINITY ? ~0u : 0; }

// A row's `count / kept`, or 1 if nothing in it counts.
template <class W, class Index> SD_INLINE W row_scale(Rescale rescale, Index count, Index dropped) {
  return scale_of<W, Index>(rescale, count ? count : 1, dropped, 0);
}

}  // namespace structdrop
