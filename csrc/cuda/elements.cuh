// The steps of the causal forms on a few adjacent elements in one thread's registers. Bit k is element k's.
#pragma once

#include "steps.cuh"

namespace structdrop {

template <class V> SD_DEVICE V lesser(V a, V b) { return a < b ? a : b; }

// Adds |x| * weight to `sum`, without the elements of `skipped`.
template <class W, int kCount>
SD_DEVICE void add_magnitudes(W& sum, const W (&x)[kCount], uint32_t skipped, W weight) {
  for (int k = 0; k < kCount; ++k)
    if (!(skipped >> k & 1)) sum += magnitude(x[k]) * weight;
}

// Zeroes the elements of `zeroed`, leaves those of `passed`, and scales the others.
template <class W, int kCount>
SD_DEVICE void mask_and_scale(W (&x)[kCount], uint32_t zeroed, uint32_t passed, W scale) {
  for (int k = 0; k < kCount; ++k) {
    if (!(passed >> k & 1)) x[k] *= scale;
    if (zeroed >> k & 1) x[k] = 0;
  }
}

// A word whose highest bit says whether a probability is kLeastVisible or more. NaN is not.
SD_DEVICE uint32_t sign_if_visible(float x) {
  return __float_as_uint(kLeastVisible * (1 - FLT_EPSILON / 2) - fabsf(x));
}
SD_DEVICE uint32_t sign_if_visible(double x) { return fabs(x) >= kLeastVisible ? ~0u : 0; }

// A bit for each probability that is not that of a hidden key.
template <class W, int kCount> SD_DEVICE uint32_t visible_among(const W (&x)[kCount]) {
  uint32_t bits = 0;
  for (int k = kCount - 1; k >= 0; --k) bits = shift_in(sign_if_visible(x[k]), bits, 1);
  return bits;
}

// A bit for each seed of the per-token form, by the test of per_token.h. The mean must be finite.
template <class W, int kCount>
SD_DEVICE uint32_t seeds_among(const W (&x)[kCount], const float (&limits)[kCount], W mean) {
  uint32_t bits = 0;
  for (int k = kCount - 1; k >= 0; --k)
    bits = shift_in(__float_as_uint(static_cast<float>(limits[k] * mean - magnitude(x[k]))), bits, 1);
  return bits;
}

}  // namespace structdrop
