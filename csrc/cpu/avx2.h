// AVX2 and F16C overloads for simd.h.
#pragma once

#include <immintrin.h>

namespace structdrop {

template <class T> SD_INLINE T piece(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

SD_INLINE Floats load_raw(const float* from, int count) {
  return _mm256_maskload_ps(from, __m256i(Vector<int32_t>(lane_numbers()) < count));
}

// The last few elements of a plane go by pieces of 4, 2 and 1. AVX2 has no masked access to 16-bit elements,
// and its masked store is slow on AMD's processors.
SD_INLINE Vector<uint16_t> load_raw(const uint16_t* from, int count) {
  __m128i v = _mm_setzero_si128();
  if (count & 1) v = _mm_cvtsi32_si128(from[count - 1]);
  if (count & 2) v = _mm_slli_si128(v, 4) | _mm_cvtsi32_si128(piece<int32_t>(from + (count & 4)));
  if (count & 4) v = _mm_slli_si128(v, 8) | _mm_cvtsi64_si128(piece<int64_t>(from));
  return Vector<uint16_t>(v);
}

SD_INLINE Halves load_halves(const uint16_t* from, int count) {
  if (count == 2 * kLanes) return piece<Halves>(from);
  if (count < kLanes) return Halves(_mm256_set_m128i(__m128i{}, __m128i(load_raw(from, count))));
  return Halves(_mm256_set_m128i(__m128i(load_raw(from + kLanes, count - kLanes)), piece<__m128i>(from)));
}

SD_INLINE void store_raw(uint16_t* to, Vector<uint16_t> v, int count) {
  __m128i rest = __m128i(v);
  if (count & 4) std::memcpy(to, &rest, 8), rest = _mm_srli_si128(rest, 8);
  if (count & 2) std::memcpy(to + (count & 4), &rest, 4), rest = _mm_srli_si128(rest, 4);
  if (count & 1) std::memcpy(to + count - 1, &rest, 2);
}

SD_INLINE void store_raw(float* to, Floats v, int count) {
  __m128 rest = _mm256_castps256_ps128(v);
  if (count & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1);
  if (count & 2) std::memcpy(to + (count & 4), &rest, 8), rest = _mm_movehl_ps(rest, rest);
  if (count & 1) _mm_store_ss(to + count - 1, rest);
}

SD_INLINE WordPairs multiply_low(WordPairs a, uint32_t b) {
  return WordPairs(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi32(b)));
}

SD_INLINE Words low_words(WordPairs even, WordPairs odd) {
  return Words(_mm256_blend_epi32(__m256i(even), __m256i(odd << 32), 0xAA));
}

SD_INLINE float sum_lanes(Floats v) {
  const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

SD_INLINE uint32_t bits_below(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

SD_INLINE uint32_t bits_at_least(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

// Packing with saturation keeps the signs, but works within each half of a vector.
SD_INLINE uint32_t sign_bits(const Floats (&v)[4]) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                                           _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3])));
  return _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

SD_INLINE uint32_t sign_bits(const Halves (&v)[2]) {
  return _mm256_movemask_epi8(
      _mm256_permute4x64_epi64(_mm256_packs_epi16(__m256i(v[0]), __m256i(v[1])), 0xD8));
}

SD_INLINE Halves high_halves(Words even, Words odd) {
  return Halves(_mm256_blend_epi16(__m256i(even >> 16), __m256i(odd), 0xAA));
}

SD_INLINE Floats at_most(float bound, Floats v) { return _mm256_min_ps(_mm256_set1_ps(bound), v); }

SD_INLINE Floats running_sums(Floats v) {
  v += Floats(_mm256_slli_si256(__m256i(v), 4));
  v += Floats(_mm256_slli_si256(__m256i(v), 8));
  const __m256 ends = _mm256_permute_ps(v, 0xFF);
  return v + _mm256_permute2f128_ps(ends, ends, 0x08);
}

SD_INLINE uint32_t bits_of_zeros(Floats v) { return _mm256_movemask_ps(Floats(v == 0)); }

SD_INLINE void store_groups(uint32_t* to, const Words (&words)[4]) {
  const __m256i a = __m256i(words[0]), b = __m256i(words[1]), c = __m256i(words[2]), d = __m256i(words[3]);
  const __m256i ab[] = {_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)};
  const __m256i cd[] = {_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d)};
  for (int half = 0; half < 2; ++half) {
    store_raw(to + 16 * half, Words(_mm256_unpacklo_epi64(ab[half], cd[half])), kLanes);
    store_raw(to + 16 * half + 8, Words(_mm256_unpackhi_epi64(ab[half], cd[half])), kLanes);
  }
}

SD_INLINE void store_group_bytes(uint8_t* to, Words bytes) {
  const __m256i both = __m256i(bytes);
  const __m128i pairs = _mm256_castsi256_si128(both) | _mm_slli_epi32(_mm256_extracti128_si256(both, 1), 8);
  _mm_storeu_si64(to, _mm_packus_epi32(pairs, pairs));
}

// AVX2 cannot convert unsigned words, so a draw is put together from its halves, with one rounding. The two
// draws of a word share that work.
SD_INLINE Floats from_halves(Floats high, Floats low) {
  return _mm256_fmadd_ps(high, _mm256_set1_ps(65536), low);
}

SD_INLINE Floats float_draw(const Words (&words)[4], int k) {
  const Floats high = _mm256_cvtepi32_ps(__m256i(words[k / 2] >> 16));
  const Floats low = _mm256_cvtepi32_ps(__m256i(words[k / 2] & 0xFFFFu));
  return k % 2 ? from_halves(low, high) : from_halves(high, low);
}

SD_INLINE Floats load_draws(const uint32_t* words) {
  const Floats lows = _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(piece<__m128i>(words)));
  return from_halves(_mm256_permute_ps(lows, 0xB1), lows);
}

SD_INLINE Words widen_halves(Vector<uint16_t> halves) {
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
}
SD_INLINE Vector<uint16_t> narrow_words(Words words) {
  const __m256i both = __m256i(words);
  return Vector<uint16_t>(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
SD_INLINE Floats from_float16(Vector<uint16_t> halves) { return _mm256_cvtph_ps(__m128i(halves)); }
SD_INLINE Vector<uint16_t> to_float16(Floats v) {
  return Vector<uint16_t>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace structdrop
