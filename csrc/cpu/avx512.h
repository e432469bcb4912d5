// AVX-512 (F, BW, DQ and VL) overloads for simd.h.
#pragma once

#include <immintrin.h>

namespace structdrop {

SD_INLINE __mmask16 first_lanes(int count) { return (1u << count) - 1; }

SD_INLINE Floats load_raw(const float* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
SD_INLINE void store_raw(float* to, Floats v, int count) { _mm512_mask_storeu_ps(to, first_lanes(count), v); }
SD_INLINE Vector<uint16_t> load_raw(const uint16_t* from, int count) {
  return Vector<uint16_t>(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}
SD_INLINE void store_raw(uint16_t* to, Vector<uint16_t> v, int count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), __m256i(v));
}

SD_INLINE Halves load_halves(const uint16_t* from, int count) {
  return Halves(_mm512_maskz_loadu_epi16((uint64_t{1} << count) - 1, from));
}

SD_INLINE WordPairs multiply_low(WordPairs a, uint32_t b) {
  return WordPairs(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi32(b)));
}

SD_INLINE Words low_words(WordPairs even, WordPairs odd) {
  return Words(_mm512_mask_shuffle_epi32(__m512i(even), 0xAAAA, __m512i(odd), _MM_PERM_CDAB));
}

SD_INLINE float sum_lanes(Floats v) { return _mm512_reduce_add_ps(v); }
SD_INLINE uint32_t bits_below(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
SD_INLINE uint32_t bits_of_zeros(Floats v) { return _mm512_cmp_ps_mask(v, Floats{}, _CMP_EQ_OQ); }
SD_INLINE uint32_t bits_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
SD_INLINE uint32_t sign_bits(const Floats (&v)[2]) {
  return _mm512_kunpackw(_mm512_movepi32_mask(__m512i(v[1])), _mm512_movepi32_mask(__m512i(v[0])));
}
SD_INLINE uint32_t sign_bits(const Halves (&v)[1]) { return _mm512_movepi16_mask(__m512i(v[0])); }
SD_INLINE Floats at_most(float bound, Floats v) { return _mm512_min_ps(_mm512_set1_ps(bound), v); }

SD_INLINE Floats zero_bits(uint32_t dropped, Floats v, int first = 0) {
  return _mm512_mask_mov_ps(v, dropped >> first, Floats{});
}
SD_INLINE Halves zero_halves(uint32_t dropped, Halves halves) {
  return Halves(_mm512_maskz_mov_epi16(~dropped, __m512i(halves)));
}

SD_INLINE Floats running_sums(Floats v) {
  v += Floats(_mm512_alignr_epi32(__m512i(v), __m512i{}, kLanes - 1));
  v += Floats(_mm512_alignr_epi32(__m512i(v), __m512i{}, kLanes - 2));
  v += Floats(_mm512_alignr_epi32(__m512i(v), __m512i{}, kLanes - 4));
  return v + Floats(_mm512_alignr_epi32(__m512i(v), __m512i{}, kLanes - 8));
}

SD_INLINE void store_groups(uint32_t* to, const Words (&words)[4]) {
  const __m512i a = __m512i(words[0]), b = __m512i(words[1]), c = __m512i(words[2]), d = __m512i(words[3]);
  const __m512i ab[] = {_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)};
  const __m512i cd[] = {_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d)};
  for (int half = 0; half < 2; ++half) {
    _mm512_storeu_si512(to + 32 * half, _mm512_unpacklo_epi64(ab[half], cd[half]));
    _mm512_storeu_si512(to + 32 * half + 16, _mm512_unpackhi_epi64(ab[half], cd[half]));
  }
}

SD_INLINE void store_group_bytes(uint8_t* to, Words bytes) {
  const __m128i lanes = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_shuffle_epi8(_mm512_cvtepi32_epi8(__m512i(bytes)), lanes));
}

SD_INLINE Words group_bits_below(const Words (&words)[4], Words limit) {
  Words bits{};
#pragma GCC unroll 8
  for (int k = 0; k < kGroup; ++k) bits = draw_of(words, k) < limit ? bits | 1u << k : bits;
  return bits;
}

SD_INLINE Floats load_draws(const uint32_t* words) {
  const Words halves =
      (lane_numbers() & ~1u) * 0x10001u + ((lane_numbers() & 1) == 0 ? Words{} + 0x10000u : Words{} + 1u);
  const __m256i loaded = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words));
  return convert<float>(Words(_mm512_permutexvar_epi16(__m512i(halves), _mm512_castsi256_si512(loaded))));
}

SD_INLINE Words widen_halves(Vector<uint16_t> halves) {
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
}
SD_INLINE Vector<uint16_t> narrow_words(Words words) {
  return Vector<uint16_t>(_mm512_cvtepi32_epi16(__m512i(words)));
}
SD_INLINE Floats from_float16(Vector<uint16_t> halves) { return _mm512_cvtph_ps(__m256i(halves)); }
SD_INLINE Vector<uint16_t> to_float16(Floats v) {
  return Vector<uint16_t>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace structdrop
