// Attention Dropout's Gumbel top-k sampling. Taking the k largest priorities samples k tokens, without
// replacement, from softmax(-score).
#pragma once

#include <cmath>

#include "philox.h"

namespace structdrop {

SD_INLINE int64_t tokens_to_drop(double p, int64_t real) {
  // 0.29 * 100 is 28.999999999999996.
  const int64_t wanted = static_cast<int64_t>(p * static_cast<double>(real) * (1 + 0x1p-40));
  return p > 0 && wanted < 1 ? 1 : wanted;
}

// Minus the score, plus Gumbel noise. A token whose score is NaN comes last.
template <class W> SD_INLINE W priority(W score, uint64_t key, int64_t sample, int64_t token) {
  uint32_t words[4];
  philox_at(key, token, sample, words);
  // 23 bits and a half are exact in a float, which is so never 0 or 1.
  const float uniform = (static_cast<float>(words[0] >> 9) + 0.5f) * 0x1p-23f;
  const W noisy = -score - logf(-logf(uniform));
  return noisy == noisy ? noisy : -INFINITY;
}

template <class W, class Index>
SD_INLINE bool goes_first(W priority, Index token, W other, Index others_token) {
  return priority > other || (priority == other && token < others_token);
}

}  // namespace structdrop
