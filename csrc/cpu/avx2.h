// AVX2 and F16C overloads for simd.h.
#pragma once

#include <immintrin.h>

namespace structdrop {

SD_INLINE Floats load_raw(const float* from, int count) {
  return _mm256_maskload_ps(from, __m256i(Vector<int32_t>(lane_numbers()) < count));
}

SD_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const __m256i factor = _mm256_set1_epi32(b);
  const __m256i even = _mm256_mul_epu32(__m256i(a), factor);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(a), 32), factor);
  high = Words(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA));
  low = Words(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA));
}

SD_INLINE uint32_t bits_below(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ));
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

SD_INLINE Words load_draws(const uint32_t* words) {
  const Words bytes = lane_numbers() / 2 * 0x04040404u +
                      ((lane_numbers() & 1) == 0 ? Words{} + 0x03020100u : Words{} + 0x01000302u);
  const __m128i loaded = _mm_loadu_si128(reinterpret_cast<const __m128i*>(words));
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(loaded), __m256i(bytes)));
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
