// The steps on a run: elements that are adjacent in memory and share a scale, such as a row or a plane.
#pragma once

#include "../geometry.h"
#include "simd.h"

namespace structdrop {

// Calls body(word, length) for each word of mask. All but the last get a constant length.
template <class Body> SD_INLINE void for_words(int64_t size, Body body) {
  int64_t word = 0;
  for (; word < size >> 5; ++word) body(word, kWord);
  if (size & (kWord - 1)) body(word, static_cast<int>(size & (kWord - 1)));
}

// The sum over all lanes of part(i, count), for each vector of a run.
template <class Part> SD_INLINE auto sum_over(int64_t size, Part part) {
  // Four sums, so that no addition waits for the last. As an array, they would be kept in memory.
  decltype(part(0, 0)) a{}, b{}, c{}, d{};
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    a += part(i, kLanes);
    b += part(i + kLanes, kLanes);
    c += part(i + 2 * kLanes, kLanes);
    d += part(i + 3 * kLanes, kLanes);
  }
  for_vectors(size - i, [&](int64_t j, int count) SD_LAMBDA { a += part(i + j, count); });
  return sum_lanes((a + b) + (c + d));
}

// The sum of |x| * weight over a run.
template <class T> SD_INLINE Wide<T> sum_magnitudes(const T* x, int64_t size, Wide<T> weight) {
  return sum_over(size,
                  [=](int64_t i, int count) SD_LAMBDA { return magnitude(load(x + i, count)) * weight; });
}

// The two halves of a word are widened where they lie.
SD_INLINE float sum_magnitudes(const BFloat16* x, int64_t size, float weight) {
  const float sum = sum_over(size / 2, [=](int64_t pair, int count) SD_LAMBDA {
    const Words pairs = Words(load_halves(&x[2 * pair].bits, 2 * count) & 0x7FFF);
    return Floats(pairs << 16) * weight + Floats(pairs & 0xFFFF0000u) * weight;
  });
  return size & 1 ? sum + sum_magnitudes<BFloat16>(x + size - 1, 1, weight) : sum;
}

// Starts fetching the elements of one word.
template <class T> SD_INLINE void prefetch_word(const T* first) {
  for (size_t i = 0; i < kWord; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

// Sets the bit of each element whose draw is below chance(i, count). `random` has the run's random words as
// `store_groups` leaves them, and may be read up to a vector's end.
template <class Chance>
SD_INLINE void find_seeds(const uint32_t* random, int64_t size, uint32_t* seeds, Chance chance) {
  for_words(size, [=](int64_t word, int length) SD_LAMBDA {
    uint32_t bits = 0;
    for_vectors(length, [&](int bit, int count) SD_LAMBDA {
      const int64_t i = word * kWord + bit;
      bits |= bits_below(load_draws(random + i / 2), chance(i, count)) << bit;
    });
    seeds[word] = bits;
  });
}

// Sets up to a word's elements of y: to 0 where `dropped` has a bit, and to x * scale elsewhere.
template <class T> SD_INLINE void apply_word(const T* x, T* y, int length, uint32_t dropped, Wide<T> scale) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (length == kWord) {
      for (int bit = 0; bit < kWord; bit += 2 * kLanes) {
        Halves pairs;
        std::memcpy(&pairs, x + bit, sizeof pairs);
        pairs = zero_halves(dropped >> bit, scale_bfloat16(pairs, scale));
        std::memcpy(y + bit, &pairs, sizeof pairs);
      }
      return;
    }
  }
  for_vectors(length, [=](int bit, int count) SD_LAMBDA {
    store(y + bit, zero_bits(dropped, load(x + bit, count) * scale, bit), count);
  });
}

template <class T> SD_STEP void apply_padded_word(const T* x, T* y, int length, uint32_t dropped,
                                                  uint32_t padding, Wide<T> scale) {
  using V = Vector<Wide<T>>;
  for_vectors(length, [=](int bit, int count) SD_LAMBDA {
    const V factor = zero_bits(padding, V{} + scale, bit) + zero_bits(~padding, V{} + 1, bit);
    store(y + bit, zero_bits(dropped, load(x + bit, count) * factor, bit), count);
  });
}

// The same, but where `padding` has a bit, x is not scaled.
template <class T>
SD_INLINE void apply_word(const T* x, T* y, int length, uint32_t dropped, uint32_t padding, Wide<T> scale) {
  if (padding == 0 || padding == ~0u) return apply_word(x, y, length, dropped, padding ? 1 : scale);
  apply_padded_word(x, y, length, dropped, padding, scale);
}

// For a run that begins a word. `padding` may be null.
template <class T> SD_INLINE void apply_run(const T* x, T* y, int64_t size, const uint32_t* mask,
                                            const uint32_t* padding, Wide<T> scale) {
  if (padding) {
    for_words(size, [=](int64_t word, int length) SD_LAMBDA {
      apply_word(x + word * kWord, y + word * kWord, length, mask[word], padding[word], scale);
    });
  } else {
    for_words(size, [=](int64_t word, int length) SD_LAMBDA {
      apply_word(x + word * kWord, y + word * kWord, length, mask[word], scale);
    });
  }
}

}  // namespace structdrop
