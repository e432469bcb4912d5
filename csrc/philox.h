// Philox4x32-7, on one counter or on a vector of them.
//
// A group is 8 adjacent elements of a plane. Its counter is (group, plane), each of 64 bits, low half
// first. Element k draws word k / 2, with its halves swapped if k is odd.
#pragma once

#include "job.h"

namespace structdrop {

constexpr int kGroup = 8;

struct ScalarMultiply {
  SD_INLINE void operator()(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) const {
#ifdef __CUDA_ARCH__
    // For the C++ below, nvcc 13 follows each product with an addition of zero.
    asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
        : "=r"(low), "=r"(high)
        : "r"(a), "r"(b));
#else
    const uint64_t product = uint64_t{a} * b;
    high = static_cast<uint32_t>(product >> 32);
    low = static_cast<uint32_t>(product);
#endif
  }
};

// Replaces the counter with four random words.
template <class Word, class Multiply = ScalarMultiply>
SD_INLINE void philox(uint64_t key, Word (&c)[4], Multiply multiply = {}) {
  uint32_t k0 = static_cast<uint32_t>(key), k1 = static_cast<uint32_t>(key >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 7
#endif
  for (int round = 0; round < 7; ++round) {
    Word a_high, a_low, b_high, b_low;
    multiply(c[0], 0xD2511F53u, a_high, a_low);
    multiply(c[2], 0xCD9E8D57u, b_high, b_low);
    c[0] = b_high ^ c[1] ^ k0;
    c[1] = b_low;
    c[2] = a_high ^ c[3] ^ k1;
    c[3] = a_low;
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
}

SD_INLINE void philox_at(uint64_t key, uint64_t group, uint64_t plane, uint32_t (&words)[4]) {
  words[0] = static_cast<uint32_t>(group), words[1] = static_cast<uint32_t>(group >> 32);
  words[2] = static_cast<uint32_t>(plane), words[3] = static_cast<uint32_t>(plane >> 32);
  philox(key, words);
}

template <class Word> SD_INLINE Word draw_of(const Word (&words)[4], int k) {
  const Word word = words[k / 2];
  return k % 2 ? word << 16 | word >> 16 : word;
}

}  // namespace structdrop
